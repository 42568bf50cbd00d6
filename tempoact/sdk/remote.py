"""The client's half of one session: inputs until they are answered, and chunks until taken."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tempoact.actors.actor import HUB, Outbox
from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk.playback import Playback
from tempoact.sdk.results import Chunk, Reset, Runs
from tempoact.transport.mailbox import Credit
from tempoact.transport.wire.payload import Payload, check_size, pack

if TYPE_CHECKING:
    from tempoact.sdk.recording.sessions import SessionWriter

NOTHING = pack(None)

Action = Callable[[], object]


def _is_kept(message: client.Input) -> bool:
    """Until it is answered, since no later input replaces it."""
    return message.mode == "event" or message.is_queued


class InputError(Error):
    """Why a streamed input or an event was refused."""

    input_id = 0


class Waiters(dict[Action, None]):
    """Actions that wait for something to change. They keep their order, as waiting steps must."""

    def __init__(self, ready: deque[Action]) -> None:
        self._ready = ready

    def add(self, action: Action) -> None:
        self[action] = None

    def discard(self, action: Action) -> None:
        self.pop(action, None)

    def wake(self) -> None:
        """The actor calls each at the end of its turn, so that none sees a half-made change."""
        self._ready.extend(self)
        self.clear()


class RemoteSession:
    def __init__(
        self, out: Outbox, waiters: Waiters, spec: client.Open, limits: client.Welcome
    ) -> None:
        self.id = spec.session
        self.spec = spec
        self.assigned: client.Assigned | None = None
        self.epoch = 0
        self.rate = 0.0
        self.closed: client.Closed | None = None
        self.queued = False
        self.delay = ""  # what the hub has said that it waits for
        self.attempt = 0  # of a named session's last Open or Resume
        self.is_resumed = False
        self.is_stranded = False  # its hub has said that it has no worker for it
        self.attached = False  # the hub at the other end of the link knows this session
        self.received = 0
        self.playback = Playback(1, spec.delivery, limits.buffer_chunks)  # rate unknown as yet
        self.waiters = waiters
        self.answers: dict[int, Chunk | Error | None] = {}  # to the steps that callers wait for
        self.errors: deque[Error] = deque(maxlen=limits.input_window)  # of streamed inputs
        self.stale_inputs = 0  # observations that were refused as too old, which is no error
        self.obsolete_id = 0  # nobody wants to hear of the failure of inputs up to this one
        self.spent_id = 0  # of the last input that the model's pause has used up
        self.dropped_inputs = 0  # that were `unapplied` when it ended
        self.recording: SessionWriter | None = None
        self._out = out
        self._limits = limits
        self._credit = Credit(limits.input_window)
        self._last_id = 0
        # What a new owner would have to be told: unanswered steps and events, and the streamed
        # inputs from the last acknowledged one on, since a newer one may yet be refused. So too
        # those with keys that have yet to reach a chunk.
        self._inputs: list[client.Input] = []
        self._sent_id = 0
        self._used_id = 0  # of the last chunk's input
        self._refused_ids: deque[int] = deque(maxlen=2 * limits.input_window + client.EVENT_WINDOW)
        self._reported = (0, 0, False, False)
        self._carried = 0  # the `received` of the last input that was sent
        self._wants_key = False
        self._runs = Runs()
        self._reset: Reset | None = None

    @property
    def outlives_hub(self) -> bool:
        """A fork's or a restore's source may be gone, so that is not asked for again."""
        is_repeatable = bool(self.assigned) or not self.spec.is_copy
        return self.spec.name is not None and is_repeatable and not self.closed

    @property
    def can_queue_step(self) -> bool:
        steps = sum(each.mode == "step" for each in self._inputs)
        # Answers that nobody waited for stay in the buffer, which must not grow without end.
        return steps < self._limits.input_window and self.playback.room > -steps - 1

    @property
    def has_delivered_all(self) -> bool:
        """Whether the session's owner has confirmed every input."""
        return self.attached and not self._credit and all(self.is_sent(x.id) for x in self._inputs)

    @property
    def unapplied(self) -> int:
        """How many steps and events have no answer yet, and no caller who waits for one."""
        return sum(_is_kept(each) and each.id not in self.answers for each in self._inputs)

    def can_queue_event(self, value: Payload) -> bool:
        sizes = [each.value.nbytes for each in self._inputs if each.mode == "event"]
        fits = sum(sizes) + value.nbytes <= self._limits.max_message_bytes
        return not sizes or (fits and len(sizes) < client.EVENT_WINDOW)

    def is_sent(self, input_id: int) -> bool:
        return input_id <= self._sent_id

    def is_acknowledged(self, input_id: int) -> bool:
        return self.attached and input_id <= self._credit.ack

    def submit(
        self,
        mode: client.InputMode,
        value: Payload = NOTHING,
        form: tuple[int, int] | None = None,
        observed: client.Observed | None = None,
    ) -> int:
        """Never waits. A streamed input that is still waiting for credit is replaced."""
        self.check_open()
        check_size(value.nbytes, self._limits.max_message_bytes)
        self._last_id += 1
        final = mode in ("pause", "step")
        message = client.Input(self.id, self.epoch, self._last_id, mode, value, 0, form, observed)
        if mode != "event" and self._inputs:
            self._drop_replaced(message, above_id=0 if final else self._sent_id)
        self._inputs.append(message)
        if not final:
            self.report()
        self._flush()
        return self._last_id

    def keep_unclaimed(self, answer: Chunk | Error | None) -> None:
        """Treat a step's answer as a streamed one, because its caller will not take it."""
        if isinstance(answer, Error):
            self.errors.append(answer)
        elif answer:
            self.playback.add(answer, self._out.now)
            self.request_key_frame()  # the next step's caller will not have seen this one

    def check_open(self) -> None:
        if self.closed:
            raise Error(self.closed.code, self.closed.message)

    def report(self, *, credit_s: float | None = None, hungry: bool = False) -> None:
        limit = self.received + self.playback.room
        wants_key = self._wants_key or self.playback.is_overfull
        report = (self.received, limit, wants_key, hungry)
        if self.attached and (report > self._reported or credit_s is not None):
            self._reported = report
            message = client.Report(self.id, self.received, limit, credit_s, hungry, wants_key)
            message.clock_s = self._out.now if self.spec.control else None
            self._out.send(HUB, message)

    def report_unless_carried(self) -> None:
        if self._carried != self.received:
            self.report()

    def request_key_frame(self) -> None:
        if self.spec.encoding == "h264":
            self._wants_key = True
            self.report()

    def note_taken(self) -> None:
        """Tell the server of new room only if it may be about to run out."""
        if 2 * (self._reported[1] - self.received) <= self._limits.buffer_chunks:
            self.report()
        self.waiters.wake()  # a step may be waiting for that room

    def ask_again(self) -> None:
        """A named session goes on wherever the store is. So does its opening."""
        spec, self.attempt = self.spec, self.attempt + 1
        resume = client.Resume(self.id, spec.token, self.epoch, self.received, name=spec.name)
        self._out.send(HUB, replace(resume if self.assigned else spec, attempt=self.attempt))

    # From the hub.

    def assign(self, assigned: client.Assigned) -> None:
        first, self.assigned = self.assigned is None, assigned
        self.epoch, self.rate = assigned.epoch, assigned.rate
        self.attached, self.queued, self.delay, self.is_stranded = True, False, "", False
        if first:
            self.received, self.is_resumed = assigned.next_index, bool(assigned.resumed)
            self.playback.period_s = 1 / self.rate
        if assigned.cause in ("snapshot", "reopen"):
            self._reset = "rebuilt" if assigned.rebuilt else assigned.cause
        self._credit.reset()
        self._sent_id = 0
        self.report(credit_s=self.playback.credit_s(self._out.now))
        self._flush()

    def take_chunk(self, message: client.Chunk) -> bool:
        """Return whether the hub is still owed a report of it."""
        assert message.index == self.received, "the link delivers chunks once and in order"
        self.received, self.delay = self.received + 1, ""
        assert self.assigned is not None
        chunk, self._reset = Chunk(message, self._reset, self._runs, self.assigned.version), None
        self._wants_key &= message.delta
        if self.recording:
            self.recording.add(message, chunk.reset, chunk.version)
        self._used_id = message.input_id
        self.spent_id = message.spent_id or self.spent_id
        lockstep = self._settle(message) == "step"
        if message.input_id in self.answers:
            self.playback.pass_on_reset(chunk)
            self.answers[message.input_id] = chunk
        else:
            self.playback.add(chunk, self._out.now)
            if lockstep:  # the next step's caller will not have seen this one
                self.request_key_frame()
        self.acknowledge(message.ack)
        if not lockstep:
            self.report(credit_s=self.playback.credit_s(self._out.now))
        elif self._inputs:
            self.report()
        return lockstep  # the next step will carry the report, if it comes soon

    def take_refusal(self, refused: client.Refused) -> None:
        if refused.input_id in self._refused_ids or refused.epoch != self.epoch:
            return  # a change of epoch repeats refusals, and has had the input sent again
        if refused.code == "unknown_session" and self.spec.name is not None:
            return  # it is being parked, and the input will be sent again
        self._refused_ids.append(refused.input_id)
        if self.recording:
            self.recording.inputs.refuse(refused.input_id)
        error = Error(refused.code, refused.message)
        if refused.input_id in self.answers:
            self.answers[refused.input_id] = error
        elif refused.stale:
            self.stale_inputs += 1
        elif refused.input_id > self.obsolete_id:
            error = InputError(*error.args)
            error.input_id = refused.input_id
            self.errors.append(error)
        self._inputs = [
            each
            for each in self._inputs
            if each.id > refused.input_id
            or (each.id < refused.input_id and (_is_kept(each) or not refused.stopped))
        ]
        if refused.by_hub:
            self._credit.cancel(refused.input_id)
            self.report()  # which that input may have carried
            self._flush()

    def acknowledge(self, ack: int) -> None:
        self._credit.refund(ack)
        if not self._inputs:
            return
        if acked := [each for each in self._inputs if each.id <= ack and each.mode != "event"]:
            self._drop_replaced(acked[-1])
        self._flush()

    def end(self, closed: client.Closed) -> None:
        self.closed = self.closed or closed
        self.attached = False
        if closed.reason not in ("deleted", "end_of_stream"):  # after which nothing goes on
            self.dropped_inputs += self.unapplied
        self._inputs.clear()
        self._runs = Runs()
        if self.recording:
            self.recording.finish()
        self.waiters.wake()

    def _drop_replaced(self, newer: client.Input, above_id: int = 0) -> None:
        self._inputs = [
            each
            for each in self._inputs
            if _is_kept(each)
            or not above_id < each.id < newer.id
            or (each.id > self._used_id and each.outlasts(newer))
        ]

    def _settle(self, chunk: client.Chunk) -> client.InputMode | None:
        """Forget what a chunk has used up, and return the mode of the input that it applied."""
        mode = None
        for each in self._inputs:
            if each.id == chunk.input_id:
                mode = each.mode
                break
        used_id = chunk.input_id if mode in ("once", "step") else chunk.spent_id
        if used_id or chunk.event_id:
            self._inputs = [
                each
                for each in self._inputs
                if each.id > (chunk.event_id if each.mode == "event" else used_id)
            ]
        return mode

    def _flush(self) -> None:
        for each in self._inputs:
            if each.id > self._sent_id:
                if not (self.attached and self._credit.available):
                    return
                self._credit.spend(each.id)
                self._sent_id, self._carried = each.id, self.received
                if self.recording:
                    self.recording.inputs.add(each)
                self._out.send(HUB, replace(each, epoch=self.epoch, received=self.received))
