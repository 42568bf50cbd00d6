"""Whose fault a failure is. A session ends as poisoned only for what it did twice, alone."""

from tempoact.actors.hub.records import SessionRecord, WorkerRecord
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages.client import Cause
from tempoact.actors.messages.cluster import Suspect
from tempoact.errors import Error

_MARGIN_CHUNKS = 2
_LONGEST_FIRST_PROBATION_CHUNKS = 64


def take_suspect(hub: Registry, worker: WorkerRecord, suspect: Suspect) -> None:
    named, worker.suspect_call = worker.suspect_call, suspect.suspect_call
    if suspect.survived and named and (session := hub.sessions.get(named.session)):
        # A replay is many calls, which have all gone well once it is placed. So is a probation.
        has_more_steps = session.next_index + 1 < session.probation_until_index
        if named.call != "replay" and not (named.call == "step" and has_more_steps):
            session.strikes.discard(named.call)
    hub.tell(worker, suspect)


def judge_death(hub: Registry, worker: WorkerRecord) -> SessionRecord | None:
    """Return the session that has now killed two workers with the same call."""
    goes_back = hub.model is not None and hub.model.recovery != "replay"
    at_a_new_age = set()
    for session in (*worker.sessions.values(), hub.sessions.get(worker.last_guest)):
        if session:
            session.suspected = True
            if goes_back and session.owner is worker and not _relive(session):
                at_a_new_age.add(session)
    if (
        worker.suspect_call is None
        or (named := hub.sessions.get(worker.suspect_call.session)) is None
    ):
        return None
    call = worker.suspect_call.call
    again = call in named.strikes and not (call == "step" and named in at_a_new_age)
    named.strikes.add(call)
    return named if again else None


def _relive(session: SessionRecord) -> bool:
    """A state that goes back in time meets a fatal step again only as it grows as old as it was.

    So it stays on probation until then. Return whether its last worker died at about this age too.
    """
    age = session.next_index - max(session.reset_index, session.journal.base_index)
    last_age, session.age_at_death = session.age_at_death, age
    recurs = last_age is not None and abs(age - last_age) <= _MARGIN_CHUNKS + age // 10
    # Running alone is slow, and one death is little reason to make an old session do so for long.
    chunks = age + age // 10 if recurs else min(age, _LONGEST_FIRST_PROBATION_CHUNKS)
    until_index = session.next_index + chunks + _MARGIN_CHUNKS + 1
    session.probation_until_index = max(session.probation_until_index, until_index)
    return recurs


def probation_chunks(session: SessionRecord, cause: Cause) -> int:
    at_least_one = session.suspected and (cause != "handoff" or bool(session.strikes))
    return max(int(at_least_one), session.probation_until_index - session.next_index)


def judge_loss(session: SessionRecord) -> bool:
    """A call has spoilt its state. Return whether one did just before, too."""
    last_index, session.spoilt_at_index = session.spoilt_at_index, session.next_index
    return last_index is not None and session.next_index <= last_index + 1


def verdict(last: Error) -> Error:
    return Error("model_error", f"it failed 2 times while running alone; last: {last.message}")
