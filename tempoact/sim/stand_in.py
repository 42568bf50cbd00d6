"""A model that computes nothing, and takes as long as a profile says."""

import random
from collections.abc import Sequence
from typing import Any

from tempoact.actors.policies.costs import Costs
from tempoact.kernels.model import Form, Model, Tree
from tempoact.kernels.profile import Profile
from tempoact.sim.cluster import Spend


class StandIn(Model):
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

    def state_bytes(self) -> int:
        return self._profile.state_bytes

    def open(self, init: Tree, seed: int) -> Tree:
        self._spend(self._profile.open_s)
        return {}

    def step(self, states: list[Tree], inputs: list[Tree], form: Form | None = None) -> Sequence[tuple[Tree, dict[str, Any]]]:
        profile = self._profile
        factor = self._chance.uniform(min(profile.spread), max(profile.spread))
        costs = self._costs.forms[self.forms.index(form) if form else 0]
        call_s = costs.expected_s(len(states)) * factor
        self._commit_s = call_s * profile.commit_share
        self._spend(call_s - self._commit_s)
        return [(state, {}) for state in states]

    def commit(self, states: list[Tree]) -> None:
        self._spend(self._commit_s)
