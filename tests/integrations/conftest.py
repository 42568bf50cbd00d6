import os
import tempfile

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import; the tests make their own checkpoints
_MODULES = tempfile.TemporaryDirectory()  # into which transformers copies a checkpoint's code
os.environ["HF_MODULES_CACHE"] = _MODULES.name


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from the name of a small LeRobot policy to the folder that it is saved in."""
    from lerobot_policies import save

    root = tmp_path_factory.mktemp("checkpoints")
    return lambda name: root / name if (root / name).exists() else save(name, root / name)
