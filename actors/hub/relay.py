"""The hot path: inputs and reports to a session's owner, and chunks back through the journal."""

from tempoact.actors.actor import OBSERVER
from tempoact.actors.hub.journal import Add
from tempoact.actors.hub.lateness import Lateness
from tempoact.actors.hub.lifecycle import Lifecycle, Session
from tempoact.actors.hub.loads import Loads
from tempoact.actors.hub.moves import Moves
from tempoact.actors.hub.placement import Placement
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.snapshots import Snapshots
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
        session.stream.timeline.note_input(message, self._out.now)
        is_catching_up = session.stream.handovers and session.stream.next_handover
        if message.epoch < session.epoch or session.owner is None or is_catching_up:
            session.stream.skip_input(message)  # the client resends it when it is next Assigned
        elif message.id > session.stream.credit.ack:  # else a repeat crossed its acknowledgement
            session.stream.take_input(message)
            self._placement.note_input(session, message.mode)
            self._hub.tell(session.owner, message)

    def report(self, session: Session, report: client.Report) -> None:
        if session.stream.take_report(report):
            self._hub.tell(session.owner, report)
            self._lateness.note_report(session, report)

    def chunk(self, session: Session, made: cluster.Made) -> None:
        chunk = made.chunk
        session.stream.take_chunk(made)
        if made.record:
            session.journal.apply(Add(chunk.index, made.record))
            if session.target:
                self._moves.pass_on(session, chunk.index, made.record)
        self._out.send(session.link, chunk)
        self._out.send(OBSERVER, chunk)
        self._lateness.note_chunk(session, made)
        if chunk.final:
            self.end_stream(session)
        elif session.stream.handovers and session.stream.handover_here:
            # Only now does the client know which inputs the earlier owner applied.
            self._lifecycle.resume(session)
        else:
            self._snapshots.consider(session)

    def end_stream(self, session: Session) -> None:
        self._lifecycle.end(session, "end_of_stream", Error("closed", "the model ended the stream"))
        self._placement.settle()

    def grant(self, session: Session, grant: client.Grant) -> None:
        session.stream.credit.refund(grant.ack)
        self._out.send(session.link, grant)

    def refusal(self, session: Session, refused: client.Refused) -> None:
        if refused.stopped:
            self._loads.note_stop(session)
        session.stream.timeline.note_refusal(refused)
        session.stream.take_refusal(refused.input_id)
        self._out.send(session.link, refused)

    def stop_awaiting(self, link: str, refused: client.Refused) -> None:
        """The hub has turned an input away, which a new owner may have been told to wait for."""
        session = self._lifecycle.by_link.get(link, {}).get(refused.session)
        if not session or session.epoch != refused.epoch:
            return
        # A later input may have replaced the awaited one before the client could resend that.
        if 0 < (awaited_id := session.stream.resent_input_id) <= refused.input_id:
            session.stream.take_refusal(awaited_id)
            self._hub.tell(session.owner, refused)
