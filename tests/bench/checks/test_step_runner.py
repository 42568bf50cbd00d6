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


@pytest.mark.parametrize(("left_s", "passed"), [(100, False), (0.5, None), (0.1, None)])
def test_a_step_that_hangs_fails_only_if_it_had_all_its_time(left_s, passed):
    assert runner.run(runner.Step("step", ends, {"by": "hanging"}, 1), left_s)["passed"] is passed
