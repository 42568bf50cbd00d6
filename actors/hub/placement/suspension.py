"""Suspension: an idle session gives up its slot, and gets one back when its input comes."""

import math
from collections import OrderedDict

from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.messages import cluster
from tempoact.errors import Error

_RETRY_S = 1.0  # after a failure to suspend a session, or to move it to a free slot


class Suspension:
    def __init__(
        self, registry: Registry, lifecycle: Lifecycle, loads: Loads, moves: Moves, blame: Blame
    ):
        # Those with input waiting, and when each may next be moved to another worker's slot.
        self.wanted = OrderedDict[Session, float]()
        self._hub = registry
        self._out = registry.out
        self._after_s = registry.settings.suspend_after_s
        self._lifecycle = lifecycle
        self._loads = loads
        self._moves = moves
        self._blame = blame
        lifecycle.listeners.append(self._hear)

    def want(self, session: Session) -> None:
        self.wanted.setdefault(session, -math.inf)

    def swap_in(self, session: Session) -> None:
        owner = session.owner
        if owner is None or session.state is not State.SUSPENDED:
            return
        if self._loads.has_room(owner, session):
            self._lifecycle.apply(session, Event.SWAP_IN)
            is_suspect = session in self._blame.suspects
            self._hub.tell(owner, cluster.SwapIn(session.id, session.epoch, is_suspect))
        elif self._out.now >= self.wanted[session] and (
            target := self._loads.best_worker(session, for_handoff=True)
        ):
            if self._moves.can_hand_off(session, target):
                self._moves.hand_off(session, target)
        else:
            self.make_room([owner])

    def make_room(self, workers: list[Worker]) -> bool:
        """Suspend the idlest session on these workers. Return whether a slot is being freed."""
        loads = self._loads
        totals = [loads.totals(worker) for worker in workers if self._after_s]
        if any(each.owned[State.SUSPENDING] for each in totals):
            return True
        idle = [found for x in totals if (found := next(filter(loads.may_export, x.idle), None))]
        if idle:
            self._suspend(min(idle, key=lambda session: loads.activity[session].input_at))
        return bool(idle)

    def finish(self, session: Session, result: cluster.Suspended) -> None:
        done = result.done
        self._loads.note_export(session, failed=result.failed)
        self._loads.keep_awake(session, 0.0 if done else _RETRY_S)  # so that no retry is immediate
        self._lifecycle.apply(session, Event.SUSPEND_DONE if done else Event.SUSPEND_FAILED)
        self._hub.counters["suspensions"] += done

    def tick(self) -> None:
        if self._after_s is None:
            return
        for worker in self._hub.workers.values():
            for session in list(filter(self._loads.may_export, self._loads.totals(worker).idle)):
                if self._out.now > self._loads.activity[session].input_at + self._after_s:
                    self._suspend(session)

    def _suspend(self, session: Session) -> None:
        self._lifecycle.apply(session, Event.SUSPEND)
        self._hub.tell(session.owner, cluster.Suspend(session.id, session.epoch))

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        if session.state in (State.RUNNING, State.UNPLACED, State.ENDED):
            self.wanted.pop(session, None)
        elif event is Event.ABORT and session in self.wanted:
            self.wanted[session] = self._out.now + _RETRY_S
