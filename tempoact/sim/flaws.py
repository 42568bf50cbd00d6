"""For chaos runs: hash chains with the mistakes that a model's author makes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tempoact.actors.worker.verifier import RANDOM_SMALL_BYTES
from tempoact.kernels.model import Form, Model, Tree
from tempoact.sim.hash_chain import FORMS, HashChain, RecordingHashChain

Flaw = Literal["random", "random, unseen", "lossy export", "lossy redo"]

_PADDING = np.zeros(RANDOM_SMALL_BYTES, np.uint8)


def with_flaw(
    kind: type[HashChain], flaw: Flaw, is_large: bool, is_repeating: Callable[[], bool]
) -> type[HashChain]:
    """A random one goes astray only as a step is done again, so that users can predict the rest.

    It has no `commit` and no `close`, and no `export` unless that is its flaw.
    """

    def spoil(state: Tree) -> Tree:
        return state | {"digest": state["digest"] + 1}

    class Flawed(kind):  # type: ignore[misc, valid-type]
        commit, close = Model.commit, Model.close

        def open(self, init: Tree, seed: int) -> Tree:
            return super().open(init, seed) | {"padding": _PADDING if is_large else None}

        def step(
            self, states: list[Tree], inputs: list[Tree], form: Form = FORMS[0]
        ) -> Sequence[tuple[Tree, dict[str, Any]]]:
            strays = flaw.startswith("random") and is_repeating()
            results = super().step(states, inputs, form)
            for state, output in results:
                state.update(digest=np.array(state["next"]) + strays, next=[0])
                output["digest"] += strays and flaw == "random"
            return list(results)

        if issubclass(kind, RecordingHashChain):

            def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
                redone = super().redo(states, records)
                return list(map(spoil, redone)) if flaw == "lossy redo" else redone

        if flaw == "lossy export":

            def export(self, state: Tree) -> Tree:
                return spoil(super().export(state))

        else:
            export, restore = Model.export, Model.restore

    return Flawed
