"""Admission and placement: which sessions get in, and which worker each should be on."""

import math
from itertools import islice

from tempoact.actors.hub.ownership import Ownership
from tempoact.actors.hub.records import UNIT, Requester, SessionRecord, Wish, WorkerRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages import client, cluster
from tempoact.actors.policies.policy import Policy
from tempoact.errors import Error

_SETTLE_CHUNKS = 4  # the rebalancer's hysteresis: a moved session stays for this long
_PINNED_S = 60.0  # and one that an operator placed, for this long
_DRAIN_ATTEMPTS = 3  # for each session
_ROUSE_RETRY_S = 1.0
_GLANCE = 32  # the waiting sessions that one message looks at; a tick looks at all


class Placement:
    def __init__(self, registry: Registry, ownership: Ownership, policy: Policy) -> None:
        self._hub = registry
        self._out = registry.out
        self._settings = registry.settings
        self._ownership = ownership
        self._policy = policy

    def admit(self, session: SessionRecord) -> None:
        """Let a newcomer in, queue it, or raise the reason for refusing it."""
        hub = self._hub
        obstacle = "others are waiting" if hub.queued else self._obstacle(session)
        if obstacle is None:
            self._let_in(session)
            return
        if len(hub.queued) >= self._settings.admission_queue:
            hub.counters["rejected"] += 1
            full = ", and the admission queue is full" if self._settings.admission_queue else ""
            raise Error("at_capacity", obstacle + full)
        hub.queued[session.id] = session
        self._out.send(session.link, client.Queued(session.id))

    def migrate(self, session: SessionRecord, target: WorkerRecord, requester: Requester) -> None:
        if session.wish:
            raise Error("busy", "another migration of this session is waiting")
        deadline = self._out.now + self._settings.transfer_timeout_s
        session.wish = Wish(target.id, requester, deadline)
        self._hub.wishing[session.id] = session

    def drain(self, worker: WorkerRecord, requester: Requester, *, undo: bool) -> None:
        if undo:
            self._end_drain(worker, Error("handoff_failed", "the drain was undone"))
            self._hub.answer(requester)
        else:
            worker.draining = True
            worker.failed_moves.clear()
            worker.drain_requesters.append(requester)

    def place_on_resume(self, session: SessionRecord) -> None:
        """Called as an idle session resumes, before it counts as active."""
        home = session.owner
        if home is None or session.move or session.wish or not home.in_service or home.in_handoff:
            return
        if len(self._hub.workers) == 1 or not (here := self._hub.load_of(home)).demand:
            return  # there is nowhere to go, or nobody to get away from
        if self._out.now < session.settled_until or session.residency != "resident":
            return
        others = [load for load in self._hub.loads(for_handoff=True) if load.worker != home.id]
        if target := self._policy.place_on_resume(here, others):
            self._ownership.hand_off(session, self._hub.workers[target.worker])

    def settle(self, most: int | None = _GLANCE) -> None:
        """Give whatever room there is to those who wait, the longest-admitted first."""
        hub, guard = self._hub, self._ownership.guard
        self._place_homeless()
        for waiting, serve in ((hub.rousing, self._swap_in), (hub.wishing, self._grant_wish)):
            for session in list(islice(waiting.values(), most)):
                with guard(session):
                    serve(session)
        for worker in hub.workers.values():
            if worker.draining:
                self._continue_drain(worker)
        while first := next(iter(hub.queued.values()), None):
            with guard(first):
                if self._obstacle(first):
                    break
                del hub.queued[first.id]
                self._let_in(first)
            self._place_homeless()

    def tick(self) -> None:
        now, settings = self._out.now, self._settings
        for worker in self._hub.workers.values():
            if (moving := worker.handoff) and moving.move and now >= moving.move.deadline:
                with self._ownership.guard(moving):
                    self._ownership.abort_handoff(moving, "the transfer did not finish in time")
            if settings.suspend_after_s is not None:
                for session in list(worker.at_rest.values()):
                    if now > session.input_at + settings.suspend_after_s:
                        self._suspend(session)
        for session in list(self._hub.homeless.values()):
            if now >= session.homeless_since + settings.recovery_timeout_s:
                self._give_up(session)
        if len(self._hub.workers) > 1 and self._hub.sessions:
            self._rebalance()
        self.settle(most=None)

    def _give_up(self, session: SessionRecord) -> None:
        limit_s = self._settings.recovery_timeout_s
        if session.upload:
            text = f"no piece of its snapshot arrived for {limit_s:g} s"
            self._ownership.end(session, "refused", Error("timeout", text))
        else:
            text = f"no worker had room for it within {limit_s:g} s"
            self._ownership.end(session, "lost", Error("lost", text))

    def _place_homeless(self) -> None:
        hub = self._hub
        while session := next(iter(hub.placeable.values()), None):
            with self._ownership.guard(session):
                target = self._policy.place(hub.loads())
                if target is None:
                    self._suspend_idlest(list(hub.workers.values()))
                    break
                self._ownership.place(session, hub.workers[target.worker])

    def _let_in(self, session: SessionRecord) -> None:
        self._hub.counters["admitted"] += 1
        session.homeless_since = self._out.now
        self._hub.homeless[session.id] = session
        self._hub.recount(session)

    def _obstacle(self, newcomer: SessionRecord) -> str | None:
        hub, settings = self._hub, self._settings
        others = len(hub.sessions) - len(hub.queued) - (newcomer.id not in hub.queued)
        if others >= settings.max_sessions:
            return f"the server has its limit of {settings.max_sessions} sessions"
        loads = hub.loads()
        free_slots = sum(hub.workers[load.worker].free_slots for load in loads)
        if free_slots <= len(hub.homeless) + len(hub.rousing) or not self._policy.place(loads):
            return "no worker has room for another session"
        if settings.admit_by_compute:
            # Idle sessions count too: all of them may resume at once.
            demand = newcomer.weight + hub.admitted_units / UNIT
            if demand > sum(math.floor(load.capacity) for load in loads):
                return "another session would make those admitted late"
        return None

    def _grant_wish(self, session: SessionRecord) -> None:
        assert session.wish is not None
        name, requester, deadline = session.wish
        target = self._hub.workers.get(name)
        if target is None or target.draining:
            self._hub.answer(requester, Error("handoff_failed", f"worker {name} is out of service"))
        elif session.owner is target and session.move is None:
            self._hub.answer(requester)
        elif target.ready and self._ownership.can_hand_off(session, target):
            if target.free_slots > 0:
                self._ownership.hand_off(session, target, requester)
            else:
                self._hub.answer(requester, Error("at_capacity", f"worker {name} has no free slot"))
        elif self._out.now >= deadline:
            self._hub.answer(requester, Error("handoff_failed", "the handoff never got its turn"))
        else:
            return
        session.wish, session.settled_until = None, self._out.now + _PINNED_S
        del self._hub.wishing[session.id]

    def _continue_drain(self, worker: WorkerRecord) -> None:
        if not worker.sessions:
            for requester in worker.drain_requesters:
                self._hub.answer(requester)
            worker.drain_requesters.clear()
            return
        if worker.in_handoff:
            return
        if self._policy.place(self._hub.loads()) is None:
            text = f"no other worker has room for the {len(worker.sessions)} sessions left"
            self._end_drain(worker, Error("at_capacity", text))
            return
        if load := self._policy.place(self._hub.loads(for_handoff=True)):
            self._drain_one(worker, self._hub.workers[load.worker])

    def _drain_one(self, worker: WorkerRecord, target: WorkerRecord) -> None:
        stuck = []
        for session in worker.sessions.values():
            if worker.failed_moves[session.id] >= _DRAIN_ATTEMPTS:
                stuck.append(session)
            elif self._ownership.can_hand_off(session, target):
                with self._ownership.guard(session):
                    self._ownership.hand_off(session, target)
                return
        if len(stuck) == len(worker.sessions):
            names, why = ", ".join(each.id for each in stuck), stuck[0].move_failure[1]
            text = f"{len(stuck)} sessions could not be moved ({names:.1000}); the first: {why}"
            self._end_drain(worker, Error("handoff_failed", text))

    def _end_drain(self, worker: WorkerRecord, error: Error) -> None:
        for requester in worker.drain_requesters:
            self._hub.answer(requester, error)
        worker.draining, worker.drain_requesters = False, []
        worker.failed_moves.clear()

    def _rebalance(self) -> None:
        assert self._hub.model is not None
        now, workers = self._out.now, self._hub.workers
        for home, load, active in self._policy.rebalance(self._hub.loads(for_handoff=True)):
            source, target = workers[home.worker], workers[load.worker]
            movable = [
                session
                for session in (source.sessions if active else source.at_rest).values()
                if (session.streaming or not active)
                and now >= session.settled_until
                and not session.is_unread(now)
                and self._ownership.can_hand_off(session, target)
            ]
            # The one with the most credit for the journey, or the likeliest to resume.
            if session := max(movable, key=lambda each: each.dry_at, default=None):
                if active:
                    session.settled_until = now + _SETTLE_CHUNKS * self._hub.model.chunk_s
                with self._ownership.guard(session):
                    self._ownership.hand_off(session, target)

    # Suspension.

    def _swap_in(self, session: SessionRecord) -> None:
        owner = session.owner
        assert owner is not None
        if session.residency == "suspended" and session.move is None:
            if owner.free_slots > 0:
                session.residency = "resident"
                self._hub.recount(session)
                self._hub.tell(owner, cluster.SwapIn(session.id, session.epoch))
            elif self._out.now >= session.move_failure[0] + _ROUSE_RETRY_S and (
                load := self._policy.place(self._hub.loads(for_handoff=True))
            ):
                if self._ownership.can_hand_off(session, self._hub.workers[load.worker]):
                    self._ownership.hand_off(session, self._hub.workers[load.worker])
            else:
                self._suspend_idlest([owner])
        if session.residency == "resident":
            del self._hub.rousing[session.id]

    def _suspend_idlest(self, workers: list[WorkerRecord]) -> None:
        if self._settings.suspend_after_s is None:
            return
        idle = [next(iter(worker.at_rest.values())) for worker in workers if worker.at_rest]
        if idle and not any(worker.residencies["suspending"] for worker in workers):
            self._suspend(min(idle, key=lambda session: session.input_at))

    def _suspend(self, session: SessionRecord) -> None:
        session.residency = "suspending"
        self._hub.recount(session)
        self._hub.tell(session.owner, cluster.Suspend(session.id, session.epoch))
