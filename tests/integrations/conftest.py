import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # read on import; the tests make their own checkpoints


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A function from the name of a small LeRobot policy to the folder that it is saved in."""
    from lerobot_policies import save

    root = tmp_path_factory.mktemp("checkpoints")
    return lambda name: root / name if (root / name).exists() else save(name, root / name)
