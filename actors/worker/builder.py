"""Builds a session's state from a base and entries, and keeps its records for the next hub."""

from collections import deque

from tempoact.actors.actor import DRIVER, HUB, Outbox
from tempoact.actors.entries import Entries
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import Entry, ModelInfo, Place, Record, Reset
from tempoact.actors.pieces import Snapshot
from tempoact.actors.settings import Settings
from tempoact.actors.worker.lifecycle import State
from tempoact.actors.worker.pacer import Pacer
from tempoact.transport.wire.payload import Payload


class Builder:
    def __init__(
        self,
        out: Outbox,
        address: str,
        place: Place,
        model: ModelInfo,
        settings: Settings,
        pacer: Pacer,
    ) -> None:
        self.next_index = 0  # of the chunk that follows what it has built
        self.differs = False  # from the state that its base and entries are of
        self.inherited: Reset | None = None  # from a snapshot's session, which no chunk had told
        self._out = out
        self._address = address
        self._place = place
        self._model = model
        self._pacer = pacer
        self._arriving = Snapshot(place.snapshot_bytes) if place.snapshot_bytes else None
        self._staged: local.Staged | None = None
        self._reseed = place.reseed  # of its first base, and not after a suspension
        self._announced = place.entries  # and not yet applied
        self._waiting: deque[Entry] | None = None  # not for every session: a deque is large
        self._kept = Entries(model, settings) if model.has_records else None
        if place.group:
            self.stage([], place.group, place.skeleton)

    @property
    def is_level(self) -> bool:
        """Whether it has applied all the entries that it knows of."""
        return not (self._announced or self._waiting)

    # The base.

    def add_piece(self, piece: Payload) -> None:
        if self._arriving:
            self._arriving.add(piece)
            if self._arriving.complete:
                self.stage(self._arriving.pieces)
                self._arriving = None

    def stage(self, pieces: list[Payload], group: str | None = None, skeleton: str = "") -> None:
        job = local.Stage(self._address, self._model.fingerprint, pieces, group, skeleton)
        job.accepted, job.is_carried = self._model.accepted, self._place.is_carried
        self._out.send(DRIVER, job)

    def take_staged(self, staged: local.Staged) -> None:
        self._staged, self.next_index = staged, staged.next_index

    def finish_base(self, built: local.Built) -> None:
        is_foreign = self._staged and self._staged.meets_other_weights
        self._staged, self._reseed, self.differs = None, None, built.differs
        self.inherited = built.reset or ("rebuild" if is_foreign else None)

    # The entries.

    def add_entry(self, entry: Entry) -> None:
        self._waiting = self._waiting or deque()
        self._waiting.append(entry)

    def finish_entry(self, redone: local.Redone) -> None:
        assert self._waiting
        self.differs, self.inherited = self.differs or redone.differs, None
        entry = self._waiting.popleft()
        self._announced, self.next_index = max(0, self._announced - 1), entry.index + 1
        self.keep(entry.index, entry.record)

    def finish(self, next_index: int) -> None:
        self._waiting = None
        if self._kept:
            self._kept.end_at(next_index)

    def offer(self, state: State) -> local.Offer | None:
        place, spec = self._place, self._place.spec
        task = local.Task(self._address, place.session, output=spec.encoding, is_copy=spec.is_copy)
        task.rows, task.room_bytes = spec.rows, place.room_bytes
        if state is State.UNOPENED:
            task.value, task.seed = spec.init, spec.seed
            offer = self._pacer.offer_setup(task, "open")
        elif state is State.STAGED:
            task.staged, task.reseed = self._staged, self._reseed
            offer = self._pacer.offer_setup(task, "restore")
        elif self._waiting:
            record = self._waiting[0].record
            task.value, task.events, task.evidence = record.value, record.events, record.evidence
            offer = self._pacer.offer_setup(task, "redo")
            offer.form = record.form
        else:
            return None
        offer.on_probation = place.redo_alone if offer.work == "redo" else place.suspected
        return offer

    # The model's own records, which a new hub would otherwise lack.

    def keep(self, index: int, record: Record) -> None:
        if self._kept:
            self._kept.append(index, record)
            self._kept.forget_before(self._kept.needed_from)

    def keep_older(self, entry: Entry) -> None:
        if self._kept:
            self._kept.add_older(entry.index, entry.record)

    def send_kept(self, before: int) -> None:
        if kept := self._kept:
            session, transfer = self._place.session, self._place.transfer
            for index in kept.newest_first(before):
                self._out.send(HUB, Entry(session, transfer, index, kept[index]))
