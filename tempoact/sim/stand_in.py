"""A model that computes nothing, and takes as long as a profile says."""

import random
from collections.abc import Sequence
from typing import Any

from tempoact.actors.policies.costs import Costs
from tempoact.kernels.model import Form, Model, Tree
from tempoact.kernels.profile import Profile
from tempoact.sim.worker import Spend


class StandIn(Model):
    steps_in_place = False

    def __init__(self, profile: Profile, chance: random.Random, spend: Spend) -> None:
        self.rate = profile.rate
        self.chunk_items = profile.chunk_items
        if profile.forms:
            self.forms = [Form(profile.chunk_items, profile.effort)]
            self.forms += [Form(form.items, form.effort) for form in profile.forms]
        self._profile = profile
        self._costs = Costs(len(profile.batch_s), profile.batch_s)
        if self.forms:
            self._costs.add_forms(self.forms, profile.forms_batch_s(self.forms))
        self._chance = chance
        self._spend = spend
        self._commit_s = 0.0

    def fingerprint(self) -> str:
        return type(self).__qualname__  # it has no weights

    def state_bytes(self) -> int:
        return self._profile.state_bytes

    def open(self, init: Tree, seed: int) -> Tree:
        self._spend(self._profile.open_s)
        return {}

    def step(
        self, states: list[Tree], inputs: list[Tree], form: Form | None = None
    ) -> Sequence[tuple[Tree, dict[str, Any]]]:
        call_s = self._draw_call_s(len(states), self.forms.index(form) if form else 0)
        self._commit_s = call_s * self._profile.commit_share
        self._spend(call_s - self._commit_s)
        return [(state, {}) for state in states]

    def commit(self, states: list[Tree]) -> None:
        self._spend(self._commit_s)

    def _draw_call_s(self, size: int, form: int = 0) -> float:
        spread, costs = self._profile.spread, self._costs.forms[form]
        return costs.expected_s(size) * self._chance.uniform(min(spread), max(spread))


class RecordingStandIn(StandIn):
    def record(self, state: Tree) -> Tree:
        return {}

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        assert self._profile.redo_share is not None
        self._spend(self._draw_call_s(len(states)) * self._profile.redo_share)
        return states


def stand_in_for(profile: Profile, chance: random.Random, spend: Spend) -> StandIn:
    """One that also recovers as the profile's model does."""
    model = (StandIn if profile.redo_share is None else RecordingStandIn)(profile, chance, spend)
    model.recovery, model.kept_records = profile.recovery, profile.kept_records
    return model
