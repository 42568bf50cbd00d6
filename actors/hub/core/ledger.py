"""The hub's account of one session's inputs and chunks."""

from msgspec.structs import replace

from tempoact.actors.hub.core.timeline import Timeline
from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import RESETS, Cause, Handover, Made, gravest
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.mailbox import Credit


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.next_index = 0
        self.received = 0
        # A new owner gets these, so that it can send them again under this hub or the next.
        self.unreceived: list[Made] = []
        self.handovers: list[Handover] = []
        self.timeline = Timeline(settings.buffer_chunks)
        self.credit = Credit(settings.input_window)
        self.taken_id = 0  # of the newest input or event that an owner was given to apply
        self.applied_id = 0
        self._settings = settings
        self._last_report = (0, 0, False, False)
        self._goes_back = False
        self._last_input_id = 0
        self._last_ended_id = 0  # of an input that was refused, or used up by a pause

    @property
    def resent_input_id(self) -> int:
        """The newest input that the client is sure to send again under a new epoch, if in force."""
        return self._last_input_id if self._last_input_id > self._last_ended_id else 0

    @property
    def next_handover(self) -> Handover | None:
        """One that lies ahead, because the client is being sent earlier owners' chunks again."""
        return next((each for each in self.handovers if each.index > self.next_index), None)

    @property
    def handover_here(self) -> Handover | None:
        return next((each for each in self.handovers if each.index == self.next_index), None)

    def is_reset_at(self, index: int) -> bool:
        """Whether the state has changed there, and no chunk has yet said so."""
        here = self.handover_here
        return bool(here and here.index == index and here.cause in RESETS)

    def is_unread(self, now: float) -> bool:
        """Whether the client has fallen silent with chunks on their way.

        A handoff would take those off their worker's count, and let it make more.
        """
        return bool(self.unreceived) and now > self.timeline.dry_at

    def start_at(self, index: int) -> None:
        self.next_index = self.received = index
        self.unreceived = []
        self._last_report = (index, 0, False, False)

    def go_back(self, index: int) -> None:
        """The client has reconnected, and lacks this chunk. The next epoch begins with it."""
        self._take_received(index)
        self._goes_back = True

    def with_handover(self, cause: Cause, earlier_version: str) -> list[Handover]:
        """The handovers, if the next chunk were another copy's. A reset is never overwritten."""
        new, old = Handover(self.next_index, cause, earlier_version), self.handover_here
        if old:
            new = replace(old, cause=gravest(cause, old.cause) or old.cause)
        return [*(each for each in self.handovers if each.index < self.next_index), new]

    def start_epoch(self) -> tuple[int, int]:
        """Return the chunks received and the limit, as last reported."""
        if self._goes_back:
            self._goes_back = False
            self.start_at(self.received)
        received, limit, _, _ = self._last_report
        self._last_report = (received, -1, False, False)  # so that the next report is passed on
        self.credit.reset()
        return received, limit

    def skip_input(self, message: client.Input) -> None:
        if message.mode != "event":  # which is not sent again once it has been applied
            self._last_input_id = max(self._last_input_id, message.id)

    def take_input(self, message: client.Input) -> None:
        if not self.credit.available:
            window = self._settings.input_window
            raise Error("busy", f"{window} inputs are unacknowledged; wait for a Grant")
        self._take_received(message.received)
        self.credit.spend(message.id)
        if message.mode != "pause":
            self.taken_id = max(self.taken_id, message.id)
        self.skip_input(message)

    def take_refusal(self, input_id: int) -> None:
        if input_id <= self._last_input_id:
            self._last_ended_id = max(self._last_ended_id, input_id)

    def take_report(self, report: client.Report) -> bool:
        """Return whether it says anything new. Passing on only those bounds their number."""
        self._take_received(report.received)
        most = report.received + self._settings.buffer_chunks
        news = (report.received, max(0, min(report.limit, most)), report.wants_key, report.hungry)
        if news <= self._last_report:
            return False
        self._last_report = news
        return True

    def take_chunk(self, made: Made) -> None:
        assert made.chunk.index == self.next_index, "an owner numbers its chunks in order"
        self.next_index += 1
        self.unreceived.append(made)
        self.applied_id = max(self.applied_id, made.chunk.input_id, made.chunk.event_id)
        self._last_ended_id = max(self._last_ended_id, made.chunk.spent_id)
        self.credit.refund(made.chunk.ack)

    def _take_received(self, received: int) -> None:
        if not 0 <= received <= self.next_index:
            raise Error("bad_message", f"only {self.next_index} chunks have been sent")
        if received > self.received:
            del self.unreceived[: received - self.received]
            self.received = received
            if self.handovers:
                self.handovers = [each for each in self.handovers if each.index >= received]
