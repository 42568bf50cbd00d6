"""What the director knows. Its parts share one Registry."""

import weakref
from collections import Counter, OrderedDict, deque
from heapq import heappop, heappush

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.journal import Journal
from tempoact.actors.hub.records import UNIT, Requester, SessionRecord, Standing, WorkerRecord
from tempoact.actors.messages import client, cluster
from tempoact.actors.pieces import Snapshot
from tempoact.actors.policies.policy import Load
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.mailbox import Credit
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload

_REMEMBERED_CLOSES = 256

# Not a plain dict, which is slow to find its first entry after many have left from the front.
Sessions = OrderedDict[str, SessionRecord]


class Registry:
    """It keeps running totals, so that no message makes the hub walk its sessions."""

    def __init__(self, settings: Settings, out: Outbox) -> None:
        self.settings = settings
        self.out = out
        self.model: cluster.ModelInfo | None = None
        self.start_failure: Error | None = None
        self.workers: dict[str, WorkerRecord] = {}
        self.sessions: dict[str, SessionRecord] = {}
        self.by_link: dict[str, dict[str, SessionRecord]] = {}
        # Subsets of the sessions, in order of arrival.
        self.queued = Sessions()  # not admitted yet
        self.homeless = Sessions()  # admitted, with no owner and no move
        self.placeable = Sessions()  # homeless, and not waiting for the snapshot to start from
        self.rousing = Sessions()  # suspended, with input waiting
        self.wishing = Sessions()
        self.snapshot_wanted = Sessions()  # by a save or a fork
        self.snapshot_due = Sessions()  # by the journal
        self.unprotected = Sessions()  # could not be rebuilt, when last seen
        self.admitted_units = 0
        self.snapshot_bytes = 0
        self.closed: deque[client.Closed] = deque(maxlen=_REMEMBERED_CLOSES)
        self.counters: Counter[str] = Counter()
        self._expiries: list[tuple[float, str]] = []  # a heap, of when sessions stop being active

    def new_session(self, spec: client.Open, link: str) -> SessionRecord:
        from_init = spec.parent is None and not spec.snapshot_bytes
        journal = Journal(self.settings.journal_bytes, from_init=from_init)
        session = SessionRecord(spec, link, journal, Credit(self.settings.input_window))
        session.input_at = session.homeless_since = self.out.now
        if spec.rate and self.model:
            session.weight = spec.rate / self.model.rate
        self.sessions[session.id] = self.by_link.setdefault(link, {})[session.id] = session
        return session

    def relink(self, session: SessionRecord, link: str) -> None:
        self._unlink(session)
        session.link = link
        self.by_link.setdefault(link, {})[session.id] = session

    def remove(self, session: SessionRecord) -> None:
        del self.sessions[session.id]
        self._unlink(session)
        for subset in self.subsets():
            subset.pop(session.id, None)
        self.recount(session)

    def subsets(self) -> list[Sessions]:
        waiting = [self.queued, self.homeless, self.placeable, self.rousing, self.wishing]
        return [*waiting, self.snapshot_wanted, self.snapshot_due, self.unprotected]

    def has(self, session: SessionRecord) -> bool:
        """False once it has ended, even if another session has taken its id."""
        return self.sessions.get(session.id) is session

    def session_of(self, link: str, session_id: str) -> SessionRecord:
        """A client is not told whether a session that is not its own exists."""
        session = self.sessions.get(session_id)
        if session is None or session.link != link:
            raise Error("unknown_session", f"this client has no session {session_id!r:.80}")
        return session

    def worker_named(self, worker_id: str) -> WorkerRecord:
        if worker_id not in self.workers:
            known = ", ".join(self.workers) or "none"
            raise Error("unknown_worker", f"no worker {worker_id!r:.80}; there are: {known:.500}")
        return self.workers[worker_id]

    def new_snapshot(self, nbytes: int, next_index: int = 0) -> Snapshot:
        """It counts in `snapshot_bytes` until the last journal, save or fork lets go of it."""
        snapshot = Snapshot(nbytes, next_index)
        self.snapshot_bytes += nbytes
        weakref.finalize(snapshot, _discount, weakref.ref(self), nbytes)
        return snapshot

    def recount(self, session: SessionRecord) -> None:
        """Call after any change to what `standing` reads."""
        old, new = session.standing, self.standing(session)
        if new != old:
            session.standing = new
            old.add_to_totals(session, -1)
            new.add_to_totals(session, +1)
            self.admitted_units += new.admitted_units - old.admitted_units
            if new.placeable:
                self.placeable[session.id] = session
            elif old.placeable:
                self.placeable.pop(session.id, None)
        if session.active_until > self.out.now and not session.expiring:
            session.expiring = True
            heappush(self._expiries, (session.active_until, session.id))

    def expire_activity(self) -> None:
        while self._expiries and self._expiries[0][0] <= self.out.now:
            if session := self.sessions.get(heappop(self._expiries)[1]):
                session.expiring = False
                self.recount(session)

    def standing(self, session: SessionRecord) -> Standing:
        if not self.has(session) or session.id in self.queued:
            return Standing()
        home = session.move.target if session.move else session.owner
        demand_units = 0
        if home and session.is_active(self.out.now):
            most = max(1.0, home.capacity)  # no session takes more than its device
            demand_units = max(1, round(min(session.weight, most) * UNIT))
        return Standing(
            round(session.weight * UNIT),
            session.id in self.homeless and session.upload is None and not session.awaits_parent,
            home,
            demand_units,
            session.owner,
            session.residency,
        )

    def load_of(self, worker: WorkerRecord) -> Load:
        assert self.model is not None
        return Load(
            worker.id,
            sessions=worker.hosted,
            idle=worker.hosted - worker.active,
            demand=worker.demand_units / UNIT,
            capacity=worker.capacity,
            step_share=worker.stats.step_s / self.model.chunk_s if worker.stats else 0.0,
            has_room=worker.free_slots > 0,
        )

    def loads(self, *, for_handoff: bool = False) -> list[Load]:
        return [
            self.load_of(worker)
            for worker in self.workers.values()
            if worker.in_service and not (for_handoff and worker.in_handoff)
        ]

    def tell(self, worker: WorkerRecord | None, message: Message) -> None:
        if worker and worker.link:
            self.out.send(worker.link, message)

    def answer(self, requester: Requester | None, outcome: Payload | Error | None = None) -> None:
        if requester and isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, None, *outcome.args))
        elif requester and not isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, outcome))

    def _unlink(self, session: SessionRecord) -> None:
        del self.by_link[session.link][session.id]
        if not self.by_link[session.link]:
            del self.by_link[session.link]


def _discount(registry: "weakref.ref[Registry]", nbytes: int) -> None:
    if hub := registry():
        hub.snapshot_bytes -= nbytes
