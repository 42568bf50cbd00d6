"""The invariants that no client can see, checked from inside a simulated cluster."""

from collections import Counter

from tempoact.actors.actor import BATCHER, HOST, Effect, Send, Wake
from tempoact.actors.hub import lifecycle
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.pool import Pool
from tempoact.actors.messages import client, cluster
from tempoact.actors.worker.lifecycle import Role
from tempoact.actors.worker.session import Session
from tempoact.config import Config
from tempoact.runtime.pools import pool_specs
from tempoact.sim.cluster import Cluster, SimulatedWorker
from tempoact.sim.hash_chain import BALLAST
from tempoact.transport.wire.codec import Message

_TOTALS = ("hosted", "active", "idle", "resident_bytes")


class WatchedDirector(Director):
    def __init__(self, config: Config, term: int, opens: Counter[str]) -> None:
        super().__init__(pool_specs(config), term)
        self._opens = opens
        self._newest_ids: dict[str, int] = {}  # of the inputs that have reached the hub
        self._least_ids: dict[str, int] = {}  # that a new owner may stream with
        self._resent_ids: dict[tuple[str, int], int] = {}  # the last in each epoch
        self._steps: set[tuple[str, int]] = set()
        self._refusals: set[tuple[str, int]] = set()
        self._weights: dict[str, str] = {}  # that the worker on each link has loaded
        self._made_by: dict[str, str] = {}  # the weights behind each session's state

    def handle(self, message: Message, sender: str, now: float) -> list[Effect]:
        if isinstance(message, client.Input):
            session = self.pools.session(message.session)
            if session and session.link == sender and message.mode != "event":
                self._newest_ids[session.id] = max(message.id, self._newest_ids.get(session.id, 0))
            if session and message.epoch == session.epoch:
                self._note_resent(message)
            if message.mode in ("step", "event"):
                self._steps.add((message.session, message.id))
        elif isinstance(message, client.Open):
            self._opens[message.session] += 1
            self._made_by[message.session] = self._made_by.get(message.parent or "", "")
        elif isinstance(message, cluster.Ready):
            self._weights[sender] = message.model.fingerprint
        effects = super().handle(message, sender, now)
        assert "internal_errors" not in self.pools.counters, "the director met an exception"
        for effect in effects:
            if isinstance(effect, Send):
                self._check_freshness(effect.message)
                self._check_weights(effect.message, effect.to)
        if isinstance(message, Wake):
            for pool in self.pools.values():
                _check_records(pool)
        return effects

    def _note_resent(self, message: client.Input) -> None:
        """A client skips an input that it has since replaced, and then no owner can wait for it."""
        name, key = message.session, (message.session, message.epoch)
        if self._resent_ids.get(key, 0) < self._least_ids.get(name, 0) < message.id:
            self._least_ids[name] = 0
        self._resent_ids[key] = message.id

    def _check_weights(self, sent: Message, link: str) -> None:
        """Replayed inputs leave no mark of their version on a state, so they are caught here."""
        if isinstance(sent, cluster.Activate) and link in self._weights:
            self._made_by[sent.session] = self._weights[link]
        elif isinstance(sent, cluster.Place) and (
            sent.snapshot_bytes or sent.group or sent.entries
        ):
            made_by = self._made_by.get(sent.session)
            assert not made_by or made_by == self._weights[link], "a state crossed versions"

    def _check_freshness(self, sent: Message) -> None:
        if isinstance(sent, client.Chunk):
            least_id = self._least_ids.get(sent.session, 0)
            if sent.input_id < least_id and (sent.session, least_id) not in self._refusals:
                assert (sent.session, sent.input_id) in self._steps, "a chunk missed a newer input"
        elif isinstance(sent, client.Refused):
            self._refusals.add((sent.session, sent.input_id))
        elif isinstance(sent, client.Assigned):  # the same owner may send older chunks again
            moved = sent.cause in ("handoff", "replay")
            self._least_ids[sent.session] = moved * self._newest_ids.get(sent.session, 0)


def _check_records(pool: Pool) -> None:
    settings, loads = pool.registry.settings, pool.loads
    assert len(pool.lifecycle.in_state[lifecycle.State.QUEUED]) <= settings.admission_queue
    assert all(each.state is not lifecycle.State.ENDED for each in _kept(pool)), (
        "the hub keeps a session that has ended"
    )
    for session, activity in loads.activity.items():
        assert activity.counted == loads.share_of(session), "a running total is out of date"
        assert session.journal.entries.nbytes <= settings.journal_bytes
        assert len(session.stream.credit) <= settings.input_window


def _kept(pool: Pool) -> list[lifecycle.Session]:
    """The sessions that any of a pool's parts has data about."""
    parts = [*vars(pool).values(), *vars(pool.placement).values()]
    tables = [each for part in parts for each in getattr(part, "__dict__", {}).values()]
    tables += [each.due for each in pool.snapshots._classes.values()]
    tables += [pool.loads.version_totals(each).unplaced for each in pool.registry.versions]
    tables += pool.lifecycle.in_state.values()
    keys = [key for table in tables if isinstance(table, dict) for key in table]
    return [key for key in keys if isinstance(key, lifecycle.Session)]


class WorkerMonitor:
    def __init__(self, config: Config, opens: Counter[str]) -> None:
        self._config = config
        # A client that has heard nothing on a link sends it all again, and so may open an id twice.
        self._opens = opens
        self._open_numbers: dict[Session, int] = {}
        self._owners: dict[tuple[str, int, int], Session] = {}  # by epoch, under every hub so far

    def check(self, worker: SimulatedWorker) -> None:
        config, streamed = self._config, Counter[str]()
        for session in worker.process.node.actors.values():
            if type(session) is not Session:
                continue
            stream = session.streamer.stream
            assert len(session.streamer.inbox.mailbox.queue) <= config.input_window
            assert len(stream.unreceived) <= config.buffer_chunks
            number = self._open_numbers.setdefault(session, self._opens[session.id])
            if session.role is Role.OWNER:
                owner = self._owners.setdefault((session.id, number, session.epoch), session)
                assert owner is session, "a session has two owners"
            if stream.backlog_bytes >= BALLAST.nbytes:
                streamed[session.streamer.connection] += sum(
                    s.duration_s > 0 for s in stream.unreceived
                )
        most = config.max_connection_bytes / BALLAST.nbytes + config.max_batch
        assert max(streamed.values(), default=0) <= most, "a connection holds too many bytes"
        assert len(worker.executor.states) <= (config.slots or 0), "a worker is over its slots"
        weights = worker.model.fingerprint()
        for state in worker.executor.states.values():
            assert state["weights"] == weights, "a state crossed versions"


def leftovers(home: Cluster) -> list[object]:
    """All that is still held, without the help of a garbage collection."""
    left = [each for pool in home.director.pools.values() for each in _left_in(pool)]
    for worker in home.workers.values():
        if worker.process.alive:
            left += worker.process.node.actors.keys() - {HOST, BATCHER}
            left += worker.executor.states
    return left


def _left_in(pool: Pool) -> list[object]:
    left: list[object] = [*pool.lifecycle.sessions, *pool.lifecycle.by_link]
    left += [session.id for session in _kept(pool)]
    units = [pool.loads.version_totals(each).admitted_units for each in pool.registry.versions]
    if pool.snapshots.nbytes or any(units):
        left.append(f"{pool.snapshots.nbytes} bytes of snapshots, {units} units")
    for each in pool.registry.workers.values():
        totals = pool.loads.totals(each)
        if each.sessions or each.claims or each.handoff or any(vars(totals)[n] for n in _TOTALS):
            left.append(each.id)
    return left
