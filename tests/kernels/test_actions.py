import math

import numpy as np
import pytest

import tempoact
from tempoact.kernels.actions import Guard, is_declaration


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"actions": "lin"}, "the kind 'lin'"),
        ({"actions": ["linear", "angle"]}, "give actions="),
        ({"actions": ("linear", 7)}, "give actions="),
        ({"actions": []}, "give actions="),
        ({"actions": [("quaternion", 1)]}, "a multiple of 4"),
        ({"actions": [("linear", 2.5)]}, "positive whole number"),
        ({"actions": [("linear", 0), ("angle", 1)]}, "positive whole number"),
        ({"actions": {3: "linear"}}, "name is text"),
        ({"bounds": 1}, r"\(low, high\)"),
        ({"bounds": [(-1, 1)] * 3}, r"\(low, high\)"),
        ({"bounds": ([0, 0], [1, 1, 1])}, r"\(low, high\)"),
        ({"bounds": (1, -1)}, "no low above its high"),
        ({"bounds": (None, 1)}, "no NaN or None"),
        ({"bounds": ([0, math.nan], 1)}, "no NaN"),
        ({"bounds": ([0, 0], 1), "actions": [("linear", 3)]}, "has 2 numbers, but `actions` has 3"),
    ],
)
def test_what_declares_nothing_sensible_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        Guard(**options)


def test_bounds_never_go_unused_for_want_of_their_output():
    with pytest.raises(
        tempoact.Error, match=r"is for 'actions', but the model's arrays are \['arm"
    ):
        Guard(bounds=(-1, 1)).check({"arm": np.zeros((4, 2))})
    guard = Guard(bounds={"arm": (-1, [1, math.inf])})
    guard.check({"arm": np.full((4, 2), [1, 1e9]), "grip": np.full(4, 7), "note": "text"})
    with pytest.raises(tempoact.Error, match="has 2 in column 0, outside its bounds"):
        guard.check({"arm": np.full((4, 2), 2), "grip": np.full(4, 7)})
    with pytest.raises(tempoact.Error, match="now have the shapes"):
        guard.check({"arm": np.zeros((4, 2))})


def test_a_refused_chunk_fixes_no_shape():
    guard = Guard()
    with pytest.raises(tempoact.Error, match="NaN"):
        guard.check({"actions": np.full((4, 1), math.nan)})
    guard.check({"actions": np.zeros((4, 7))})


def test_a_models_own_use_of_the_name_is_no_declaration():
    own = ["WASD", ["left", "right"], [("left", 1)], {"up": 0}, np.zeros(3), len, 7]
    assert not any(map(is_declaration, own))
    assert all(map(is_declaration, ["Linear", [("quaternon", 4)], {"arm": [("angle", 2)]}]))
