"""Throwaway sessions that take every path of a model's steps, to warm them up or capture them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tempoact.kernels.model import Form
from tempoact.kernels.wan.dims import FRAMES_PER_LATENT
from tempoact.kernels.wan.options import USUAL_FORM
from tempoact.kernels.wan.records import Record

if TYPE_CHECKING:
    from tempoact.kernels.wan.model import State, WanWorld


def play(
    model: "WanWorld", batch: int, forms: list[Form], trial: int, *, has_slot_graphs: bool
) -> Iterator[Tensor]:
    """Yield the sessions' frames, and a summary of their state."""
    states: list[State] = []
    examples, limit = model.example_inputs, model.options.settings.position_limit
    young = trial + has_slot_graphs  # chunks after the first, before the skip
    # Trials differ in their slots. One trial's runs must not, since a slot decides a session's
    # rows in the batch, and some kernels round each row differently.
    model.engine.arena.start_at(trial * batch)
    try:
        for index in range(batch):
            states.append(model.open(None, seed=trial * batch + index))
        for turn in range(young + 2):
            keys = [examples[(state.seed + turn) % len(examples)] for state in states]
            # Each form starts from the same age, so that none misses the young sessions' path.
            before = states
            for form in forms if turn else [USUAL_FORM]:
                results = model.step(before, keys, form)
                states = [state for state, _ in results]
                model.commit(states)
                yield from (output["frames"] for _, output in results)
            # Skip ahead, so that ages differ, windows wrap and anchors move.
            for index, state in enumerate(states):
                state.end += (turn == young) * (limit + trial * (100 + index))
        for length in dict.fromkeys(form.items // FRAMES_PER_LATENT for form in forms):
            states = model.redo_checked(states, [_made_up_record(model, s, length) for s in states])
            views = (x for state in states for x in model.live_views(state).values())
            yield from (x.sum(-1, dtype=torch.float32) for x in views)
    finally:
        for state in states:
            model.close(state)


def _made_up_record(model: "WanWorld", state: "State", length: int) -> Record:
    numbers = state.seed, state.chunk, state.end, state.base, state.action
    return Record(*numbers, state.prompt.text, "", model.noise(state)[0, :length])
