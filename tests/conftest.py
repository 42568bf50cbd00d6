"""The outside parts that tests in several folders need."""

import os
import sysconfig
from pathlib import Path

import pytest
from support import require, succeeds

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
REFERENCE_FILES = {
    "traces": ["all-active-peak16.json", "public-peak16.csv", "public-peak16.json", "wave.json"],
    "abot-world/golden": [
        "config.json",
        *(f"{name}.safetensors" for name in ("diffusion_pytorch_model", "inputs", "taew2_2")),
        *(
            f"expected_{case}.safetensors"
            for case in ("blank_refs", "iris", "no_refs", "plans", "refs", "sinks", "taehv")
        ),
    ],
    "dreamx/golden": [
        "config.json",
        *(f"{name}.safetensors" for name in ("inputs", "model")),
        *(f"expected_{case}.safetensors" for case in ("frame_keys", "keys", "switch")),
    ],
}


@pytest.fixture(scope="session", autouse=True)
def private_state_folder(tmp_path_factory):
    """The default store must not be the user's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("TEMPOACT_STORE", None)


@pytest.fixture(scope="session")
def shared():
    """The reference data beside the checkout, which a plain clone lacks."""
    for folder, names in REFERENCE_FILES.items():
        for name in names:
            need = f"the reference data in {SHARED}, which lacks {folder}/{name}"
            require((SHARED / folder / name).is_file(), f"{need}: copy the whole folder there")
    return SHARED


@pytest.fixture(scope="session")
def compiler():
    """For tests that need torch.compile to succeed."""
    headers = sysconfig.get_path("include")
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-fopenmp", "-I", headers]
    source = "#include <Python.h>\n#include <omp.h>\n"
    require(
        succeeds(*command, "-fsyntax-only", "-xc++", "-", stdin=source),
        "a C++20 compiler with OpenMP, and Python.h: apt-get install g++ python3-dev",
    )


@pytest.fixture(scope="session")
def openpi_python():
    python = ROOT / ".venv-openpi/bin/python"
    require(
        succeeds(python, "-I", "-c", "import openpi_client.websocket_client_policy"),
        "openpi's client in .venv-openpi: remove that folder, and make test builds it",
    )
    return python


@pytest.fixture
def without_warnings(caplog):
    """For runs whose faults are planned."""
    caplog.set_level("ERROR", "tempoact")
