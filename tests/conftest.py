import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The reference data beside the checkout, which a plain clone lacks and CI must have."""
    if not SHARED.is_dir():
        if os.environ.get("CI"):
            pytest.fail(f"CI needs the reference data in {SHARED}")
        pytest.skip(f"no reference data in {SHARED}")
    return SHARED
