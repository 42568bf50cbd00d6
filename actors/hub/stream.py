"""The hub's account of one session's inputs and chunks."""

from tempoact.actors.hub.timeline import Timeline
from tempoact.actors.messages import client
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.mailbox import Credit


class Stream:
    def __init__(self, settings: Settings) -> None:
        self.next_index = 0
        self.retained_from = 0  # the owner can send chunks again from here
        self.timeline = Timeline(settings.buffer_chunks)
        self.credit = Credit(settings.input_window)
        self._settings = settings
        self._last_report = (0, 0, False, False)
        self._last_input_id = 0
        self._last_refused_id = 0

    @property
    def resent_input_id(self) -> int:
        """The newest input that the client is sure to send again under a new epoch, if in force."""
        return self._last_input_id if self._last_input_id > self._last_refused_id else 0

    def is_unread(self, now: float) -> bool:
        """Whether the client has fallen silent with chunks on their way.

        A handoff would take those off their worker's count, and let it make more.
        """
        return self.retained_from < self.next_index and now > self.timeline.dry_at

    def start_at(self, index: int) -> None:
        self.next_index = self.retained_from = index
        self._last_report = (index, 0, False, False)

    def change_owner(self) -> None:
        self.retained_from = self.next_index

    def start_epoch(self) -> tuple[int, int]:
        """Return the chunks received and the limit, as last reported."""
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
        self.skip_input(message)

    def take_refusal(self, input_id: int) -> None:
        if input_id <= self._last_input_id:
            self._last_refused_id = max(self._last_refused_id, input_id)

    def take_report(self, report: client.Report) -> bool:
        """Return whether it says anything new. Passing on only those bounds their number."""
        self._take_received(report.received)
        most = report.received + self._settings.buffer_chunks
        news = (report.received, max(0, min(report.limit, most)), report.wants_key, report.hungry)
        if news <= self._last_report:
            return False
        self._last_report = news
        return True

    def take_chunk(self, chunk: client.Chunk) -> None:
        assert chunk.index == self.next_index, "an owner numbers its chunks in order"
        self.next_index += 1
        self.credit.refund(chunk.ack)

    def _take_received(self, received: int) -> None:
        if not 0 <= received <= self.next_index:
            raise Error("bad_message", f"only {self.next_index} chunks have been sent")
        self.retained_from = max(self.retained_from, received)
