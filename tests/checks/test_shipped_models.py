"""Every model that comes with tempoact is found sound.

The tests of the chat example and of LeRobot's policies check those.
"""

import re
import runpy
import time
from pathlib import Path

import pytest
from abot_support import VARIANTS, make

import tempoact

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo():
    assert tempoact.check(config="demo") == []


@pytest.mark.parametrize(
    "options",
    [
        VARIANTS["references"] | {"dtype": "bfloat16", "recovery": "rebuild"},
        VARIANTS["iris"],
        VARIANTS["dreamx"],
    ],
    ids=["version 0", "iris", "dreamx"],
)
def test_a_world_model(options):
    assert tempoact.check(make(**options | {"num_layers": 1})) == []


def test_no_example_has_a_model_that_is_left_out():
    pattern = re.compile(r"\(tempoact\.Model\)|tempoact\.wrap\(")
    found = {
        path.stem for path in EXAMPLES.rglob("*.py") if pattern.search(path.read_text("utf-8"))
    }
    assert found == {"arm", "chat", "counter", "pendulum", "planner", "vector_env"}


@pytest.mark.parametrize("name", ["counter.py:Counter", "planner.py:Valley", "vector_env.py:Pole"])
def test_an_example(name):
    assert tempoact.check(f"{EXAMPLES}/{name}") == []


@pytest.mark.parametrize("name", ["pendulum.py:model", "arm.py:camera", "arm.py:reflex"])
def test_a_robots_policy(monkeypatch, name):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    file, variable = name.split(":")
    assert tempoact.check(runpy.run_path(str(EXAMPLES / file))[variable]) == []
