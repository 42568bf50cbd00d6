"""Turns a session's inputs into offers of steps, and the steps' results into chunks."""

from functools import partial

from msgspec.structs import replace

from tempoact.actors.actor import BATCHER, HUB, Outbox
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.settings import Settings
from tempoact.actors.worker.inbox import Inbox, Selection
from tempoact.actors.worker.inputs import CheckInput
from tempoact.actors.worker.outputs import Compressor
from tempoact.actors.worker.pacer import Pacer
from tempoact.actors.worker.stream import Stream
from tempoact.errors import Error

_LEAST_BACKLOG_BYTES = 64 * 1024  # less is not worth two more messages for each chunk


class Streamer:
    def __init__(
        self,
        out: Outbox,
        address: str,
        place: cluster.Place,
        model: cluster.ModelInfo,
        settings: Settings,
        check_input: CheckInput,
        stream: Stream,
        pacer: Pacer,
    ) -> None:
        spec = self._spec = place.spec
        self.stream = stream
        self.inbox = Inbox(out, place.session, settings, check_input, confirms=bool(spec.control))
        self.selection: Selection | None = None  # that was last offered
        self.connection = ""
        self._out = out
        self._address = address
        self._model = model
        self._pacer = pacer
        self._probation_chunks = place.probation_chunks
        self._probation_input_id = place.probation_input_id
        self._is_new = not (place.snapshot_bytes or place.group or place.entries)  # just opened
        self.has_ended = False
        self._unreported = local.Unreported("", 0)
        self.drop_encoder()

    def drop_encoder(self) -> None:
        """It holds megabytes. Another is made for the next chunk."""
        self._compressor = Compressor(self._spec, self._spec.rate or self._model.rate)

    def start_epoch(self, order: cluster.Activate) -> None:
        stream, self.connection = self.stream, order.connection
        if order.assigned:
            self._out.send(HUB, order.assigned)
        self._pacer.activate(order)
        stream.acknowledge(order.received)
        stream.limit = order.limit
        stream.want_key(stream.next_index)
        if held := order.pending and order.pending.held:
            self.inbox.mailbox.replace(held, held.id)
        self.inbox.start_epoch(order.epoch, order.last_input_id, order.applied_id)
        # The hub discarded whatever was still on its way under the old epoch.
        for made in stream.since(order.next_index):
            self._out.send(HUB, replace(made, chunk=replace(made.chunk, epoch=order.epoch)))

    def take_input(self, message: client.Input, *, check: bool) -> None:
        inbox = self.inbox
        if message.epoch != inbox.epoch:
            return  # the client resends it when it hears of the new epoch
        self.stream.acknowledge(message.received)
        is_new = not inbox.mailbox.is_repeat(message)
        if is_new and message.observed and self._pacer.is_stale(message):
            inbox.refuse_stale(message)
            return
        was_empty, head = inbox.is_empty, inbox.mailbox.head
        if was_empty and is_new:
            self._pacer.wake()
        # The check may be what kills workers, so a suspect's must run under blame.
        is_suspect = self._probation_chunks or message.id <= self._probation_input_id
        inbox.take(message, check=check and not is_suspect)
        if was_empty or inbox.mailbox.head is not head:
            self._pacer.note_input()

    def declare_unreported(self, nbytes: int) -> None:
        if nbytes >= _LEAST_BACKLOG_BYTES or self._unreported.nbytes:
            unreported = local.Unreported(self.connection, nbytes)
            if unreported != self._unreported:
                self._unreported = unreported
                self._out.send(BATCHER, unreported)

    def offer(self, *, is_prepared: bool) -> local.Offer | None:
        """A prepared input runs even if a newer has come, which might need preparing too."""
        if self.has_ended:
            return None
        while selection := (is_prepared and self.selection) or self.inbox.select():
            try:
                form = self._form_of(selection.head) if selection.head.form else 0
            except Error as error:
                self.inbox.fail(Selection(selection.head), error, can_retry=False)
            else:
                self.selection = selection
                return self._offer_chunk(selection, form)
        return None

    def fail(self, failure: local.StepFailed) -> None:
        assert self.selection is not None
        error = Error(failure.code, failure.message)
        self.inbox.fail(self.selection, error, can_retry=not failure.spoilt)

    def emit(self, result: local.Stepped) -> cluster.Made:
        assert self.selection is not None and result.data is not None
        self._probation_chunks = max(0, self._probation_chunks - 1)
        self.inbox.finish(self.selection, paused=result.paused)
        (applied, events), model = self.selection, self._model
        chunk = client.Chunk(
            session=self._spec.session,
            epoch=self.inbox.epoch,
            index=self.stream.next_index,
            input_id=applied.id,
            ack=self.inbox.mailbox.ack,
            items=result.items,
            data=result.data,
            queue_s=self._pacer.queue_s(result),
            compute_s=result.compute_s,
            batch_size=result.batch_size,
            final=result.final,
            jpeg=result.jpeg,
            form=model.forms[result.form] if model.forms else None,
            event_id=events[-1].id if events else 0,
            h264=result.h264,
            delta=result.delta,
            paused=result.paused,
        )
        record = None
        if result.record:
            record = cluster.Record(result.record, evidence=result.evidence)
        elif model.has_journal:
            values = [each.value for each in events]
            record = cluster.Record(applied.value, values, result.form, result.evidence)
        made = cluster.Made(chunk, record, self._pacer.explain(result), self.inbox.take_news())
        made.rests = result.paused and self.inbox.mailbox.newest is None
        if result.encode_s:
            self._out.send(BATCHER, local.Encoded(result.encode_s))
        self.stream.emit(made, self._out.now, self._pacer.note_chunk(applied, result))
        self.has_ended, self._is_new = result.final, False
        self._out.send(HUB, made)
        return made

    @property
    def _is_first(self) -> bool:
        return self._is_new or not self.stream.next_index

    def _form_of(self, step: client.Input) -> int:
        forms = self._model.forms
        if step.form not in forms:
            known = ", ".join(map(str, forms)) or "none"
            raise Error("bad_input", f"the model has no form {step.form}; its forms are: {known}")
        if step.form != forms[0] and self._is_first:
            raise Error("bad_input", f"a first chunk has the form {forms[0]}")
        return forms.index(step.form)

    def _offer_chunk(self, selection: Selection, form: int) -> local.Offer | None:
        stream, head, spec = self.stream, selection.head, self._spec
        lockstep = head.mode == "step"
        is_at_limit = not lockstep and stream.next_index >= stream.limit
        if not stream.has_room or is_at_limit or self.inbox.is_outdated:
            return None
        unchecked = self.inbox.is_unchecked(selection)
        task = local.Task(self._address, spec.session, head.value, 0, spec.encoding, unchecked)
        task.rows = spec.rows
        if selection.events:
            task.events = [event.value for event in selection.events]
        if spec.encoding != "raw":
            key = stream.needs_key(lockstep=lockstep)
            task.compress = partial(self._compressor.compress, key=key)
        offer = self._pacer.offer_chunk(task, head, is_first=self._is_first)
        last_id = self._probation_input_id
        is_suspect = last_id > 0 and self.inbox.first_unproven_id(selection) <= last_id
        offer.form, offer.on_probation = form, self._probation_chunks > 0 or is_suspect
        offer.connection = self.connection
        offer.backlog_share = stream.backlog_share(lockstep=lockstep)
        return offer
