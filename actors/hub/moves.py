"""Getting a session's state onto a target worker, which then becomes its owner.

    handoff:   Export(freeze) -> Exported -> Place -> Placed -> COMMIT
    open or recovery:                        Place -> Placed -> COMMIT

Until the commit the source is still the owner, so an abort only has to activate it again.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tempoact.actors.hub.blame import Blame
from tempoact.actors.hub.channels import Channels
from tempoact.actors.hub.lifecycle import TRANSITIONS, Event, Lifecycle, Session
from tempoact.actors.hub.registry import Registry, Requester
from tempoact.actors.hub.snapshots import Snapshots
from tempoact.actors.hub.workers import Worker
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error
from tempoact.transport.wire.payload import Payload

_PIECES_PATH = "zeromq"


@dataclass
class _Move:
    cause: client.Cause
    deadline: float = math.inf
    requester: Requester | None = None
    group: str | None = None  # the tensor channel that is being tried
    transfer: int = 0
    exported: Snapshot | None = None  # as it arrives from the source
    sent: bool = False  # the target has been told
    pending: cluster.Pending | None = None
    frozen_at: float = 0.0


@dataclass
class Tally:
    handoffs: int = 0
    handoff_path: str | None = None
    recoveries: int = 0


class Moves:
    def __init__(
        self, registry: Registry, lifecycle: Lifecycle, snapshots: Snapshots, blame: Blame
    ) -> None:
        self.channels = Channels(registry)
        self.tallies = defaultdict[Session, Tally](Tally)
        self._hub = registry
        self._out = registry.out
        self._lifecycle = lifecycle
        self._snapshots = snapshots
        self._blame = blame
        self._moves: dict[Session, _Move] = {}
        lifecycle.listeners.append(self._hear)

    def place(self, session: Session, target: Worker) -> None:
        """Build a session that has no owner from its journal."""
        journal = session.journal
        cause: client.Cause = self._hub.model.recovery if session.epoch else "open"
        replays = journal.inputs_before(session.stream.next_index) if cause == "replay" else []
        self._lifecycle.apply(session, Event.PLACE, target)
        self._moves[session] = _Move(cause, transfer=next(self._hub.transfers))
        self._send_state(session, journal.snapshot, replays=replays)

    def can_hand_off(self, session: Session, target: Worker) -> bool:
        return (
            Event.HAND_OFF in TRANSITIONS[session.state]
            and session.owner is not None
            and session.owner is not target
            and not (session.owner.handoff or target.handoff)
        )

    def hand_off(
        self, session: Session, target: Worker, requester: Requester | None = None
    ) -> None:
        assert session.owner is not None and self.can_hand_off(session, target)
        deadline = self._out.now + 2 * self._hub.settings.transfer_timeout_s  # two paths to try
        group = self.channels.between(session.owner, target)
        self._lifecycle.apply(session, Event.HAND_OFF, target)
        self._moves[session] = _Move("handoff", deadline, requester, group)
        self._start_export(session)

    def is_arriving(self, session: Session, worker: Worker, transfer: int) -> bool:
        return session.target is worker and self._moves[session].transfer == transfer

    def tick(self) -> None:
        for worker in self._hub.workers.values():
            if (session := worker.handoff) and self._out.now >= self._moves[session].deadline:
                with self._lifecycle.guard(session):
                    self._lifecycle.abort(session, "the transfer did not finish in time")

    # From the source.

    def begin(self, session: Session, exported: cluster.Exported) -> None:
        move = self._moves[session]
        if move.transfer == exported.transfer:
            move.pending, move.frozen_at = exported.pending, self._out.now
            if exported.skeleton:
                self._send_state(session, None, skeleton=exported.skeleton)
            else:
                move.exported = self._snapshots.allocate(exported.snapshot_bytes)

    def add_piece(self, session: Session, piece: client.Piece) -> None:
        move = self._moves[session]
        if (snapshot := move.exported) and move.transfer == piece.transfer:
            snapshot.add(piece.data)
            if snapshot.complete:
                move.exported = None
                self._send_state(session, snapshot)

    def fail(self, session: Session, failure: cluster.ExportFailed) -> None:
        if self._moves[session].transfer == failure.transfer:
            self._hub.counters["exports_failed"] += 1
            self._lifecycle.abort(session, failure.message)

    def fall_back_to_pieces(self, group: str) -> None:
        """A tensor channel failed: send the state through the hub instead."""
        ends = self.channels.ends.get(group)
        self.channels.forget(group)
        session = ends and ends[1].handoff
        if session and (move := self._moves[session]).group == group:
            self._hub.counters["link_failures"] += 1
            if move.sent:
                self._hub.tell(session.target, cluster.Drop(session.id))
            move.group, move.sent, move.exported = None, False, None
            self._start_export(session)

    # From the target.

    def commit(self, session: Session, placed: cluster.Placed) -> None:
        move, counters = self._moves.pop(session), self._hub.counters
        if move.cause == "open":
            session.stream.start_at(placed.next_index)  # a restored stream goes on counting
            session.journal.start_at(placed.next_index)
        elif move.cause == "handoff":
            assert session.target is not None and session.target.ready is not None
            tally, backend = self.tallies[session], session.target.ready.channel_backend
            tally.handoffs += 1
            tally.handoff_path = backend if move.group else _PIECES_PATH
            counters["handoffs"] += 1
        else:
            self.tallies[session].recoveries += 1
            counters["recoveries"] += 1
        session.stream.change_owner()
        pending = move.pending
        if pending:  # the client went on playing
            pending = replace(pending, credit_s=pending.credit_s - self._out.now + move.frozen_at)
        self._lifecycle.commit(session, move.transfer, move.cause, pending)
        self._hub.answer(move.requester)

    def _start_export(self, session: Session) -> None:
        move = self._moves[session]
        move.transfer = next(self._hub.transfers)
        order = cluster.Export(session.id, session.epoch, move.transfer, True, move.group)
        self._hub.tell(session.owner, order)

    def _send_state(
        self,
        session: Session,
        snapshot: Snapshot | None,
        *,
        skeleton: str = "",
        replays: Sequence[Payload] = (),
    ) -> None:
        move = self._moves[session]
        move.sent = True
        if not skeleton:
            move.group = None
        place = cluster.Place(
            session.id,
            move.transfer,
            session.spec,
            snapshot.nbytes if snapshot else 0,
            move.group,
            skeleton,
            len(replays),
            session in self._blame.suspects,
            self._blame.probation_chunks(session, move.cause),
        )
        self._hub.tell(session.target, place)
        for piece in snapshot.pieces if snapshot else ():
            self._hub.tell(session.target, client.Piece(session.id, move.transfer, piece))
        for value in replays:
            self._hub.tell(session.target, cluster.Replay(session.id, move.transfer, value))

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if error and (move := self._moves.pop(session, None)):
            if move.group:  # a transfer that one end gave up leaves the pair out of step
                self.channels.forget(move.group)
            self._hub.answer(move.requester, error)
        if event is Event.ABORT:
            self._hub.counters["handoffs_aborted"] += 1
        elif event is Event.END:
            self.tallies.pop(session, None)
