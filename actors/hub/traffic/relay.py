"""The hot path: inputs and reports to a session's owner, and chunks back through the journal."""

from msgspec.structs import replace

from tempoact.actors.actor import OBSERVER
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core.journal import Add
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.placement.placement import Placement
from tempoact.actors.hub.traffic.lateness import Lateness
from tempoact.actors.messages import client, cluster
from tempoact.errors import Error


class Relay:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        loads: Loads,
        moves: Moves,
        placement: Placement,
        snapshots: Snapshots,
        lateness: Lateness,
    ) -> None:
        self._hub = registry
        self._out = registry.out
        self._lifecycle = lifecycle
        self._loads = loads
        self._moves = moves
        self._placement = placement
        self._snapshots = snapshots
        self._lateness = lateness

    def input(self, session: Session, message: client.Input) -> None:
        if message.epoch > session.epoch:
            raise Error("bad_message", f"the session's epoch is {session.epoch}")
        if session.spec.rows and message.mode != "step":
            raise Error("bad_input", "a vector takes only steps")
        session.ledger.timeline.note_input(message, self._out.now)
        is_catching_up = session.ledger.handovers and session.ledger.next_handover
        if message.epoch < session.epoch or session.owner is None or is_catching_up:
            session.ledger.skip_input(message)  # the client resends it when it is next Assigned
        elif message.id > session.ledger.credit.ack:  # else a repeat crossed its acknowledgement
            session.ledger.take_input(message)
            self._placement.note_input(session, message.mode)
            self._hub.tell(session.owner, message)

    def report(self, session: Session, report: client.Report, store_lead_s: float) -> None:
        if session.ledger.take_report(report):
            self._lateness.note_report(session, report)
            if report.credit_s and session.spec.name is not None:
                report = replace(report, credit_s=max(0, report.credit_s - store_lead_s))
            self._hub.tell(session.owner, report)

    def chunk(self, session: Session, made: cluster.Made) -> None:
        chunk = made.chunk
        session.ledger.take_chunk(made)
        if made.record:
            session.journal.apply(Add(chunk.index, made.record))
            if session.target:
                self._moves.pass_on(session, chunk.index, made.record)
        self._lifecycle.deliver(session, chunk)
        self._out.send(OBSERVER, chunk)
        if not session.spec.rows:  # nobody plays a vector, so nothing of it is ever due
            self._lateness.note_chunk(session, made)
        if made.rests and session.ledger.resent_input_id <= chunk.ack:  # else one has crossed it
            self._note_stop(session)
        if chunk.final:
            self.end_stream(session)
        elif session.ledger.handovers and session.ledger.handover_here:
            # Only now does the client know which inputs the earlier owner applied.
            self._lifecycle.resume(session)
        else:
            self._snapshots.consider(session)

    def end_stream(self, session: Session) -> None:
        self._lifecycle.end(session, "end_of_stream", Error("closed", "the model ended the stream"))
        self._placement.settle()

    def grant(self, session: Session, grant: client.Grant) -> None:
        session.ledger.credit.refund(grant.ack)
        self._lifecycle.deliver(session, grant)

    def refusal(self, session: Session, refused: client.Refused) -> None:
        if refused.stopped:
            self._note_stop(session)
        session.ledger.timeline.note_refusal()
        session.ledger.take_refusal(refused.input_id)
        self._lifecycle.deliver(session, refused)

    def stop_awaiting(self, link: str, refused: client.Refused) -> None:
        """The hub has turned an input away, which a new owner may have been told to wait for."""
        session = self._lifecycle.by_link.get(link, {}).get(refused.session)
        if not session or session.epoch != refused.epoch:
            return
        # A later input may have replaced the awaited one before the client could resend that.
        if 0 < (awaited_id := session.ledger.resent_input_id) <= refused.input_id:
            session.ledger.take_refusal(awaited_id)
            self._hub.tell(session.owner, refused)

    def _note_stop(self, session: Session) -> None:
        self._loads.note_stop(session)
        session.ledger.timeline.note_stop()
