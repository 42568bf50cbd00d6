"""After a hub restarts, workers claim their sessions and clients resume them. This pairs them."""

import math
from hmac import compare_digest
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.announcements import announce_loss
from tempoact.actors.hub.core.journal import Begin, Cut
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.pools.endings import Endings
from tempoact.actors.hub.pools.pool import Pools
from tempoact.actors.messages import client, cluster
from tempoact.errors import Error
from tempoact.transport.wire.link import TICK_S


class _Claim(NamedTuple):
    worker: Worker
    claim: cluster.Claim
    expires_at: float


class _Resume(NamedTuple):
    link: str
    resume: client.Resume
    expires_at: float


class Adoption:
    def __init__(self, pools: Pools, out: Outbox) -> None:
        """It serves all pools, since a client does not say which its session was in."""
        self._pools = pools
        self._out = out
        self._lease_s = pools.first.registry.settings.lease_s
        self._most_resumes = 2 * sum(pool.registry.settings.max_sessions for pool in pools.values())
        self._endings = Endings(pools, out)
        self._claims: dict[str, _Claim] = {}
        self._resumes: dict[tuple[str, bytes], _Resume] = {}
        self._tokens: dict[str, dict[str, bytes]] = {}  # of the resumes, by link and session
        self._resumed_at = WeakKeyDictionary[Session, float]()

    def claim(self, worker: Worker, claim: cluster.Claim) -> None:
        session_id = claim.spec.session
        rival = self._claims.get(session_id)
        if (
            self._pools.session(session_id)
            or claim.spec in self._endings
            or (rival and rival.worker.link and rival.claim.epoch >= claim.epoch)
        ):
            self._drop(worker, session_id)
            return
        self.dismiss(session_id)
        self._claims[session_id] = _Claim(worker, claim, self._expiry())
        worker.count_claim(claim.spec, +1)

    def pair_all(self, worker: Worker) -> None:
        """A worker makes its claims, and then says that it is ready."""
        for session_id in [key for key, each in self._claims.items() if each.worker is worker]:
            self._pair(session_id)

    def resume(self, link: str, resume: client.Resume) -> None:
        lifecycle = self._pools.of_session(resume.session).lifecycle
        session = lifecycle.sessions.get(resume.session)
        if (
            session
            and session.spec.name is None
            and compare_digest(session.spec.token, resume.token)
        ):
            if not self._may_reattach(session, resume):
                self._keep_waiting(link, resume)
                return
            self._forget_resume(resume.session, resume.token)
            self.reattach(session, link, resume)
        elif session:
            raise Error("unknown_session", f"no session {resume.session!r:.80} has this token")
        elif self._endings.can_answer(resume):
            self._forget_resume(resume.session, resume.token)
            self._endings.answer(link, resume)
        elif len(self._tokens.get(link, ())) >= self._most_resumes:
            raise Error("busy", "too many sessions are waiting for their workers")
        else:
            self._keep_waiting(link, resume)
            self._pair(resume.session)

    def reattach(self, session: Session, link: str, resume: client.Resume) -> None:
        self._resumed_at[session] = self._out.now
        lifecycle = self._pools.of_session(session.id).lifecycle
        self._reattach(lifecycle, session, link, _skipping_to(session.ledger.next_index, resume))

    def is_rested(self, session: Session) -> bool:
        """Each resume has chunks sent again."""
        return self._out.now >= self._resumed_at.get(session, -math.inf) + TICK_S

    def is_claimed(self, session_id: str) -> bool:
        waiting = self._claims.get(session_id)
        return bool(waiting and waiting.worker.ready)

    def adopt_if_claimed(self, session: Session, resume: client.Resume) -> bool:
        """For a named session that has just been loaded."""
        if not self.is_claimed(session.id):
            return False
        worker, claim, _ = self._claims[session.id]
        is_same = worker.version is session.version and claim.spec.name is not None
        if is_same := is_same and claim.spec.token == resume.token and _continues(claim, resume):
            self._adopt(session, resume)
        return is_same

    def dismiss(self, session_id: str, claimant: Worker | None = None) -> None:
        waiting = self._claims.get(session_id)
        if waiting and claimant in (None, waiting.worker):
            del self._claims[session_id]
            waiting.worker.count_claim(waiting.claim.spec, -1)
            self._drop(waiting.worker, session_id)

    def is_waiting(self, link: str, session_id: str | None) -> bool:
        return session_id in self._tokens.get(link, ())

    def end_waiting(self, link: str, closed: client.Closed) -> None:
        key = closed.session, self._tokens[link][closed.session]
        self._endings.end_waiting(link, self._resumes[key].resume, closed)
        self._forget_resume(*key)

    def forget_client(self, link: str, session_id: str | None = None) -> None:
        tokens = self._tokens.get(link, {})
        for each in list(tokens) if session_id is None else [session_id]:
            if each in tokens:
                self._forget_resume(each, tokens[each])

    def tick(self) -> None:
        now = self._out.now
        for session_id, (worker, _, expires_at) in list(self._claims.items()):
            if now >= expires_at or worker.link is None:
                self.dismiss(session_id)
        for link, resume, expires_at in list(self._resumes.values()):
            session = self._pools.session(resume.session)
            if self._may_reattach(session, resume) if session else self._endings.can_answer(resume):
                self.resume(link, resume)
            elif now >= expires_at:
                self._forget_resume(resume.session, resume.token)
                text = "the hub lost this session, and no worker could continue it"
                self._out.send(link, client.Closed(resume.session, "lost", "lost", text))
                self._pools.counters["closed_lost"] += 1
                announce_loss(resume.session, text)

    def _may_reattach(self, session: Session, resume: client.Resume) -> bool:
        """A later epoch than ours is a later hub's."""
        is_own = session.spec.name is None and compare_digest(session.spec.token, resume.token)
        return is_own and self.is_rested(session) and resume.epoch <= session.epoch

    def _keep_waiting(self, link: str, resume: client.Resume) -> None:
        self.forget_client(link, resume.session)
        self._forget_resume(resume.session, resume.token)
        self._resumes[resume.session, resume.token] = _Resume(link, resume, self._expiry())
        self._tokens.setdefault(link, {})[resume.session] = resume.token

    def _forget_resume(self, session_id: str, token: bytes) -> None:
        if waiting := self._resumes.pop((session_id, token), None):
            del self._tokens[waiting.link][session_id]
            if not self._tokens[waiting.link]:
                del self._tokens[waiting.link]

    def _pair(self, session_id: str) -> None:
        if session_id not in self._claims:
            return
        worker, claim, _ = self._claims[session_id]
        waiting = self._resumes.get((session_id, claim.spec.token))
        if not (worker.ready and worker.version and waiting) or claim.spec.name is not None:
            return
        if _continues(claim, resume := _skipping_to(claim.next_index, waiting.resume)):
            self._forget_resume(session_id, claim.spec.token)
            lifecycle = self._pools[worker.pool].lifecycle
            spec = replace(claim.spec, model=worker.pool)
            session = lifecycle.create(spec, waiting.link, worker.version)
            if session.model.has_records:  # a fork has its parent's, and a compact save its own
                session.journal.apply(Begin(from_init=not claim.spec.snapshot_bytes))
            with lifecycle.guard(session):
                self._adopt(session, resume)

    def _adopt(self, session: Session, resume: client.Resume) -> None:
        worker, claim, _ = self._claims.pop(session.id)
        worker.count_claim(claim.spec, -1)
        pool = self._pools[worker.pool]
        session.ledger.start_at(resume.received)
        session.journal.apply(Cut(resume.received))
        pool.lifecycle.adopt(session, worker, claim)
        pool.loads.note_size(session, claim.state_bytes)
        self._pools.counters["adopted"] += 1
        if claim.has_ended and resume.received == claim.next_index:
            pool.relay.end_stream(session)
            return
        self._reattach(pool.lifecycle, session, session.link, resume)
        if session.model.has_records and not session.is_resumed:
            pool.registry.tell(worker, cluster.SendEntries(session.id, resume.received))

    def _reattach(
        self, lifecycle: Lifecycle, session: Session, link: str, resume: client.Resume
    ) -> None:
        """What the old link had not delivered is gone, so the owner emits it again."""
        ledger = session.ledger
        if session.link != link:
            text = "another link has resumed this session"
            self._out.send(session.link, client.Closed(session.id, "lost", "lost", text))
            lifecycle.relink(session, link)
        if not ledger.received <= resume.received <= ledger.next_index:
            text = f"chunk {resume.received} can no longer be sent again"
            lifecycle.end(session, "lost", Error("lost", text))
            return
        ledger.go_back(resume.received)
        if session.owner:
            lifecycle.resume(session)

    def _drop(self, worker: Worker, session_id: str) -> None:
        self._pools[worker.pool].registry.tell(worker, cluster.Drop(session_id))

    def _expiry(self) -> float:
        return self._out.now + self._lease_s


def _skipping_to(index: int, resume: client.Resume) -> client.Resume:
    return replace(resume, received=index) if resume.may_skip else resume


def _continues(claim: cluster.Claim, resume: client.Resume) -> bool:
    return claim.epoch >= resume.epoch and claim.oldest_index <= resume.received <= claim.next_index
