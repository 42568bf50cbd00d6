"""A worker whose policy would surprise the robots is kept out of a live fleet."""

import pytest
from durable_support import ready_workers, run_command, running

import tempoact

MODEL = "robot_models:make_arm"


@pytest.fixture(scope="module")
def fleet():
    with tempoact.serve(model=MODEL) as runtime, tempoact.connect(runtime.address) as client:
        yield client, ["worker", "--join", runtime.address, "--model", MODEL]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("horizon=8", "chunk_items = 8, but the hub's has 16"),
        ("rate=50", "rate = 50.0, but the hub's has 30.0"),
        ("width=6", """output['actions']": 'float64[6]'"""),
        ("joints=6", """input['q']": 'float64[6]'"""),
        ("version=2", "policy@2, but the hub serves"),
    ],
)
def test_a_worker_that_differs_is_told_how(fleet, option, words):
    _, join = fleet
    joining = run_command(*join, "--set", f"model_options.{option}")
    assert joining.returncode == 1
    assert words in joining.stderr


def test_a_worker_that_is_the_same_joins(fleet):
    client, join = fleet
    with running(*join):
        assert ready_workers(client, 2)
