"""The session actor: what one session does next, given its inbox, its credit and its state.

Its model state lives with the executor, under this actor's address. After every message the actor
works out the one thing that it would do next, and offers that to the batcher.

    Place -> build the state -> redo   -> Placed -> Activate -> serve -> Drop
                                                       ^          |
                                                       +- frozen -+  (a handoff, or a new hub)
"""

from functools import partial
from typing import Literal

from msgspec.structs import replace

from tempoact.actors.actor import BATCHER, HOST, HUB, Actor, Retire
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.messages.client import Input
from tempoact.actors.policies.costs import Costs
from tempoact.actors.settings import Settings
from tempoact.actors.worker.history import History
from tempoact.actors.worker.inbox import Inbox, Selection
from tempoact.actors.worker.inputs import CheckInput
from tempoact.actors.worker.outputs import Compressor
from tempoact.actors.worker.pacer import Pacer
from tempoact.actors.worker.residency import Boundary, Location, Residency
from tempoact.actors.worker.stream import Stream
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import unpack

_LEAST_BACKLOG_BYTES = 64 * 1024  # less is not worth two more messages for each chunk


class Session(Actor):
    def __init__(
        self,
        address: str,
        place: cluster.Place,
        model: cluster.ModelInfo,
        settings: Settings,
        costs: Costs,
        check_input: CheckInput,
    ) -> None:
        super().__init__()
        self.id = place.session
        self.epoch = 0
        self._transfer = place.transfer
        self.role: Literal["building", "placed", "serving", "frozen"] = "building"
        self._address = address
        self._spec = place.spec
        self._forms = model.forms
        self._is_new = not (place.snapshot_bytes or place.group or place.entries)  # just opened
        self._journals_inputs = model.has_journal and not model.has_records
        self._rate = place.spec.rate or model.rate
        self._suspected = place.suspected
        self._probation_chunks = place.probation_chunks
        self._reset_epoch = 0
        self._connection = ""
        self._unreported = local.Unreported("", 0)

        self._residency = Residency(self.out, address, place, model.fingerprint)
        self._batch_key = ""
        self._history = History(place, model, settings)
        self._redo_alone = place.redo_alone

        confirms = place.spec.control is not None
        self._inbox = Inbox(self.out, self.id, settings, check_input, confirms=confirms)
        self._stream = Stream(settings.buffer_chunks)
        self._pacer = Pacer(self.out, place.spec, model, settings, costs, self._stream)
        self._compressor = Compressor(self._spec, self._rate)
        self._ended = False

        self._offer: local.Offer | None = None
        self._selection: Selection | None = None
        self._prepared: local.Prepared | None = None  # for the task that was last dispatched
        self._working = False  # the executor has the state

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case Input():
                # The check may be what kills workers, so a suspect's must run under blame.
                self._take_input(message, check=not self._probation_chunks)
            case local.Unchecked():
                self._take_input(message.input, check=False)
            case local.Dispatched():
                self._offer, self._prepared, self._working = None, None, True
                self._pacer.note_dispatch()
                return
            case local.Stepped() | local.StepFailed():
                self._working = False
                if not self._finish_step(message):
                    return
            case client.Report():
                self._pacer.take_report(message)
            case cluster.Drop():
                self._retire()
                return
            case local.Broken(code, text, guilty):
                self._give_up(Error(code, text), guilty=guilty)
                return
            case local.Reconnected() if self.role in ("building", "placed"):
                self._retire()
                return
            case _:
                self._take_order(message)
        self._declare_unreported(self._stream.backlog_bytes)
        self._advance()

    def _take_order(self, message: Message) -> None:
        """The rarer messages, which move the state or its ownership."""
        match message:
            case client.Piece() if message.transfer == self._transfer:
                self._residency.add_piece(message.data)
            case cluster.Entry() if message.transfer == self._transfer:
                if self.role in ("building", "placed"):
                    self._history.add_waiting(message)
                else:
                    self._history.keep_older(message)
            case local.Prepared():
                self._prepared, self._working = message, False
            case local.Redone():
                self._finish_entry(message.batch_key)
            case cluster.SendEntries():
                for entry in self._history.before(message.before):
                    self.out.send(HUB, entry)
            case local.Staged():
                self._residency.location, self._residency.staged = Location.STAGED, message
                if self.role == "building":
                    self._stream.next_index = message.next_index
            case local.Built():
                self._residency.location, self._residency.staged = Location.DEVICE, None
                self._residency.nbytes = message.state_bytes
                self._batch_key, self._working = message.batch_key, False
            case local.Measured(nbytes) if nbytes > self._residency.nbytes:
                self._residency.nbytes = nbytes
                self.out.send(HUB, cluster.Grown(self.id, nbytes))
            case cluster.Activate():
                self._activate(message)
            case cluster.Export():
                self._residency.export = message
                self._pacer.expect_copy()
            case local.CopyPrepared():
                self._residency.take_prepared(message)
                self._pacer.expect_copy()
            case local.Copied():
                self._residency.release(message)
            case local.CopiedOut() | local.CopyFailed():
                self._residency.finish_copy(message, self._boundary())
            case client.Refused():  # by the hub, so the awaited input will not come
                self._inbox.awaited_id = 0
            case cluster.Suspend():
                self._residency.suspending = True
                self._compressor = Compressor(self._spec, self._rate)  # an encoder holds megabytes
            case cluster.SwapIn():
                self._residency.swap_in()
            case local.Reconnected():
                self._claim()

    # Inputs and reports.

    def _take_input(self, message: Input, *, check: bool) -> None:
        if message.epoch != self.epoch:
            return  # the client resends it when it hears of the new epoch
        inbox = self._inbox
        self._stream.acknowledge(message.received)
        if not inbox.mailbox.is_repeat(message) and self._pacer.is_stale(message):
            inbox.refuse_stale(message)
            return
        was_empty, head = inbox.is_empty, inbox.mailbox.head
        if was_empty and not inbox.mailbox.is_repeat(message):
            self._pacer.wake()
        inbox.take(message, check=check)
        if was_empty or inbox.mailbox.head is not head:
            self._pacer.note_input()

    def _declare_unreported(self, nbytes: int) -> None:
        if nbytes >= _LEAST_BACKLOG_BYTES or self._unreported.nbytes:
            unreported = local.Unreported(self._connection, nbytes)
            if unreported != self._unreported:
                self._unreported = unreported
                self.out.send(BATCHER, unreported)

    # Choosing what to do next.

    def _advance(self) -> None:
        residency = self._residency
        if self._working or residency.is_held:
            return
        offer = self._next_offer()
        residency.prepare_copy()
        if residency.wants_copy and not (offer and self._gets_ahead(offer)):
            if residency.export and residency.export.freeze:
                self.role = "frozen"
            residency.start_copy(self._boundary())
            offer = None if residency.is_held else self._next_offer()
        if offer:
            offer.task.prepared, offer.batch_key = self._prepared, self._batch_key
            self.out.send(BATCHER, offer)
        elif self._offer:
            self.out.send(BATCHER, local.Withdraw())
        self._offer = offer

    def _gets_ahead(self, offer: local.Offer) -> bool:
        export, chosen = self._residency.export, self._selection
        return bool(export and chosen and self._pacer.get_ahead(offer, chosen.head, export.hold_s))

    def _next_offer(self) -> local.Offer | None:
        residency = self._residency
        encoding = self._spec.encoding
        if residency.location is Location.UNOPENED:
            task = local.Task(self._address, self.id, self._spec.init, self._spec.seed, encoding)
            task.is_copy = self._spec.is_copy
            return self._offer_setup("open", task)
        if residency.location is Location.STAGED:
            task = local.Task(self._address, self.id, output=encoding, staged=residency.staged)
            return self._offer_setup("restore", task)
        if residency.location is not Location.DEVICE:
            return None
        if self.role == "building" and not self._history.announced:
            self._report_placed()
        if waiting := self._history.waiting:
            task = local.Task(self._address, self.id, waiting[0].value, output="discard")
            offer = self._offer_setup("step" if self._journals_inputs else "redo", task)
            if self._journals_inputs and self._forms:
                offer.form = unpack(waiting[0].value)[0]
            return offer
        if self.role != "serving" or self._ended:
            return None
        if self._prepared and self._selection:  # a newer input might need preparing too, for ever
            return self._offer_chunk(self._selection, self._form_of(self._selection.head))
        while selection := self._inbox.select():
            try:
                form = self._form_of(selection.head)
            except Error as error:
                self._inbox.fail(Selection(selection.head), error, can_retry=False)
            else:
                self._selection = selection
                return self._offer_chunk(selection, form)
        return None

    @property
    def _is_first(self) -> bool:
        return self._is_new or not self._stream.next_index

    def _form_of(self, step: Input) -> int:
        if not step.form:
            return 0
        if step.form not in self._forms:
            known = ", ".join(map(str, self._forms)) or "none"
            raise Error("bad_input", f"the model has no form {step.form}; its forms are: {known}")
        if step.form != self._forms[0] and self._is_first:
            raise Error("bad_input", f"a first chunk has the form {self._forms[0]}")
        return self._forms.index(step.form)

    def _offer_setup(self, work: local.Work, task: local.Task) -> local.Offer:
        if self._offer is None:
            self._pacer.wake()
        offer = self._pacer.offer_setup(task, work)
        offer.on_probation = self._redo_alone if work == "redo" else self._suspected
        return offer

    def _offer_chunk(self, selection: Selection, form: int) -> local.Offer | None:
        stream, head = self._stream, selection.head
        lockstep = head.mode == "step"
        if not stream.has_room or (
            not lockstep and (stream.next_index >= stream.limit or self._inbox.is_outdated)
        ):
            return None
        unchecked = self._inbox.is_unchecked(selection)
        task = local.Task(self._address, self.id, head.value, 0, self._spec.encoding, unchecked)
        if selection.events:
            task.events = [event.value for event in selection.events]
        if self._spec.encoding != "raw":
            key = stream.needs_key(lockstep=lockstep)
            task.compress = partial(self._compressor.compress, key=key)
        offer = self._pacer.offer_chunk(task, head, is_first=self._is_first)
        offer.form, offer.on_probation = form, self._probation_chunks > 0
        offer.connection = self._connection
        offer.backlog_share = stream.backlog_share(lockstep=lockstep)
        return offer

    # Results.

    def _finish_step(self, result: local.Stepped | local.StepFailed) -> bool:
        """Return whether the session lives on."""
        if self._history.waiting:
            if isinstance(result, local.StepFailed):
                self._give_up(Error(result.code, f"replay failed: {result.message}"), guilty=True)
                return False
            self._finish_entry(result.batch_key)
            return True
        assert self._selection is not None
        if isinstance(result, local.StepFailed):
            error = Error(result.code, result.message)
            self._inbox.fail(self._selection, error, can_retry=not result.spoilt)
        else:
            self._probation_chunks = max(0, self._probation_chunks - 1)
            self._inbox.finish(self._selection)
            self._emit(self._selection, result)
        return True

    def _finish_entry(self, batch_key: str) -> None:
        self._batch_key, self._working = batch_key, False
        self._stream.next_index = self._history.finish_waiting()
        if self.role == "placed" and not self._history.waiting:  # it has caught up with its source
            self._report_placed()

    def _report_placed(self) -> None:
        self.role, nbytes = "placed", self._residency.nbytes
        self.out.send(HUB, cluster.Placed(self.id, self._transfer, self._stream.next_index, nbytes))

    def _emit(self, selection: Selection, result: local.Stepped) -> None:
        applied, events = selection
        assert result.data is not None
        chunk = client.Chunk(
            self.id,
            self.epoch,
            self._stream.next_index,
            applied.id,
            self._inbox.mailbox.ack,
            result.items,
            result.data,
            self._pacer.queue_s(result),
            result.compute_s,
            result.batch_size,
            result.final,
            result.jpeg,
            self._forms[result.form] if self._forms else None,
            events[-1].id if events else 0,
            h264=result.h264,
            delta=result.delta,
        )
        made = cluster.Made(
            chunk,
            result.entry or (applied.value if self._journals_inputs else None),
            self._pacer.explain(result),
        )
        if result.entry:
            self._history.keep(chunk.index, result.entry)
        if result.encode_s:
            self.out.send(BATCHER, local.Encoded(result.encode_s))
        self._stream.emit(made, self.out.now, self._pacer.note_chunk(applied, result))
        self._batch_key, self._ended, self._is_new = result.batch_key, result.final, False
        self.out.send(HUB, made)

    # Ownership.

    def _activate(self, order: cluster.Activate) -> None:
        assert order.epoch >= self.epoch, "an epoch only grows"
        stream = self._stream
        if self.role == "placed":
            stream.next_index = order.next_index
            self._history.start_serving(order.next_index)
        self.epoch, self.role, self._residency.export = order.epoch, "serving", None
        self._connection, self._reset_epoch = order.connection, order.reset_epoch
        self._pacer.activate(order)
        stream.acknowledge(order.received)
        stream.limit = order.limit
        stream.want_key(stream.next_index)
        if held := order.pending and order.pending.held:
            self._inbox.mailbox.replace(held, held.id)
        self._inbox.start_epoch(order.epoch, order.last_input_id)
        # The hub discarded whatever was still on its way under the old epoch.
        for made in stream.since(order.next_index):
            self.out.send(HUB, replace(made, chunk=replace(made.chunk, epoch=self.epoch)))

    def _claim(self) -> None:
        self.role, self._residency.export, self._residency.suspending = "frozen", None, False
        stream, suspended = self._stream, self._residency.location is Location.HOST
        self.out.send(
            HUB,
            cluster.Claim(
                self._spec,
                self._transfer,
                self.epoch,
                stream.oldest_index,
                stream.next_index,
                suspended,
                self._reset_epoch,
                self._residency.nbytes,
            ),
        )

    def _give_up(self, error: Error, *, guilty: bool) -> None:
        lost = cluster.Lost(self.id, self._transfer, error.code, error.message, guilty)
        self.out.send(HUB, lost)
        self._retire()

    def _retire(self) -> None:
        self.out.send(BATCHER, local.Withdraw())
        self._declare_unreported(0)
        self._residency.free()
        self.out.send(HOST, local.Retired(self.id))
        self.out.effects.append(Retire())

    def _boundary(self) -> Boundary:
        pending = cluster.Pending(self._inbox.portable, self._pacer.credit_s)
        return Boundary(self.epoch, self._stream.next_index, pending, idle=self._inbox.is_empty)
