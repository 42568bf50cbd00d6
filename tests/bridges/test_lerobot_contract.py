"""What the LeRobot bridge decides without LeRobot. tests/integrations drives its real client."""

import sys

import numpy as np
import pytest
from robot_fixtures import Odometer

import tempoact
from tempoact.bridges.lerobot.contract import Contract, LeRobotOptions

STATE, CAMERA = "observation.state", "observation.images.front"
TABLE = {"bind": "127.0.0.1:0", "deployment": "arms", "semantics": "radians", "joints": ["a", "b"]}
EXAMPLE = {STATE: np.zeros(2), CAMERA: np.zeros((4, 6, 3), np.uint8), "task": ""}
OUTPUT = {"actions": np.zeros((8, 2))}


def contract(table={}, example={}, output={}):  # noqa: B006
    return Contract(LeRobotOptions(**TABLE | table), "v1", 30.0, EXAMPLE | example, OUTPUT | output)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"deployment": "my arms"}, "'deployment' must be"),
        ({"semantics": " "}, "'semantics' is empty"),
        ({"joints": ["a", "a"]}, "empty or repeated"),
        ({"token": "sesame"}, "cannot give a 'token'"),
        ({"allow_nonfinite": ["depth"]}, "sends no NaN"),
        ({"features": {STATE: {"name": ["a"]}}}, "did you mean 'names'"),
        ({"features": {STATE: {"names": [""]}}}, "empty or repeated"),
        ({"bind": "127.1:0"}, "not a loopback address"),
    ],
)
def test_a_bad_table_is_named(table, reason):
    with pytest.raises(tempoact.Error, match=reason) as caught:
        tempoact.serve(model=Odometer, lerobot=TABLE | table)
    assert caught.value.code == "bad_config"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zenoh", None)
    with pytest.raises(tempoact.Error, match=r"its 'lerobot' extra \[missing_extra"):
        tempoact.serve(model=Odometer, lerobot=TABLE)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"table": {"joints": []}}, "'joints' must name the action's 2 values"),
        ({"table": {"joints": ["a"]}}, "1 names; set 'joints'"),
        ({"table": {"features": {STATE: {"names": ["b", "a"]}}}}, "in the action's order"),
        ({"table": {"features": {"observation.stat": {}}}}, "did you mean 'observation.state'"),
        ({"example": {STATE: np.zeros(4)}}, r'names in \[lerobot.features."observation.state"'),
        ({"example": {STATE: np.zeros((2, 2))}}, "no history"),
        ({"example": {"touch": np.zeros(2, np.uint16)}}, "cannot send 'touch' as uint16"),
        ({"output": {"actions": np.zeros(8)}}, r"\[steps, joints\]"),
        ({"table": {"bounds": ([0] * 3, 1)}}, "2 numbers, but `bounds` has 3"),
        ({"output": {"action_names": ["b", "a"]}}, "was trained on the joints"),
    ],
)
def test_a_model_that_no_robot_would_accept_is_refused(change, reason):
    with pytest.raises(tempoact.Error, match=reason):
        contract(**change)


@pytest.mark.parametrize("actions", [None, np.zeros((8, 1)), np.zeros((7, 2)), np.zeros(8), [0]])
def test_actions_of_another_shape_than_was_agreed_are_refused(actions):
    assert contract().actions_in({"actions": np.ones((9, 2))}, has_rtc=False).shape == (8, 2)
    with pytest.raises(tempoact.Error, match="model_error"):
        contract().actions_in({"actions": actions}, has_rtc=False)


def test_features_are_described_as_a_robot_describes_them():
    table = {"joints": [], "features": {CAMERA: {"semantics": "srgb"}}}
    state, camera = contract(table, output={"action_names": ["x", "y"]}).capabilities["features"]
    assert list(state.values()) == [STATE, [2], "float32", "tensor", ["x", "y"], "radians"]
    assert list(camera.values()) == [CAMERA, [4, 6, 3], "uint8", "rgb", [], "srgb"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"features": []}, "its features must be"),
        ({"semantics": "degrees"}, "must be radians"),
        ({"expected_artifact": "v0"}, "other weights than v1"),
        ({"action_interval": 0.1}, "30 steps a second"),
        ({"action_interval": "fast"}, "30 steps a second"),
        ({"mode": "rtc_guided"}, "its mode must be chunk"),
        ({"required_capabilities": [{}]}, "can require only"),
    ],
)
def test_a_robot_that_differs_is_told_how(change, reason):
    offer = contract()
    wish = offer.capabilities | {"semantics": "radians", "mode": "chunk"}
    assert offer.find_difference(wish) is None
    assert reason in offer.find_difference(wish | change)
