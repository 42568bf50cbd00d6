"""Parts of a state that share memory or identity still do once it is rebuilt."""

import json

import numpy as np
import pytest
import torch

from tempoact import Error
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.skeletons import flatten, state_bytes, unflatten

VIEWS = {
    "itself": lambda x: x,
    "a row": lambda x: x[1],
    "a column": lambda x: x[:, 2],
    "its transpose": lambda x: x.T,
    "a corner, transposed": lambda x: x[1:, ::2].T,
    "one item": lambda x: x[2, 3, ...],
    "backwards": lambda x: x[::-1] if isinstance(x, np.ndarray) else x[None],
}


def rebuilt(tree, change=lambda node: node, **options):
    parts = snapshot.encode(*flatten(tree), fingerprint="m", index=0)
    decoded = snapshot.decode(parts, fingerprint="m")
    document = json.loads(decoded.skeleton)
    skeleton = json.dumps(document | {"tree": change(document["tree"])})
    return unflatten(skeleton, decoded.buffers, "cpu", **options)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    "arrange", [lambda x: x[4:].reshape(4, 5), lambda x: x[4:].reshape(5, 4).T]
)
def test_a_view_still_follows_its_array(view, library, arrange):
    whole = arrange(library.arange(24.0))
    part, other, again = rebuilt([view(whole), library.ones(2), whole])
    assert again.tolist() == whole.tolist() and other.tolist() == [1, 1]
    again *= -1
    assert part.tolist() == view(-whole).tolist() and type(part) is type(whole)


def test_parts_of_one_array_that_do_not_overlap_stay_leaves_of_their_own():
    whole = np.zeros((4, 4))
    assert len(flatten([whole[0], whole[1], whole[2:, 0], whole[2:, 1]])[1]) == 4


def test_a_container_that_appears_twice_is_still_one():
    player = {"items": []}
    tree = rebuilt({"players": [{}, player], "current": player, "bag": (player["items"],)})
    assert tree["current"] is tree["players"][1] and tree["bag"][0] is tree["current"]["items"]


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    "node",
    [
        {"view": [0, 3, [2], [1]]},
        {"view": [0, -1, [2], [1]]},
        {"view": [0, 0, [2**40], [0]]},
        {"view": [0, 0, [1], [2**70]]},
        {"view": [0, 0, [2], []]},
        {"view": [1, 0, [2], [1]]},
        {"same": 0},
    ],
)
def test_a_tie_to_nothing_is_refused(library, node):
    with pytest.raises(Error, match="bad_snapshot"):
        rebuilt([library.zeros(4)], lambda nodes: [*nodes, node])


def test_ties_cannot_multiply_a_small_file():
    tree = [np.zeros(1)]
    for _ in range(50):
        tree = [tree, tree]
    assert state_bytes(rebuilt(tree)) == 8
    with pytest.raises(Error, match="bad_snapshot"):
        rebuilt(tree, ties=False)
