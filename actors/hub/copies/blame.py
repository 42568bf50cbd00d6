"""Whose fault a failure is. A session ends as poisoned only for what it did twice, alone."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tempoact.actors.hub.core.lifecycle import REMEMBERED_CLOSES, Lifecycle
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event
from tempoact.actors.messages.cluster import Suspect, SuspectCall
from tempoact.errors import Error

_MARGIN_CHUNKS = 2
_LONGEST_FIRST_PROBATION_CHUNKS = 64


@dataclass
class Suspicion:
    strikes: set[str] = field(default_factory=set)  # the calls in which a worker died, last time
    fatal_index: int | None = None  # of the chunk in whose step a worker last died
    fatal_input_id: int = 0  # the inputs that were waiting then, any of which may be the cause
    probation_input_id: int = 0  # and those that were when it last lost its state
    age_at_death: int | None = None  # the chunks that it lost with its last worker
    may_reopen: bool = False  # its journal may not be what brings it back from that death
    probation_until_index: int = 0  # until then its steps run alone
    spoilt_at_index: int | None = None
    redo_alone: bool = False  # its last rebuild failed, so the next must show whose fault that is
    is_convicted: bool = False


class _Former(NamedTuple):
    token: bytes
    next_index: int
    suspicion: Suspicion


class Blame:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self.suspects = defaultdict[Session, Suspicion](Suspicion)  # were there at some failure
        self.calls: dict[Worker, SuspectCall] = {}  # that workers have said they are running
        self.convictions = 0
        # Named suspects that have ended, by id. Their clients may ask for them again, and the store
        # knows nothing of one that never opened, nor of a death after one was parked.
        self._former: dict[str, _Former] = {}
        self._hub = registry
        self._sessions = lifecycle.sessions
        lifecycle.listeners.append(self._hear)

    def take_suspect(self, worker: Worker, suspect: Suspect) -> None:
        named = self.calls.pop(worker, None)
        if suspect.suspect_call:
            self.calls[worker] = suspect.suspect_call
        session = self._sessions.get(named.session) if named else None
        if suspect.survived and named and session and session in self.suspects:
            # A replay or a probation is many calls, and clears the session only as it ends.
            has_more_steps = self.probation_left(session) > 1
            if named.call != "replay" and not (named.call == "step" and has_more_steps):
                self.suspects[session].strikes.discard(named.call)
        self._hub.tell(worker, suspect)

    def judge_death(self, worker: Worker, *, crashed: bool) -> Session | None:
        """Return the session that has now killed two workers with the same call."""
        at_a_new_age = set()
        for session in (*worker.sessions.values(), self._sessions.get(worker.last_released)):
            if session:
                suspicion = self.suspects[session]
                if session.owner is not worker:
                    continue
                # It may have got this far, with chunks that were lost on their way here.
                reach = session.ledger.received + self._hub.settings.buffer_chunks
                suspicion.probation_until_index = max(suspicion.probation_until_index, reach)
                if session.model.has_journal:
                    suspicion.may_reopen = True
                elif not self._extend_probation(session, session.journal.base_index):
                    at_a_new_age.add(session)
        named = self.calls.pop(worker, None)
        if not crashed or named is None:
            return None
        if (session := self._sessions.get(named.session)) is None:
            if named.session in self._former:
                suspicion = self._former[named.session].suspicion
                suspicion.is_convicted |= named.call in suspicion.strikes
                suspicion.strikes.add(named.call)
            return None
        suspicion, index = self.suspects[session], session.ledger.next_index
        again = named.call in suspicion.strikes
        if named.call == "step":  # one that only raised in between has cleared nothing
            again |= index == suspicion.fatal_index
            again |= session.ledger.applied_id < suspicion.fatal_input_id
            again &= session not in at_a_new_age
            suspicion.fatal_index, suspicion.fatal_input_id = index, session.ledger.taken_id
            suspicion.strikes.add("replay")  # its chunk may have left before its commit struck
        suspicion.strikes.add(named.call)
        suspicion.is_convicted = again
        self.convictions += again
        return session if again else None

    def judge_loss(self, session: Session) -> bool:
        """A call has spoilt its state. Return whether one did just before, too."""
        suspicion, index = self.suspects[session], session.ledger.next_index
        last_index, suspicion.spoilt_at_index = suspicion.spoilt_at_index, index
        return last_index is not None and index <= last_index + 1

    def recall(self, token: bytes, next_index: int) -> Suspicion | None:
        """Of the last named session with this token, unless that has since got further."""
        last = next((x for x in reversed(self._former.values()) if x.token == token), None)
        return last.suspicion if last and next_index <= last.next_index else None

    def lasting(self, session: Session) -> Suspicion | None:
        """What a named session takes along when it is parked."""
        if (own := self.suspects.get(session)) is None:
            return None
        applied_id = session.ledger.applied_id
        return Suspicion(
            set(own.strikes),
            fatal_input_id=own.fatal_input_id * (own.fatal_input_id > applied_id),
            probation_input_id=self.probation_input_id(session),
            is_convicted=own.is_convicted,
        )

    def inherit(self, session: Session, past: Suspicion) -> None:
        """Or a named session could come back again and again, killing workers."""
        suspicion = self.suspects[session]
        suspicion.strikes |= past.strikes
        suspicion.fatal_input_id = max(suspicion.fatal_input_id, past.fatal_input_id)
        suspicion.probation_input_id = max(suspicion.probation_input_id, past.probation_input_id)
        suspicion.probation_until_index, suspicion.redo_alone = session.ledger.next_index + 1, True

    def probation_left(self, session: Session) -> int:
        return self.suspects[session].probation_until_index - session.ledger.next_index

    def note_failed_build(self, session: Session) -> None:
        self.suspects[session].redo_alone = True

    def must_redo_alone(self, session: Session) -> bool:
        """An input is redone by a whole step, which may be the one that killed."""
        suspicion = self.suspects.get(session)
        return bool(suspicion and (suspicion.redo_alone or not session.model.has_records))

    def probation_chunks(self, session: Session) -> int:
        if session not in self.suspects:
            return 0
        at_least_one = session.owner is None or bool(self.suspects[session].strikes)
        return max(int(at_least_one), self.probation_left(session))

    def probation_input_id(self, session: Session) -> int:
        last_id = self.suspects[session].probation_input_id if session in self.suspects else 0
        return last_id if last_id > session.ledger.applied_id else 0

    def _extend_probation(self, session: Session, base_index: int = 0) -> bool:
        """A state that goes back in time meets a fatal step again only when it is as old again.

        So it stays on probation until then. Return whether its last worker died at about this age.
        """
        suspicion, index = self.suspects[session], session.ledger.next_index
        age = index - max(session.reset_index, base_index)
        last_age, suspicion.age_at_death = suspicion.age_at_death, age
        recurs = last_age is not None and abs(age - last_age) <= _MARGIN_CHUNKS + age // 10
        # Running alone is slow, and one death is little reason to make an old session do so long.
        chunks = age + age // 10 if recurs else min(age, _LONGEST_FIRST_PROBATION_CHUNKS)
        until_index = index + chunks + _MARGIN_CHUNKS + 1
        suspicion.probation_until_index = max(suspicion.probation_until_index, until_index)
        return recurs

    def _reopens_on_probation(self, session: Session) -> bool:
        suspicion, target = self.suspects.get(session), session.target
        if not (suspicion and suspicion.may_reopen and target and self.probation_left(session) > 0):
            return False
        return target.version is not session.version or not (session.owner or session.can_rebuild)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        if event is Event.END:
            if session.spec.name is not None and (suspicion := self.lasting(session)):
                self._former.pop(session.id, None)
                former = _Former(session.spec.token, session.ledger.next_index, suspicion)
                self._former[session.id] = former
                if len(self._former) > REMEMBERED_CLOSES:
                    del self._former[next(iter(self._former))]
            self.suspects.pop(session, None)
        elif event is Event.LOSE:  # its next step runs alone, even if it is handed off before that
            suspicion, index = self.suspects[session], session.ledger.next_index
            suspicion.probation_until_index = max(suspicion.probation_until_index, index + 1)
            suspicion.probation_input_id = max(
                suspicion.probation_input_id, session.ledger.taken_id
            )
        elif event in (Event.PLACE, Event.HAND_OFF) and self._reopens_on_probation(session):
            self.suspects[session].may_reopen = False
            self._extend_probation(session)
        elif event is Event.COMMIT and session in self.suspects:
            self.suspects[session].strikes.discard("replay")
            self.suspects[session].redo_alone = False
