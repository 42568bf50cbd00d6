"""Two ways to run a script of this folder: with the released tempoact, and with today's."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import require, succeeds

import tempoact

RELEASE = "bf6c82b233bca4db7f11c8e992e82a7fb18dd1b5"  # version 0.1.0
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def released_site(tmp_path_factory):
    """A folder that holds the release's package as its wheel does, taken from git's history."""
    folder = tmp_path_factory.mktemp("release")
    require(
        succeeds("git", "-C", HERE.parents[1], "archive", "-o", folder / "source.tar", RELEASE),
        f"git, and the release {RELEASE:.7} in its history: git clone, or git fetch --unshallow",
    )
    subprocess.run(["tar", "-xf", "source.tar"], cwd=folder, check=True)
    shutil.copytree(folder / "tempoact", folder / "site/tempoact")
    return folder / "site"


@pytest.fixture
def run_released(released_site, tmp_path):
    return partial(_run, released_site / "tempoact", {"PYTHONPATH": str(released_site)}, tmp_path)


@pytest.fixture
def run_today(tmp_path):
    return partial(_run, Path(tempoact.__file__).parent, {}, tmp_path)


def _run(package, environment, folder, script, *arguments):
    """Return what the script prints after its first line, which shows whose code it ran."""
    done = subprocess.run(
        [sys.executable, HERE / script, *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    imported, _, output = done.stdout.partition("\n")
    assert Path(imported).parent == package
    return output
