"""A session's inputs and events, from their arrival until they are applied or refused."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tempoact.actors.actor import HUB, Outbox
from tempoact.actors.messages.client import EVENT_WINDOW, Grant, Input, Refused
from tempoact.actors.settings import Settings
from tempoact.actors.worker.inputs import CheckInput
from tempoact.errors import Error
from tempoact.transport.mailbox import Mailbox
from tempoact.transport.wire.payload import MAX_HEADER_BYTES, MAX_PARTS, check_size, pack, unpack

_NO_INPUT = pack({})
_SPARE_HEADER_BYTES = 64  # for the key "events", and the form in a journal's entry


class Selection(NamedTuple):
    """What the next chunk would apply. If it has only events, `head` stands for the last one."""

    head: Input
    events: Sequence[Input] = ()


class Inbox:
    def __init__(
        self, out: Outbox, session: str, settings: Settings, check: CheckInput, *, confirms: bool
    ) -> None:
        self.epoch = 0
        self.mailbox: Mailbox[Input] = Mailbox(settings.input_window)
        self.awaited_id = 0  # of an input that the client is about to send again
        self._out = out
        self._session = session
        self._settings = settings
        self._check = check
        self._inputs_per_grant = 1 if confirms else settings.input_window / 2
        self._events: list[Input] = []
        self._event_bytes = 0
        self._most_events = EVENT_WINDOW  # fewer while it looks for the one that fails a step
        self._proven_id = 0  # of the last input that a step took well
        self._used_id = 0  # the same, but under any owner
        self._unused: list[Input] = []  # replaced too soon, and with keys that the held one lacks
        self._cleared: Input | None = None  # a held input that the search has found innocent
        self._last_unchecked_id = 0
        self._last_input_id = 0  # that was not an event
        self._ungranted = 0
        self._refusals: list[Refused] = []
        self._has_refused_events = False
        self._new_refusals = 0  # since the last chunk

    @property
    def is_empty(self) -> bool:
        return self.mailbox.head is None and not self._events

    @property
    def is_outdated(self) -> bool:
        """An event with a later id does not end the wait, since it replaces no held input."""
        if self.mailbox.queue:  # its events use no held input, and the awaited one needs its room
            return False
        held = self.mailbox.newest
        heard_id = max(held.id, self._last_input_id) if held else self.mailbox.last_id
        return heard_id < self.awaited_id

    @property
    def portable(self) -> Input | None:
        """The held input, if a new owner can take it. The client resends it and all else anyway."""
        held = self.mailbox.newest
        is_unchecked = held and held.id <= self._last_unchecked_id
        if self.mailbox.queue or self._events or self._unused or is_unchecked:
            return None
        return held

    def take(self, message: Input, *, check: bool) -> None:
        if message.mode != "event":
            self._last_input_id = max(self._last_input_id, message.id)
        if not self.mailbox.is_repeat(message):
            if not check:
                self._last_unchecked_id = message.id
            try:
                if message.form and message.mode != "step":
                    raise Error("bad_input", "only a lock-step input can name a form")
                if message.mode == "event":
                    self._file_event(message, check=check)
                else:
                    self._file_input(message, check=check)
            except Error as error:
                self._refuse(message, error)
            self.mailbox.last_id = message.id
        self._ungranted += 1
        is_confirmed = message.observed is None or message.observed.confirm
        if is_confirmed and self._ungranted >= self._inputs_per_grant:
            self.grant()

    def refuse_stale(self, message: Input) -> None:
        self.mailbox.newest = None  # which is older still
        error = Error("timeout", "the observation went stale on its way")
        self._refuse(message, error, stale=True)

    def select(self) -> Selection | None:
        head = self._with_unused(self.mailbox.head) if self._unused else self.mailbox.head
        if not self._events:
            return Selection(head) if head else None
        earlier = self._events
        if head and head.mode == "step":
            earlier = [event for event in earlier if event.id < head.id]
        if head and self._most_events < EVENT_WINDOW and head.id != self._proven_id:
            # A step has failed, and either may be the cause. Only a held input can go first.
            if head.mode == "hold" and self._cleared:
                head = self._cleared  # or a new input for each chunk would keep the events out
            elif head.mode == "hold" or not earlier:
                return Selection(head)
            else:
                head = None
        events = _fitting(earlier[: self._most_events], head)
        if (
            head
            and (head.mode == "hold" or len(events) == len(earlier))
            and (events or not earlier)
        ):
            return Selection(head, events)
        events = _fitting(earlier[: self._most_events], None)
        return Selection(replace(events[-1], value=_NO_INPUT), events)

    def is_unchecked(self, selection: Selection) -> bool:
        first_id = selection.events[0].id if selection.events else selection.head.id
        return bool(self._unused) or min(first_id, selection.head.id) <= self._last_unchecked_id

    def first_unproven_id(self, selection: Selection) -> float:
        """The least id in it that no step has taken well yet."""
        given = (selection.head, *selection.events[:1])
        return min((each.id for each in given if each.id != self._proven_id), default=math.inf)

    def finish(self, applied: Selection, *, paused: bool) -> None:
        self._proven_id, self._ungranted = applied.head.id, 0
        if applied.head.mode == "hold":
            self._used_id = applied.head.id
            self._unused = [each for each in self._unused if each.id > self._used_id]
        holds = applied.head.mode == "hold" and not paused
        self._cleared = applied.head if holds and self._most_events < EVENT_WINDOW else None
        if applied.events:
            self._forget_events(len(applied.events))
        if not holds:
            self._forget(applied.head)

    def fail(self, applied: Selection, error: Error, *, can_retry: bool) -> None:
        """Refuse the input or the event that the step failed on, or narrow down which it is."""
        head, events = applied
        if head.mode == "hold" and self._unused and self._unused[0].id <= head.id:
            self._refuse(self._unused.pop(0), error)
            return
        is_head_suspect = head.mode != "event" and head.id != self._proven_id
        if can_retry and len(events) + is_head_suspect > 1:
            self._most_events = max(1, len(events) // 2)
            return
        self._forget_events(len(events))
        for event in events:
            self._refuse(event, error)
        if is_head_suspect or not events:
            self._forget(head)
            self._refuse(head, error)

    def start_epoch(self, epoch: int, awaited_id: int, used_id: int) -> None:
        """The hub has discarded the refusals that were still on their way."""
        self.epoch, self.awaited_id = epoch, awaited_id
        self._used_id = max(self._used_id, used_id)
        for refusal in self._refusals:
            self._out.send(HUB, replace(refusal, epoch=epoch))

    def take_news(self) -> Sequence[Refused]:
        count, self._new_refusals = self._new_refusals, 0
        return self._refusals[-count:] if count else ()

    def inherit(self, refusals: Sequence[Refused]) -> None:
        """An earlier owner's, which are repeated like its own."""
        most = 2 * self._settings.input_window + EVENT_WINDOW
        self._refusals = [*self._refusals, *refusals][-most:]

    def _file_input(self, message: Input, *, check: bool) -> None:
        mailbox = self.mailbox
        if message.mode in ("pause", "step"):
            mailbox.newest, self._unused = None, []
        if message.mode == "pause":
            return
        if check:
            self._check(message.value, ())
        if message.is_queued:
            mailbox.enqueue(message)
            return
        held, mailbox.newest = mailbox.newest, message
        unused = [*self._unused, held] if held and held.id > self._used_id else self._unused
        self._unused = [each for each in unused if each.outlasts(message)]
        if len(self._unused) > self._settings.input_window:
            text = f"no chunk has used its keys, and {len(self._unused) - 1} more inputs wait so"
            self._refuse(self._unused.pop(0), Error("busy", text))

    def _with_unused(self, head: Input | None) -> Input | None:
        """Or a prompt that was sent once would be lost to the next movement of a stick."""
        while self._unused and head and head.mode == "hold":
            try:
                values = [unpack(each.value) for each in (*self._unused, head)]
                merged = pack({key: value[key] for value in values for key in value})
                check_size(merged.nbytes, self._settings.max_message_bytes)
                return replace(head, value=merged)
            except Error as error:
                self._refuse(self._unused.pop(0), error)
        return head

    def _file_event(self, event: Input, *, check: bool) -> None:
        nbytes = self._event_bytes + event.value.nbytes
        if len(self._events) >= EVENT_WINDOW or nbytes > self._settings.max_message_bytes:
            raise Error("busy", f"{len(self._events)} events are already waiting")
        if not _fitting([event], None):
            raise Error("too_large", "the event leaves no room for an input around it")
        if check:
            held = self.mailbox.newest
            self._check(held.value if held else _NO_INPUT, [event.value])
        self._events.append(event)
        self._event_bytes = nbytes

    def _forget(self, head: Input) -> None:
        if head.is_queued:
            self.mailbox.queue.popleft()
        elif self.mailbox.newest and self.mailbox.newest.id == head.id:
            self.mailbox.newest = None

    def _forget_events(self, count: int) -> None:
        self._event_bytes -= sum(event.value.nbytes for event in self._events[:count])
        del self._events[:count]
        self._most_events, self._cleared = EVENT_WINDOW, None

    def grant(self) -> None:
        self._ungranted = 0
        self._out.send(HUB, Grant(self._session, self.epoch, self.mailbox.ack))

    def _refuse(self, refused: Input, error: Error, *, stale: bool = False) -> None:
        self.mailbox.last_id = max(self.mailbox.last_id, refused.id)
        is_event = refused.mode == "event"
        stopped = self.mailbox.newest is None and not is_event
        text = f"event {refused.id} was refused: {error.message}" if is_event else error.message
        refusal = Refused(self._session, self.epoch, refused.id, error.code, text, stopped)
        refusal.stale = stale
        self._has_refused_events |= is_event
        # As many as a client can have missed, and as it remembers to tell repeats.
        most = 2 * self._settings.input_window + EVENT_WINDOW * self._has_refused_events
        if len(self._refusals) >= most:
            del self._refusals[0]
        self._refusals.append(refusal)
        self._new_refusals += 1
        self._out.send(HUB, refusal)
        self.grant()


def _fitting(events: Sequence[Input], head: Input | None) -> Sequence[Input]:
    """As many of the first as make one input with `head`, within the limits of a message."""
    value = head.value if head else _NO_INPUT
    header_bytes, parts = len(value.header) + _SPARE_HEADER_BYTES, len(value.parts)
    for count, event in enumerate(events):
        header_bytes, parts = header_bytes + len(event.value.header), parts + len(event.value.parts)
        if header_bytes > MAX_HEADER_BYTES or parts > MAX_PARTS:
            return events[:count]
    return events
