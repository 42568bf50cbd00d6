"""Who owns a session. Every change is one transaction, fenced by a new epoch.

    handoff:   Export(freeze) -> Exported -> Place -> Placed -> commit: Activate, Drop, Assigned
    open or recovery:                        Place -> Placed -> commit: Activate, Assigned

Until the commit the source is the owner, so an abort only has to activate it again.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from msgspec.structs import replace

from tempoact.actors.hub import blame
from tempoact.actors.hub.records import Export, Move, Requester, SessionRecord, WorkerRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages import client, cluster
from tempoact.actors.node import CancelBulk
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error, describe
from tempoact.transport.wire.payload import Payload

_log = logging.getLogger("tempoact.hub")
_PIECES_PATH = "zeromq"


class Ownership:
    def __init__(self, registry: Registry) -> None:
        self._hub = registry
        self._out = registry.out
        self._numbers = count(1)
        self._groups: dict[str, tuple[WorkerRecord, WorkerRecord]] = {}

    # Moves.

    def place(self, session: SessionRecord, target: WorkerRecord) -> None:
        """Build a session that has no owner from its journal."""
        assert self._hub.model is not None
        journal, recovery = session.journal, self._hub.model.recovery
        cause: client.Cause = recovery if session.epoch else "open"
        replays = journal.inputs_before(session.next_index) if cause == "replay" else []
        del self._hub.homeless[session.id]
        session.move = Move(target, cause, session.new_epoch())
        target.sessions[session.id] = session
        self._hub.recount(session)
        self.send_state(session, journal.snapshot, replays=replays)

    def hand_off(
        self, session: SessionRecord, target: WorkerRecord, requester: Requester | None = None
    ) -> None:
        source = session.owner
        assert source is not None and self.can_hand_off(session, target)
        deadline = self._out.now + 2 * self._hub.settings.transfer_timeout_s  # two paths to try
        group = self._group(source, target)
        session.move = Move(target, "handoff", session.new_epoch(), deadline, requester, group)
        target.sessions[session.id] = session
        source.handoff = target.handoff = session
        self._hub.recount(session)
        self.start_export(session)

    def can_hand_off(self, session: SessionRecord, target: WorkerRecord) -> bool:
        source = session.owner
        return (
            source is not None
            and source is not target
            and session.move is None
            and session.residency != "suspending"
            and not (source.in_handoff or target.in_handoff)
        )

    def start_export(self, session: SessionRecord) -> None:
        self.cancel_export(session)
        move, transfer = session.move, next(self._numbers)
        session.export = Export(transfer)
        if not move:  # a handoff may bypass the hub, so saves and forks wait for the next export
            session.export.waiters, session.snapshot_waiters = session.snapshot_waiters, []
        group = move.group if move else None
        order = cluster.Export(session.id, session.epoch, transfer, move is not None, group)
        self._hub.tell(session.owner, order)

    def cancel_export(self, session: SessionRecord) -> None:
        if session.export:
            session.snapshot_waiters[:0] = session.export.waiters
            session.export = None
            if session.snapshot_waiters and self._hub.has(session):
                self._hub.snapshot_wanted[session.id] = session

    def send_state(
        self,
        session: SessionRecord,
        snapshot: Snapshot | None,
        *,
        skeleton: str = "",
        replays: Sequence[Payload] = (),
    ) -> None:
        move = session.move
        assert move is not None
        move.placement = next(self._numbers)
        if not skeleton:
            move.group = None
        place = cluster.Place(
            session.id,
            move.placement,
            session.spec,
            snapshot.nbytes if snapshot else 0,
            move.group,
            skeleton,
            len(replays),
            session.suspected,
            blame.probation_chunks(session, move.cause),
        )
        self._hub.tell(move.target, place)
        for piece in snapshot.pieces if snapshot else ():
            self._hub.tell(move.target, client.Piece(session.id, move.placement, piece))
        for value in replays:
            self._hub.tell(move.target, cluster.Replay(session.id, move.placement, value))

    def commit(self, session: SessionRecord, placed: cluster.Placed) -> None:
        move, counters = session.move, self._hub.counters
        assert move is not None
        if move.cause == "open":
            session.next_index = placed.next_index  # a restored stream goes on counting
            session.last_report = (placed.next_index, 0, False)
            if snapshot := session.journal.snapshot:
                snapshot.next_index = placed.next_index
                session.journal.rebase(snapshot)
        elif move.cause == "handoff":
            assert move.target.ready is not None
            session.handoffs += 1
            session.handoff_path = move.target.ready.channel_backend if move.group else _PIECES_PATH
            counters["handoffs"] += 1
        else:
            session.recoveries += 1
            counters["recoveries"] += 1
        self._finish_move(session)
        self._release(session, session.owner)
        session.owner, session.residency = move.target, "resident"
        session.retained_from, session.placement = session.next_index, move.placement
        session.strikes.discard("replay")
        if move.cause in ("snapshot", "reopen"):
            session.reset_index = session.next_index
        pending = move.pending
        if pending:  # the client went on playing
            pending = replace(pending, credit_s=pending.credit_s - self._out.now + move.frozen_at)
        self.activate(session, move.cause, move.epoch, pending)
        self._hub.answer(move.requester)

    def activate(
        self,
        session: SessionRecord,
        cause: client.Cause,
        epoch: int,
        pending: cluster.Pending | None = None,
    ) -> None:
        owner, model = session.owner, self._hub.model
        assert owner is not None and model is not None and epoch > session.epoch
        received, limit, _ = session.last_report
        session.epoch = epoch
        if cause in ("snapshot", "reopen"):
            session.reset_epoch = epoch
        self._hub.recount(session)
        session.last_report = (received, -1, False)  # so that the client's next one is passed on
        session.credit.reset()
        self.cancel_export(session)
        order = cluster.Activate(
            session.id,
            epoch,
            session.next_index,
            received,
            limit,
            session.link,
            session.resent_input_id,
            session.reset_epoch,
            pending,
        )
        self._hub.tell(owner, order)
        rate = session.spec.rate or model.rate
        assigned = client.Assigned(
            session.id, epoch, cause, owner.id, session.next_index, rate, model.chunk_items
        )
        self._out.send(session.link, assigned)

    def abort_handoff(
        self, session: SessionRecord, why: str, cause: client.Cause = "resume"
    ) -> None:
        assert session.owner is not None
        self._abandon_move(session, Error("handoff_failed", why))
        session.move_failure = (self._out.now, why)
        if session.owner.draining:
            session.owner.failed_moves[session.id] += 1
        self._hub.counters["handoffs_aborted"] += 1
        session.settled_until = self._out.now + self._hub.settings.transfer_timeout_s
        self.activate(session, cause, session.new_epoch())

    # Failures.

    def fall_back_to_pieces(self, group: str) -> None:
        """A tensor channel failed: send the state through the hub instead."""
        ends = self._groups.get(group)
        self._forget_group(group)
        for session in list(ends[1].sessions.values()) if ends else ():
            if (move := session.move) and move.group == group:
                self._hub.counters["link_failures"] += 1
                if move.placement:
                    self._hub.tell(move.target, cluster.Drop(session.id))
                move.group, move.placement, move.epoch = None, 0, session.new_epoch()
                self.start_export(session)

    def relay(self, sender: WorkerRecord, key: cluster.ChannelKey) -> None:
        ends = self._groups.get(key.group)
        if ends and sender in ends:
            self._hub.tell(ends[ends[0] is sender], key)

    def lose_worker(self, worker: WorkerRecord, why: str) -> None:
        for group, ends in list(self._groups.items()):
            if worker in ends:
                self._forget_group(group)
        error = Error("lost", f"worker {worker.id} failed: {why}")
        if culprit := blame.judge_death(self._hub, worker):
            self.end(culprit, "poisoned", blame.verdict(error))
        for session in list(worker.sessions.values()):
            if session.id in worker.sessions:  # ending one session can end its forks
                with self.guard(session):
                    self.lose_copy(session, worker, error)

    def lose_copy(
        self, session: SessionRecord, worker: WorkerRecord, error: Error, *, guilty: bool = False
    ) -> None:
        """The state that `worker` held, or was building, is gone."""
        move = session.move
        if move and move.cause == "handoff" and move.target is worker:
            self.abort_handoff(session, error.message)
        elif move and move.cause == "open" and error.code != "lost":
            self.end(session, "refused", error)
        elif guilty and blame.judge_loss(session):
            self.end(session, "poisoned", blame.verdict(error))
        elif not self.can_rebuild(session):
            text = f"{error.message}, and no snapshot covers the inputs missing from its journal"
            self.end(session, "lost", Error("lost", text))
        else:
            self._evict(session, Error("handoff_failed", error.message))
            session.suspected, session.homeless_since = True, self._out.now
            self._hub.rousing.pop(session.id, None)
            self._hub.homeless[session.id] = session
            self._hub.recount(session)

    def can_rebuild(self, session: SessionRecord) -> bool:
        assert self._hub.model is not None
        if self._hub.model.recovery == "replay" and session.epoch:
            return session.journal.reaches(session.next_index)
        return session.journal.has_base

    @contextmanager
    def guard(self, session: SessionRecord | None) -> Iterator[None]:
        """A bug of ours, or a policy's, costs the session that met it and not the hub."""
        try:
            yield
        except Exception as bug:
            self.contain(bug, session)

    def contain(self, bug: Exception, session: SessionRecord | None) -> Error:
        _log.error("the hub met an internal error", exc_info=bug)
        self._hub.counters["internal_errors"] += 1
        error = Error("lost", f"the hub met an internal error: {describe(bug, 'lost').message}")
        if session:
            self.end(session, "lost", error)
            for worker in self._hub.workers.values():  # the bug may have left it half moved
                self._release(session, worker)
                if worker.handoff is session:
                    worker.handoff = None
        return error

    def end(self, session: SessionRecord, reason: client.CloseReason, error: Error) -> None:
        hub = self._hub
        if not hub.has(session):
            return
        hub.remove(session)
        closed = client.Closed(session.id, reason, error.code, error.message)
        hub.closed.append(closed)
        hub.counters[f"closed_{reason}"] += 1
        self._out.send(session.link, closed)
        self._evict(session, error)
        self.fail_waiters(session.snapshot_waiters, error)
        hub.answer(session.wish and session.wish.requester, error)

    def fail_waiters(self, waiters: list[Requester | SessionRecord], error: Error) -> None:
        for waiter in waiters:
            if isinstance(waiter, Requester):
                self._hub.answer(waiter, error)
            else:
                self.end(waiter, "refused", error)

    def _evict(self, session: SessionRecord, error: Error) -> None:
        self._abandon_move(session, error)
        self._release(session, session.owner)
        self.cancel_export(session)
        session.owner, session.residency = None, "resident"

    def _abandon_move(self, session: SessionRecord, error: Error) -> None:
        if move := session.move:
            self._finish_move(session)
            self._release(session, move.target)
            if move.group:  # a transfer that one end gave up leaves the pair out of step
                self._forget_group(move.group)
            self._hub.answer(move.requester, error)

    def _finish_move(self, session: SessionRecord) -> None:
        move, session.move = session.move, None
        if move and session.owner:
            session.owner.handoff = move.target.handoff = None

    def _release(self, session: SessionRecord, worker: WorkerRecord | None) -> None:
        if worker and worker.sessions.pop(session.id, None):
            if self._hub.has(session):
                worker.last_guest = session.id
            self._hub.tell(worker, CancelBulk(session.id))
            self._hub.tell(worker, cluster.Drop(session.id))

    # Tensor channels: one group for each ordered pair, under a new name after every failure.

    def _group(self, source: WorkerRecord, target: WorkerRecord) -> str | None:
        ours, theirs = source.ready, target.ready
        assert ours is not None and theirs is not None
        if ours.channel_backend is None or ours.channel_backend != theirs.channel_backend:
            return None
        if ours.channel_on_loopback != theirs.channel_on_loopback:
            return None
        for group, ends in self._groups.items():
            if ends == (source, target):
                return group
        # The time tells this hub's names from those of the hub before it.
        group = f"{source.id}>{target.id}#{next(self._numbers)}@{self._out.now:.3f}"
        self._groups[group] = (source, target)
        return group

    def _forget_group(self, group: str) -> None:
        for worker in self._groups.pop(group, ()):
            self._hub.tell(worker, cluster.ForgetChannel(group))
