"""What becomes of sessions when a worker dies, or loses a state."""

from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.errors import Error


class Recovery:
    def __init__(self, lifecycle: Lifecycle, moves: Moves, blame: Blame) -> None:
        self._lifecycle = lifecycle
        self._moves = moves
        self._blame = blame

    def lose_worker(self, worker: Worker, why: str, *, crashed: bool) -> None:
        """Unless it `crashed`, the call that it was running is not to blame."""
        self._moves.channels.forget_worker(worker)
        error = Error("lost", f"worker {worker.id} {'left' if worker.leaving else 'failed'}: {why}")
        if culprit := self._blame.judge_death(worker, crashed=crashed):
            self._end_as_poisoned(culprit, error)
        for session in list(worker.sessions.values()):
            if session.id in worker.sessions:  # ending one session can end its forks
                with self._lifecycle.guard(session):
                    self.lose_copy(session, worker, error)

    def lose_copy(
        self, session: Session, worker: Worker, error: Error, *, guilty: bool = False
    ) -> None:
        """The state that `worker` held, or was building, is gone."""
        if session.target is worker:
            self._blame.note_failed_build(session)
        if session.owner and session.target is worker:
            self._lifecycle.abort(session, error.message)
        elif not session.epoch and error.code != "lost":
            self._lifecycle.end(session, "refused", error)
        elif guilty and self._blame.judge_loss(session):
            self._end_as_poisoned(session, error)
        elif session.can_rebuild or session.spec.reopen:
            self._lifecycle.lose(session, error.message)
        else:
            text = f"{error.message}, and no snapshot covers the inputs missing from its journal"
            self._lifecycle.end(session, "lost", Error("lost", text))

    def _end_as_poisoned(self, session: Session, last: Error) -> None:
        text = f"it failed 2 times while running alone; last: {last.message}"
        self._lifecycle.end(session, "poisoned", Error("model_error", text))
