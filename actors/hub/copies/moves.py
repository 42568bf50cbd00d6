"""Getting a session's state onto a target worker, which then becomes its owner.

    open or recovery:                            Place, Standby -> Placed -> COMMIT
    handoff:       Export(freeze) -> Exported -> Place, Standby -> Placed -> COMMIT
    by records:    Place -> Placed -> Export(freeze) -> Exported -> Standby -> Placed -> COMMIT

In the last, the source plays on while the target rebuilds, and each new record is passed on. A
session reopens on another version by the same steps, but the target starts from `init` alone. It
is carried over to a version that accepts its own by its kept records, or else by a handoff.

Until the commit the source is still the owner, so an abort only has to activate it again.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.channels import Channels, can_connect
from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core.journal import AddBase, CarryOver, Cut, Opened, Recipe
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry, Requester
from tempoact.actors.hub.core.states import TRANSITIONS, Event
from tempoact.actors.hub.core.transfer_costs import Path
from tempoact.actors.messages import client, cluster
from tempoact.actors.messages.cluster import Cause
from tempoact.actors.pieces import Snapshot
from tempoact.errors import Error

_BESIDE_THE_STREAM = ("rebuild", "reopen")  # the source is frozen last, and copies nothing


@dataclass
class _Move:
    path: Path | None = None  # None if there is no source
    deadline: float = math.inf
    requester: Requester | None = None
    reopens: bool = False
    carries: bool = False  # its state to another version
    group: str | None = None  # the tensor channel that is being tried
    is_foreign: bool = False  # other weights had a part in its recipe
    transfer: int = 0
    exported: Snapshot | None = None  # as it arrives from the source
    base: Snapshot | None = None  # that is carried over, and from which its journal goes on
    sent_from: int | None = None  # once the target has been told: the chunks that it will redo
    placed: cluster.Placed | None = None
    standby: cluster.Standby | None = None
    pending: cluster.Pending | None = None  # once the source is frozen
    exported_at: float = 0.0
    frozen_at: float = 0.0


@dataclass
class Tally:
    handoffs: int = 0
    handoff_path: str | None = None
    recoveries: int = 0


class Moves:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        loads: Loads,
        snapshots: Snapshots,
        blame: Blame,
    ) -> None:
        self.channels = Channels(registry)
        self.tallies = defaultdict[Session, Tally](Tally)
        self._hub = registry
        self._out = registry.out
        self._lifecycle = lifecycle
        self._snapshots = snapshots
        self._loads = loads
        self._blame = blame
        self._moves: dict[Session, _Move] = {}
        lifecycle.listeners.append(self._hear)

    def place(self, session: Session, target: Worker) -> None:
        """Build a session that has no owner from its journal, or else reopen it."""
        assert target.version is not None
        if session.is_new and target.version is not session.version:
            self._lifecycle.start_afresh(session, target.version)
        index = session.ledger.next_index
        session.journal.apply(Cut(index))
        recipe = session.journal.recipe(index) if target.version is session.version else None
        if carries := recipe is None and session.may_carry_over_to(target.version):
            recipe = _kept_records(session) or session.journal.recipe(index)
        self._lifecycle.apply(session, Event.PLACE, target)
        transfer = next(self._hub.term.serials)
        self._moves[session] = _Move(reopens=recipe is None, carries=carries, transfer=transfer)
        self._send_state(session, recipe or Recipe(None))

    def hold_s(self, session: Session, target: Worker) -> float:
        """How long a handoff would keep the session from making chunks."""
        assert session.owner is not None
        path = self._path(session, has_channel=can_connect(session.owner, target))
        return session.version.costs.hold_s(path, self._loads.state_bytes(session))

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
        assert target.version is not None
        crosses = target.version is not session.version
        carries = crosses and session.may_carry_over_to(target.version)
        group = None if crosses else self.channels.between(session.owner, target)
        self._lifecycle.apply(session, Event.HAND_OFF, target)
        self._moves[session] = _Move(
            None, deadline, requester, crosses and not carries, carries, group
        )
        self._start_handoff(session)

    def pass_on(self, session: Session, index: int, record: cluster.Record) -> None:
        """The source has made another chunk."""
        if (move := self._moves[session]).path == "rebuild":
            self._hub.tell(session.target, cluster.Entry(session.id, move.transfer, index, record))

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
        if move.transfer != exported.transfer:
            return
        move.pending, move.exported_at = exported.pending, self._out.now
        move.frozen_at = self._out.now - exported.held_s
        if move.path in _BESIDE_THE_STREAM:
            self._stand_by_if_level(session)
        elif exported.skeleton:
            self._send_state(session, Recipe(None), exported.skeleton)
        else:
            move.exported = self._snapshots.allocate(exported.snapshot_bytes, exported.next_index)

    def add_piece(self, session: Session, piece: client.Piece) -> None:
        move = self._moves[session]
        if (snapshot := move.exported) and move.transfer == piece.transfer:
            snapshot.add(piece.data)
            if snapshot.complete:
                move.exported, move.base = None, snapshot if move.carries else None
                self._send_state(session, Recipe(snapshot))

    def fail(self, session: Session, failure: cluster.ExportFailed) -> None:
        if self._moves[session].transfer == failure.transfer:
            self._hub.counters["exports_failed"] += 1
            self._lifecycle.abort(session, failure.message)

    def fall_back(self, group: str) -> None:
        """A tensor channel failed: move the session through the hub instead."""
        ends = self.channels.ends.get(group)
        self.channels.forget(group)
        session = ends and ends[1].handoff
        if session and (move := self._moves[session]).group == group:
            self._hub.counters["link_failures"] += 1
            if move.sent_from is not None:
                self._hub.tell(session.target, cluster.Drop(session.id))
            self._moves[session] = _Move(None, move.deadline, move.requester)
            self._start_handoff(session)

    # From the target.

    def take_placed(self, session: Session, placed: cluster.Placed) -> None:
        move = self._moves[session]
        first, move.placed = move.placed is None, placed
        if placed.stands_by and session.epoch:
            self._commit(session)
        elif placed.stands_by:
            self._finish_open(session, placed)
        elif move.path in _BESIDE_THE_STREAM:
            if first:
                self._freeze(session)
            self._stand_by_if_level(session)

    def _finish_open(self, session: Session, placed: cluster.Placed) -> None:
        """Only now is the state's size known for sure."""
        assert session.target is not None
        if self._loads.note_open(session, placed.state_bytes):
            session.ledger.start_at(placed.next_index)  # a restored stream goes on counting
            session.journal.apply(Opened(placed.next_index))
            if session.spec.fingerprint:
                session.journal.apply(CarryOver(placed.next_index))
            self._commit(session)
        elif self._loads.best_worker(session):
            self._lifecycle.lose(session, "its worker had no room for it")
        else:
            self._hub.counters["rejected"] += 1
            text = f"no worker has room for a state of {placed.state_bytes} bytes"
            self._lifecycle.end(session, "refused", Error("at_capacity", text))

    def _stand_by_if_level(self, session: Session) -> None:
        move = self._moves[session]
        is_level = move.placed and move.placed.next_index == session.ledger.next_index
        if move.pending and not move.standby and (is_level or move.reopens):
            self._stand_by(session)

    def _stand_by(self, session: Session) -> None:
        """Give the target all that it needs to go on, should this hub die as it commits."""
        move, ledger = self._moves[session], session.ledger
        for made in ledger.unreceived:  # another version must never redo their records
            self._hub.tell(session.target, replace(made, record=None) if move.reopens else made)
        epoch = self._lifecycle.reserve_epoch(session)
        move.standby = cluster.Standby(session.id, epoch, None, ledger.handovers)
        if session.epoch:
            handovers = ledger.with_handover(self._cause(session), session.model.fingerprint)
            move.standby.next_index, move.standby.handovers = ledger.next_index, handovers
        self._hub.tell(session.target, move.standby)

    def _cause(self, session: Session) -> Cause:
        move, recovery = self._moves[session], session.model.recovery
        if move.reopens:
            return "reopen"
        is_exact = session.journal.is_exact(session.ledger.next_index)
        goes_back = not (move.path or session.model.has_journal or is_exact)
        if move.is_foreign and session.epoch and not goes_back:
            return "rebuild"
        if move.path:
            return "rebuild" if move.path == recovery == "rebuild" else "handoff"
        if session.is_resumed and is_exact:
            return "replay"  # of nothing
        return recovery if session.epoch else "open"

    def _commit(self, session: Session) -> None:
        cause, target, now = self._cause(session), session.target, self._out.now
        move = self._moves.pop(session)
        assert target and target.ready and move.standby and move.sent_from is not None
        assert move.placed is not None
        standby = replace(move.standby, handovers=move.placed.handovers)
        if move.reopens:
            self._reopen(session, move)
            session.ledger.unreceived = [replace(x, record=None) for x in session.ledger.unreceived]
        elif move.path:
            carrier = target.ready.channel_backend if move.group else "zeromq"
            self.tallies[session].handoffs += 1
            self.tallies[session].handoff_path = "records" if move.path == "rebuild" else carrier
            self._hub.counters["handoffs"] += 1
            session.version.costs.observe(
                move.path, self._loads.state_bytes(session), now - move.frozen_at
            )
        elif session.is_unparking:
            self._loads.note_size(session, move.placed.state_bytes)
            self._hub.counters["unparked"] += 1
        elif session.epoch:
            self.tallies[session].recoveries += 1
            self._hub.counters["recoveries"] += 1
        if move.carries:
            self._carry_over(session, move)
        if pending := move.pending:  # the client went on playing
            pending = replace(pending, credit_s=pending.credit_s - now + move.exported_at)
        self._lifecycle.commit(session, move.transfer, cause, standby, pending)
        self._hub.answer(move.requester)
        if session.model.has_records:  # so that the new owner can give them to the next hub
            older = session.journal.entries.newest_first(move.sent_from)
            self._send_entries(session, target, move.transfer, older)

    def _reopen(self, session: Session, move: _Move) -> None:
        assert session.target and session.target.version and move.placed
        self._lifecycle.start_afresh(session, session.target.version)
        self._loads.note_open(session, move.placed.state_bytes)
        self._hub.counters["reopens"] += 1
        if move.pending:  # the client sends its input again, and the new model checks it
            move.pending = replace(move.pending, held=None)

    def _carry_over(self, session: Session, move: _Move) -> None:
        assert session.target and session.target.version and move.placed
        self._lifecycle.carry_over(session, session.target.version)
        if move.base:  # or a recovery would replay old inputs on new weights
            session.journal.apply(AddBase(move.base))
        self._loads.note_size(session, move.placed.state_bytes)
        if move.pending:
            move.pending = replace(move.pending, held=None)

    def _path(self, session: Session, *, has_channel: bool) -> Path:
        if has_channel:
            return "channel"
        return "rebuild" if session.model.has_records and session.can_rebuild else "pieces"

    def _start_handoff(self, session: Session) -> None:
        move = self._moves[session]
        move.transfer = next(self._hub.term.serials)
        has_channel = move.group is not None
        move.path = "reopen" if move.reopens else self._path(session, has_channel=has_channel)
        recipe = session.journal.recipe(session.ledger.next_index)
        if move.carries:
            recipe = _kept_records(session)
            move.path = "rebuild" if recipe else "pieces"
        if move.reopens:
            self._send_state(session, Recipe(None))
        elif move.path == "rebuild" and recipe:
            self._send_state(session, recipe)
        else:
            self._freeze(session)

    def _freeze(self, session: Session) -> None:
        move = self._moves[session]
        assert move.path is not None and session.owner is not None
        hold_s = session.version.costs.hold_s(move.path, self._loads.state_bytes(session))
        others = self._loads.of(session.owner)
        if others.demand + session.demand > others.capacity:
            hold_s = 0.0  # it could get ahead only by making the others late
        order = cluster.Export(session.id, session.epoch, move.transfer, hold_s, True, move.group)
        self._hub.tell(session.owner, replace(order, copy=move.path not in _BESIDE_THE_STREAM))

    def _send_state(self, session: Session, recipe: Recipe, skeleton: str = "") -> None:
        move, snapshot, indices = self._moves[session], recipe.snapshot, recipe.indices
        move.sent_from = recipe.spans[-1].start if recipe.spans else session.ledger.next_index
        if not skeleton:  # no channel carried this state, but its cost counts for the path asked
            move.group = None
        place = cluster.Place(
            session.id,
            move.transfer,
            session.spec,
            snapshot.nbytes if snapshot else 0,
            move.group,
            skeleton,
            len(indices),
            session in self._blame.suspects,
            self._blame.probation_chunks(session),
            self._blame.must_redo_alone(session),
            self._blame.probation_input_id(session),
        )
        place.saved_by = "" if session.epoch else session.spec.fingerprint
        is_own = skeleton or move.reopens or not session.journal.is_foreign(recipe)
        move.is_foreign = move.carries or not is_own
        place.is_carried = move.is_foreign or bool(place.saved_by)
        place.reseed = snapshot.reseed if snapshot else None
        if session.spec.rows and not session.epoch:
            place.room_bytes = self._loads.most_free_bytes(session)
        self._hub.tell(session.target, place)
        for piece in snapshot.pieces if snapshot else ():
            self._hub.tell(session.target, client.Piece(session.id, move.transfer, piece))
        self._send_entries(session, session.target, move.transfer, indices)
        if move.path not in _BESIDE_THE_STREAM:
            self._stand_by(session)

    def _send_entries(
        self, session: Session, worker: Worker | None, transfer: int, indices: Iterable[int]
    ) -> None:
        for index in indices:
            entry = cluster.Entry(session.id, transfer, index, session.journal.entries[index])
            self._hub.tell(worker, entry)

    def _hear(self, session: Session, event: Event, error: Error | None) -> None:
        if error and (move := self._moves.pop(session, None)):
            if move.group:  # a transfer that one end gave up leaves the pair out of step
                self.channels.forget(move.group)
            self._hub.answer(move.requester, error)
        if event is Event.ABORT:
            self._hub.counters["handoffs_aborted"] += 1
        elif event is Event.END:
            self.tallies.pop(session, None)


def _kept_records(session: Session) -> Recipe | None:
    has_some = session.model.kept_records is not None
    return session.journal.compact_recipe(session.ledger.next_index) if has_some else None
