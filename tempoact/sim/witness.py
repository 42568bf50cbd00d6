"""For chaos runs: what has befallen each session, under any hub, and so whether its end was fair.

An excuse names one cause, and holds only for a session to which that is known to have happened.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from tempoact.actors.hub.core import members
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.hub.pools.pool import Pool
from tempoact.actors.messages import client, cluster
from tempoact.actors.node import LinkDown
from tempoact.config import Config
from tempoact.sim.world import Process, World
from tempoact.transport.wire.codec import Message

Worker = Process[Any]

_OVERHEAD_BYTES = 256  # that a journal counts for each record
_SPOILING = ("open", "commit", "restore")  # an error in any other method leaves the state
_SUSPENDED = (State.SUSPENDED, State.MOVING_SUSPENDED)


@dataclass
class History:
    epoch: int = 0
    owner: Worker | None = None  # None from when a hub has given the state up
    is_spoilt: bool = False  # the owner has said that it lost the state
    homeless_s: float = 0.0  # in all, for which no worker had room for it
    ownerless_s: float = 0.0  # in all, for which it had no owner that could be reached
    kept_records: int = 0  # of the first, which take room in its journal for good
    largest_record_bytes: int = 0
    journalled_bytes: float = 0.0  # ever
    exported_at_bytes: float = 0.0
    saved_bytes: float = 0.0  # that a snapshot covers; minus infinity in a new hub that has none
    exporting_since: float = math.inf  # until the hub has heard the last of it
    weights: set[str] = field(default_factory=set)  # of the workers that have built its state
    offences: int = 0  # calls of its own that cost a worker or its state
    is_stranded: bool = False  # as it ended, no worker had its version, and the last had left
    is_cut_off: bool = False  # its client was, for long enough to lose its lease
    has_expired: bool = False  # a hub has given up its client's link, or waiting for its client
    parent: "History | None" = None
    parent_ownerless_s: float = 0.0  # when it was forked
    ending: client.CloseReason | None = None
    ended_under: int = 0  # the number of the hub that ended it
    excuse: str | None = None


@dataclass
class Hearing:
    """What one hub has heard from its workers, by link."""

    number: int  # in the order of hubs
    ticked_at: float = 0.0
    workers: dict[str, Worker] = field(default_factory=dict)
    named: dict[str, str | None] = field(default_factory=dict)  # the suspect that each was running
    weights: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # of clients, by session
    claimed_at: dict[str, float] = field(default_factory=dict)  # until a session is adopted
    superseded: set[str] = field(default_factory=set)  # those that had obeyed a later hub


class Witness:
    def __init__(self, world: World, config: Config, *, has_one_address: bool = True) -> None:
        self.histories = defaultdict[str, History](History)
        self.struck: set[Worker] = set()  # by a fault
        self.excuses = Counter[str]()
        self.hubs = 0
        self._world = world
        self._config = config
        self._has_one_address = has_one_address  # or no hub is another's successor
        self._obeyed: dict[Worker, int] = {}  # the last hub whose order each has carried out
        self._left: list[tuple[Hearing, str]] = []  # the links of workers that were told to stop
        self._unheard: set[Worker] = set()  # whose farewells no hub has heard
        world.taps[cluster.Lost] = self._note_lost
        world.taps[cluster.Failed] = self._note_farewell

    def add_hub(self) -> Hearing:
        self.hubs += 1
        return Hearing(self.hubs)

    def hear(self, message: Message, link: str, hearing: Hearing) -> None:
        match message:
            case cluster.Made(chunk, record) if record:
                history, nbytes = self.histories[chunk.session], record.nbytes + _OVERHEAD_BYTES
                history.journalled_bytes += nbytes
                history.largest_record_bytes = max(history.largest_record_bytes, nbytes)
            case cluster.Ready(model):
                hearing.weights[link] = model.fingerprint
            case cluster.Leave() | cluster.Failed("closed"):
                self._left.append((hearing, link))  # which may be before its Ready
                if isinstance(message, cluster.Failed):
                    self._unheard.discard(hearing.workers[link])
            case cluster.Placed(session):
                self.histories[session].weights.add(hearing.weights[link])
                self._obeyed[hearing.workers[link]] = hearing.number
            case cluster.Suspect(_, call):
                hearing.named[link] = call.session if call else None
            case cluster.Exported(session):
                history = self.histories[session]
                history.exported_at_bytes = history.journalled_bytes
                if not message.snapshot_bytes:
                    history.exporting_since = math.inf
            case client.Piece(session):
                self.histories[session].exporting_since = math.inf
            case LinkDown():
                for session in (name for name, its in hearing.links.items() if its == link):
                    self.histories[session].has_expired = True
            case cluster.Claim(spec):
                hearing.claimed_at[spec.session] = self._world.now
            case client.Resume(session):
                hearing.links[session] = link
            case client.Open(session) as spec:
                hearing.links[session] = link
                history, parent = self.histories[session], self.histories[spec.parent or ""]
                history.parent, history.parent_ownerless_s = parent, parent.ownerless_s
                if spec.at is not None:  # it begins with the records of its parent or its save
                    history.journalled_bytes = self._config.journal_bytes * bool(spec.chunks)
                    history.journalled_bytes += parent.journalled_bytes
            case cluster.Join(heartbeat_of=None):
                worker = hearing.workers[link] = self._world.process_of(message.pid)
                if self._has_one_address and self._obeyed.get(worker, 0) > hearing.number:
                    hearing.superseded.add(link)

    def note_failure(self, session_id: str, work: str | None, method: str, way: str) -> None:
        """Of the model, in a call for that session."""
        call = work if method == "batch_key" else method  # as docs/models.md has it
        self.histories[session_id].offences += way != "raise" or call in _SPOILING or work == "redo"

    def note_snapshot(self, session_id: str) -> None:
        history = self.histories[session_id]
        history.saved_bytes = history.exported_at_bytes

    def note_order(self, order: Message, link: str, hearing: Hearing) -> None:
        assert link not in hearing.superseded, f"a stale hub gave an order: {type(order).__name__}"
        if type(order) is cluster.Activate or type(order) is cluster.Drop:
            waited_s = self._world.now - hearing.claimed_at.pop(order.session, math.inf)
            is_given_up = type(order) is cluster.Drop and waited_s >= self._config.lease_s - 1e-6
            self.histories[order.session].has_expired |= is_given_up
        if type(order) is cluster.Export:
            history = self.histories[order.session]
            history.exporting_since = min(history.exporting_since, self._world.now)
        if type(order) is cluster.Activate and order.epoch > self.histories[order.session].epoch:
            history, worker = self.histories[order.session], hearing.workers[link]
            history.epoch = order.epoch
            if worker is not history.owner:
                history.owner, history.is_spoilt = worker, False

    def note_event(self, session: Session, event: Event, _: object) -> None:
        history = self.histories[session.id]
        history.kept_records = (session.model.kept_records or (0, 0))[0]
        if event is Event.LOSE and session.epoch >= history.epoch:
            history.owner = None
        elif event in (Event.ADOPT, Event.ADOPT_SUSPENDED):
            history.saved_bytes = history.exported_at_bytes = -math.inf

    def note_end(self, pool: Pool, session: Session, event: Event, _: object) -> None:
        if event is Event.END:
            hub, version = pool.registry, session.version
            has_worker = any(each.version is version for each in hub.workers.values())
            has_left = version.model.fingerprint in (x.weights.get(link) for x, link in self._left)
            is_stranded = has_left and not has_worker and version is not hub.current
            self.histories[session.id].is_stranded = is_stranded and not session.spec.reopen

    def note_tick(self, pool: Pool, hearing: Hearing) -> None:
        now = self._world.now
        for session in pool.lifecycle.sessions.values():
            history = self.histories[session.id]
            if session.state is State.UNPLACED and not self._has_room(pool, session):
                history.homeless_s += now - max(session.since, hearing.ticked_at)
            if not (history.owner and history.owner.is_reachable):
                history.ownerless_s += now - hearing.ticked_at

    def judge(self, closed: client.Closed, hearing: Hearing) -> None:
        """A hub has ended a session. If its client does not hear, the next hub will say "lost"."""
        history = self.histories[closed.session]
        # Only a cut excuses the first of these, and the second is no end.
        if history.ending or closed.reason in ("lease_expired", "parked"):
            return
        history.ending, history.ended_under = closed.reason, hearing.number
        if closed.reason == "poisoned":
            # A fault in a call that is named to the hub cannot be told from that session's doing.
            named = [link for link, name in hearing.named.items() if name == closed.session]
            mishaps = sum(hearing.workers[link] in self.struck | self._unheard for link in named)
            assert history.offences + mishaps >= 2, f"an innocent was poisoned: {closed}"
        if closed.reason == "lost":
            history.excuse = self._excuse(closed, history)

    def check_loss(self, closed: client.Closed, *, had_opened: bool) -> None:
        """Call this for each session that its client has seen lost."""
        history = self.histories[closed.session]
        if history.is_cut_off and (history.has_expired or closed.code == "disconnected"):
            excuse: str | None = "its client was cut off"
        elif closed.code == "disconnected":
            excuse = None if had_opened else "its link broke as it opened"
        elif history.ending not in (None, "lost"):
            has_new_hub = history.ended_under < self.hubs and "the hub lost" in closed.message
            excuse = "the news of its end went with its hub" if has_new_hub else None
        else:
            excuse = history.excuse
        assert excuse, f"a session was lost for no cause: {closed}"
        self.excuses[f"lost as {excuse}"] += 1

    def _excuse(self, closed: client.Closed, history: History) -> str | None:
        config, text = self._config, closed.message
        is_gone = history.owner is None or not history.owner.alive or history.is_spoilt
        if "the hub lost this session" in text:
            return "its state and its hub both went" if is_gone else None
        if "no snapshot covers" in text:
            unsaved_bytes = history.journalled_bytes - history.saved_bytes
            unsaved_bytes += history.kept_records * history.largest_record_bytes
            if unsaved_bytes == math.inf:
                return "its state went before a new hub had a snapshot"
            return "its journal overflowed" if unsaved_bytes > config.journal_bytes else None
        least_s = config.recovery_timeout_s - 1  # as it is timed only at ticks
        if "its parent gave no snapshot" in text and history.parent:
            ownerless_s = history.parent.ownerless_s - history.parent_ownerless_s
            return "its parent had no worker" if ownerless_s >= least_s else None
        if "has been replaced by" in text:
            return "its version's last worker left" if history.is_stranded else None
        if f"within {config.recovery_timeout_s:g} s" in text:
            return "it had no worker" if history.homeless_s >= least_s else None
        return None

    def _has_room(self, pool: Pool, session: Session) -> bool:
        hub = pool.registry
        versions = [session.version] * (not session.is_new)
        versions += [hub.current] * (session.is_new or session.spec.reopen)
        return any(
            worker.in_service
            and worker.version in versions
            and _used_slots(worker) + (session.spec.rows or 1) <= (self._config.slots or 0)
            for worker in hub.workers.values()
        )

    def _note_farewell(self, worker: Worker, failed: cluster.Failed) -> None:
        if failed.code == "closed":
            self._unheard.add(worker)

    def _note_lost(self, worker: Worker, lost: cluster.Lost) -> None:
        history = self.histories[lost.session]
        history.is_spoilt |= worker is history.owner


def _used_slots(worker: members.Worker) -> int:
    resident = (each for each in worker.sessions.values() if each.state not in _SUSPENDED)
    return worker.claims + worker.claimed_rows + sum(each.spec.rows or 1 for each in resident)
