"""The hot path: inputs and reports to a session's owner, and chunks back through the journal."""

from tempoact.actors.actor import OBSERVER
from tempoact.actors.hub.ownership import Ownership
from tempoact.actors.hub.placement import Placement
from tempoact.actors.hub.records import SessionRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.snapshots import Snapshots
from tempoact.actors.messages import client, cluster, local
from tempoact.errors import Error

_ACTIVE_CHUNKS = 2  # how long a single request counts as demand


class Relay:
    def __init__(
        self, registry: Registry, ownership: Ownership, placement: Placement, snapshots: Snapshots
    ) -> None:
        self._hub = registry
        self._out = registry.out
        self._ownership = ownership
        self._placement = placement
        self._snapshots = snapshots

    def input(self, session: SessionRecord, message: client.Input) -> None:
        if message.epoch > session.epoch:
            raise Error("bad_message", f"the session's epoch is {session.epoch}")
        if message.epoch < session.epoch or session.owner is None:
            session.last_input_id = max(session.last_input_id, message.id)
            return  # an Assigned is on its way or will be, and the client then resends
        if message.id <= session.credit.ack:
            return  # a repeat, which crossed its acknowledgement
        if not session.credit.available:
            window = self._hub.settings.input_window
            raise Error("busy", f"{window} inputs are unacknowledged; wait for a Grant")
        if not 0 <= message.received <= session.next_index:
            raise Error("bad_message", f"only {session.next_index} chunks have been sent")
        session.credit.spend(message.id)
        session.last_input_id = max(session.last_input_id, message.id)
        session.retained_from = max(session.retained_from, message.received)
        if message.mode in ("hold", "once"):
            session.unapplied.append((message.id, self._out.now))
        self._note_activity(session, message.mode)
        self._hub.tell(session.owner, message)

    def report(self, session: SessionRecord, report: client.Report) -> None:
        if not 0 <= report.received <= session.next_index:
            raise Error("bad_message", f"only {session.next_index} chunks have been sent")
        most = report.received + self._hub.settings.buffer_chunks
        news = (report.received, max(0, min(report.limit, most)), report.hungry)
        # Passing on only what is new bounds the reports by the chunks.
        if news > session.last_report:
            session.last_report = news
            session.retained_from = max(session.retained_from, report.received)
            self._hub.tell(session.owner, report)
            if report.credit_s is not None:
                session.dry_at = self._out.now + report.credit_s
                self._observe_delivery(session, report.received - 1, report.credit_s)

    def chunk(self, session: SessionRecord, made: cluster.Made) -> None:
        chunk = made.chunk
        assert chunk.index == session.next_index, "an owner numbers its chunks in order"
        if made.applied is not None:
            session.journal.record(chunk.index, made.applied)
        session.next_index += 1
        session.credit.refund(chunk.ack)
        self._out.send(session.link, chunk)
        self._out.send(OBSERVER, chunk)
        age_s = None
        while session.unapplied and session.unapplied[0][0] <= chunk.input_id:
            age_s = self._out.now - session.unapplied.popleft()[1]
        session.unreported[chunk.index] = (chunk.items, age_s)
        session.unreported.pop(chunk.index - self._hub.settings.buffer_chunks, None)
        if chunk.final:
            error = Error("closed", "the model ended the stream")
            self._ownership.end(session, "end_of_stream", error)
            self._placement.settle()
        else:
            self._snapshots.consider(session)

    def grant(self, session: SessionRecord, grant: client.Grant) -> None:
        session.credit.refund(grant.ack)
        self._out.send(session.link, grant)

    def refusal(self, session: SessionRecord, refused: client.Refused) -> None:
        session.streaming &= not refused.stopped
        self._hub.recount(session)
        session.last_refused_id = max(session.last_refused_id, refused.input_id)
        self._out.send(session.link, refused)

    def stop_awaiting(self, link: str, refused: client.Refused) -> None:
        """The hub has turned an input away, which a new owner may have been told to wait for."""
        session = self._hub.by_link.get(link, {}).get(refused.session)
        if session and (session.epoch, session.resent_input_id) == (
            refused.epoch,
            refused.input_id,
        ):
            session.last_refused_id = refused.input_id
            self._hub.tell(session.owner, refused)

    def _observe_delivery(self, session: SessionRecord, index: int, credit_s: float) -> None:
        assert self._hub.model is not None
        if index in session.unreported:
            items, age_s = session.unreported.pop(index)
            before_s = max(0.0, credit_s - items / (self._hub.model.rate * session.weight))
            action_s = None if age_s is None else age_s + before_s
            self._out.send(OBSERVER, local.Delivered(before_s, action_s))

    def _note_activity(self, session: SessionRecord, mode: client.InputMode) -> None:
        assert self._hub.model is not None
        now = session.input_at = self._out.now
        if mode == "hold" and not session.is_active(now):
            self._placement.place_on_resume(session)
        session.streaming = mode == "hold"
        if mode in ("once", "step"):
            session.active_until = now + _ACTIVE_CHUNKS * self._hub.model.chunk_s / session.weight
        self._hub.recount(session)
        if mode != "pause" and session.residency != "resident":
            self._hub.rousing[session.id] = session
            self._placement.settle()
