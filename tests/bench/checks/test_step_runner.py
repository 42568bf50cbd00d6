"""A step that dies, raises or hangs keeps its findings, and takes no other step with it."""

import os
import signal
from pathlib import Path

import pytest

from tempoact.bench.checks.gpu import runner


def ends(by):
    yield {"pid": os.getpid()}
    if by == "signal":
        os.kill(os.getpid(), signal.SIGKILL)
    if by == "raising":
        raise ValueError("no such kernel")
    if by == "hanging":
        signal.pause()
    yield runner.expect(by != "verdict", "it is wrong")
    yield runner.expect(True, "a later success must not hide that")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("by", "error"),
    [("returning", ""), ("signal", "status -9"), ("raising", "no such"), ("verdict", "is wrong")],
)
def test_a_step_runs_in_its_own_process_and_keeps_what_it_found(by, error):
    found = runner.run(runner.Step("step", ends, {"by": by}, 100))
    assert found["pid"] != os.getpid()
    assert found["passed"] is (not error)
    assert error in found.get("error", "")


@pytest.mark.parametrize("limit_s", [0, 1])
def test_a_step_that_is_cut_short_fails(limit_s):
    found = runner.run(runner.Step("step", ends, {"by": "hanging"}, limit_s))
    assert (found["passed"], found["error"]) == (False, f"it was cut short after {limit_s} s")
