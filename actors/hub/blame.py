"""Whose fault a failure is. A session ends as poisoned only for what it did twice, alone."""

from tempoact.actors.hub.records import SessionRecord, WorkerRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages.cluster import Suspect
from tempoact.errors import Error


def take_suspect(hub: Registry, worker: WorkerRecord, suspect: Suspect) -> None:
    named, worker.charge = worker.charge, suspect.charge
    # A replay is many calls, and has gone well only once the session is placed.
    cleared = named if suspect.survived and named and named.call != "replay" else None
    if cleared and (session := hub.sessions.get(cleared.session)):
        session.strikes.discard(cleared.call)
    hub.tell(worker, suspect)


def judge_death(hub: Registry, worker: WorkerRecord) -> SessionRecord | None:
    """Return the session that has now killed two workers with the same call."""
    for session in (*worker.sessions.values(), hub.sessions.get(worker.last_guest)):
        if session:
            session.suspected = True
    if worker.charge is None or (named := hub.sessions.get(worker.charge.session)) is None:
        return None
    again = worker.charge.call in named.strikes
    named.strikes.add(worker.charge.call)
    return named if again else None


def judge_loss(session: SessionRecord) -> bool:
    """A call has spoilt its state. Return whether one did just before, too."""
    last_index, session.spoilt_at_index = session.spoilt_at_index, session.next_index
    return last_index is not None and session.next_index <= last_index + 1


def verdict(last: Error) -> Error:
    return Error("model_error", f"it failed 2 times while running alone; last: {last.message}")
