"""After a hub restarts, workers claim their sessions and clients resume them. This pairs them."""

from hmac import compare_digest
from typing import NamedTuple

from tempoact.actors.hub.ownership import Ownership
from tempoact.actors.hub.records import Registry, SessionRecord, WorkerRecord
from tempoact.actors.messages import client, cluster
from tempoact.errors import Error
from tempoact.transport.link import TICK_S


class _Claim(NamedTuple):
    worker: WorkerRecord
    claim: cluster.Claim
    expires_at: float


class _Resume(NamedTuple):
    link: str
    resume: client.Resume
    expires_at: float


class Reunion:
    def __init__(self, registry: Registry, ownership: Ownership) -> None:
        self._hub = registry
        self._out = registry.out
        self._ownership = ownership
        self._claims: dict[str, _Claim] = {}
        self._resumes: dict[tuple[str, bytes], _Resume] = {}

    def claim(self, worker: WorkerRecord, claim: cluster.Claim) -> None:
        session_id = claim.spec.session
        rival = self._claims.get(session_id)
        if (
            session_id in self._hub.sessions
            or self._closed(session_id)
            or (rival and rival.worker.link and rival.claim.epoch >= claim.epoch)
        ):
            self._hub.tell(worker, cluster.Drop(session_id))
            return
        self.dismiss(session_id)
        self._claims[session_id] = _Claim(worker, claim, self._expiry())
        worker.claims += 1

    def resume(self, link: str, resume: client.Resume) -> None:
        session = self._hub.sessions.get(resume.session)
        if session and compare_digest(session.spec.token, resume.token):
            if self._out.now < session.resumed_at + TICK_S:  # each has chunks sent again
                raise Error("rate_limited", "this session has only just been resumed")
            session.resumed_at = self._out.now
            self._reattach(session, link, resume)
        elif session:
            raise Error("unknown_session", f"no session {resume.session!r:.80} has this token")
        elif closed := self._closed(resume.session):
            self._out.send(link, closed)
        elif len(self._resumes) >= 2 * self._hub.settings.max_sessions:
            raise Error("busy", "too many sessions are waiting for their workers")
        else:
            self._resumes[resume.session, resume.token] = _Resume(link, resume, self._expiry())

    def dismiss(self, session_id: str) -> None:
        if waiting := self._claims.pop(session_id, None):
            waiting.worker.claims -= 1
            self._hub.tell(waiting.worker, cluster.Drop(session_id))

    def forget_client(self, link: str, session_id: str | None = None) -> None:
        for key, waiting in list(self._resumes.items()):
            if waiting.link == link and session_id in (None, key[0]):
                del self._resumes[key]

    def settle(self) -> None:
        for session_id, (worker, claim, expires_at) in list(self._claims.items()):
            waiting = self._resumes.get((session_id, claim.spec.token))
            if worker.ready and waiting and _continues(claim, waiting.resume):
                del self._claims[session_id], self._resumes[session_id, claim.spec.token]
                self._adopt(worker, claim, waiting)
            elif self._out.now >= expires_at or worker.link is None:
                self.dismiss(session_id)
        for key, (link, resume, expires_at) in list(self._resumes.items()):
            if self._out.now >= expires_at:
                del self._resumes[key]
                text = "the hub lost this session, and no worker could continue it"
                self._out.send(link, client.Closed(resume.session, "lost", "lost", text))

    def _adopt(self, worker: WorkerRecord, claim: cluster.Claim, waiting: _Resume) -> None:
        session = self._hub.new_session(claim.spec, waiting.link)
        worker.claims -= 1
        worker.sessions[session.id] = session
        session.owner, session.placement = worker, claim.placement
        session.epoch = session.issued_epoch = claim.epoch
        session.residence = "suspended" if claim.suspended else "resident"
        session.next_index = session.retained_from = waiting.resume.received
        self._hub.counters["adopted"] += 1
        self._reattach(session, waiting.link, waiting.resume)

    def _reattach(self, session: SessionRecord, link: str, resume: client.Resume) -> None:
        """What the old link had not delivered is gone, so the owner emits it again."""
        if session.link != link:
            text = "another link has resumed this session"
            self._out.send(session.link, client.Closed(session.id, "lost", "lost", text))
        session.link = link
        oldest_index = session.retained_from if session.owner else session.next_index
        if not oldest_index <= resume.received <= session.next_index:
            text = f"chunk {resume.received} can no longer be sent again"
            self._ownership.end(session, "lost", Error("lost", text))
            return
        session.next_index = session.retained_from = resume.received
        session.last_report = (resume.received, 0, False)
        if session.owner and session.move:
            self._ownership.abort_handoff(session, "the client reconnected")
        elif session.owner:
            self._ownership.activate(session, "resume", session.new_epoch())

    def _closed(self, session_id: str) -> client.Closed | None:
        return next((each for each in self._hub.closed if each.session == session_id), None)

    def _expiry(self) -> float:
        return self._out.now + self._hub.settings.lease_s


def _continues(claim: cluster.Claim, resume: client.Resume) -> bool:
    return claim.epoch >= resume.epoch and claim.oldest_index <= resume.received <= claim.next_index
