"""When to run the redos and replays that rebuild states: in the time that streams leave free."""

from tempoact.actors.messages.local import Offer
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Plan, can_share
from tempoact.actors.worker.deadline_queue import DeadlineQueue


class Rebuilds:
    def __init__(self, step_costs: Costs) -> None:
        self.queue = DeadlineQueue()
        self._step_costs = step_costs
        self._redo_costs: Costs | None = None  # until one is measured, a redo counts as a step
        self._ran_last = False

    def plan(self, now: float, others: Plan) -> Plan:
        """Given the plan for all other work, put a batch of rebuilds before it if that is harmless.

        Work that nobody is playing takes turns with them. A rebuild that finds no gap for a whole
        chunk goes on by one call, so that it ends even on an overloaded worker.
        """
        offers = self.queue.front(2 * self._step_costs.max_batch)
        head, spare_s = offers[0], 0.0 if others.batch else others.wake_at - now
        has_turn = not self._ran_last and bool(others.batch) and others.batch[0].eager
        if has_turn:
            spare_s = self._step_costs.forms[others.batch[0].form].safe_s(len(others.batch))
        costs = (head.work == "redo" and self._redo_costs) or self._step_costs.forms[head.form]
        batch = [offer for offer in offers if can_share(head, offer)][: self._step_costs.max_batch]
        while batch and costs.safe_s(len(batch)) > spare_s:
            batch.pop()
        if batch or has_turn or (now >= head.deadline and not self._ran_last):
            return Plan(batch or [head])
        if others.batch or now >= head.deadline:
            return others
        return Plan(wake_at=min(others.wake_at, head.deadline))

    def note_finished(self, batch: list[Offer], elapsed_s: float) -> None:
        self._ran_last = batch[0].is_rebuild
        if batch[0].work == "redo":
            self._redo_costs = self._redo_costs or Costs(self._step_costs.max_batch)
            self._redo_costs.observe(len(batch), elapsed_s)
