"""The invariants that no client can see, checked from inside a simulated cluster."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

from tempoact.actors.actor import BATCHER, HOST, Effect, Send, Wake
from tempoact.actors.hub.core import members, states
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.pools.pool import Pool
from tempoact.actors.messages import client, cluster, store
from tempoact.actors.worker.lifecycle import Role
from tempoact.actors.worker.session import SessionActor
from tempoact.config import Config
from tempoact.runtime.pools import pool_specs
from tempoact.sim.cluster import Cluster
from tempoact.sim.hash_chain import BALLAST, is_lower
from tempoact.sim.witness import Witness
from tempoact.sim.worker import SimulatedWorker
from tempoact.transport.wire.codec import Message

_TOTALS = ("hosted", "active", "idle", "resident_bytes")
_ORDERS = (cluster.Activate, cluster.Drop, cluster.Export, cluster.Place, cluster.Suspend)
_WATCHED = {*_ORDERS, client.Closed, client.Refused, client.Reply, store.Ask}


class WatchedDirector(Director):
    def __init__(self, config: Config, term: int, witness: Witness, accepts: bool = False) -> None:
        super().__init__(pool_specs(config), term)
        self._witness = witness
        self._accepts = accepts
        self._hearing = witness.add_hub()
        self._newest_ids: dict[str, int] = {}  # of the inputs that have reached the hub
        self._least_ids: dict[str, int] = {}  # that a new owner may stream with
        self._refused_ids: dict[str, int] = {}  # the greatest that was not an event's
        self._modes: dict[tuple[str, int], client.InputMode] = {}
        self._weights: dict[str, str] = {}  # that the worker on each link has loaded
        self._made_by: dict[str, str] = {}  # the weights behind each session's state
        self._takers: dict[int, str] = {}  # the sessions that want names, by the store's request
        self._drains: dict[tuple[str, int], str] = {}  # their workers, by link and request
        for pool in self.pools.values():
            pool.lifecycle.listeners += [witness.note_event, partial(witness.note_end, pool)]
            pool.lifecycle.contain = _let_out  # type: ignore[method-assign]
            pool.lifecycle.deliver = partial(self._deliver, pool.lifecycle.deliver)  # type: ignore[method-assign]

    def handle(self, message: Message, sender: str, now: float) -> list[Effect]:
        self._note_heard(message, sender)
        self._witness.hear(message, sender, self._hearing)
        counters = self.pools.counters
        snapshots = counters.get("snapshots")
        effects = super().handle(message, sender, now)
        if counters.get("snapshots") != snapshots:
            self._witness.note_snapshot(getattr(message, "session", ""))
        for effect in effects:
            if type(effect) is Send and type(effect.message) in _WATCHED:
                self._check_sent(effect.message, effect.to)
        if type(message) is Wake:
            for pool in self.pools.values():
                _check_records(pool)
                self._witness.note_tick(pool, self._hearing)
            self._hearing.ticked_at = now
        return effects

    def _note_heard(self, message: Message, link: str) -> None:
        if type(message) is client.Input:
            session = self.pools.session(message.session)
            if session and session.link == link and message.mode != "event":
                self._newest_ids[session.id] = max(message.id, self._newest_ids.get(session.id, 0))
            self._modes[message.session, message.id] = message.mode
        elif type(message) is client.Refused and message.by_hub:  # the gateway's, of no event
            self._note_refusal(message)
        elif type(message) is client.Open:
            self._made_by[message.session] = self._made_by.get(message.parent or "", "")
        elif type(message) is store.Answer and (taker := self._takers.pop(message.number, None)):
            if message.result and message.result.head:
                # It goes on from the store, as at any hub. What came after that is undone.
                self._made_by[taker] = message.result.head.version
                self._newest_ids.pop(taker, None)
        elif type(message) is client.Drain and not message.undo:
            self._drains[link, message.request] = message.worker
        elif type(message) is cluster.Ready:
            self._weights[link] = message.model.fingerprint

    def _note_refusal(self, refused: client.Refused) -> None:
        if self._modes.get((refused.session, refused.input_id)) != "event":
            last_id = self._refused_ids.get(refused.session, 0)
            self._refused_ids[refused.session] = max(last_id, refused.input_id)

    def _deliver(self, deliver: Callable[..., None], to: members.Session, sent: Message) -> None:
        """Before it waits for the store."""
        deliver(to, sent)
        match sent:
            case client.Chunk(session):
                least_id = self._least_ids.get(session, 0)
                if max(sent.input_id, self._refused_ids.get(session, 0)) < least_id:
                    mode = self._modes.get((session, sent.input_id))
                    assert mode in ("step", "event"), "a superseded input made a chunk"
            case client.Refused():
                self._note_refusal(sent)
            case client.Assigned(session):  # the same owner may send older chunks again
                moved = sent.cause in ("handoff", "replay")
                self._least_ids[session] = moved * self._newest_ids.get(session, 0)

    def _check_sent(self, sent: Message, link: str) -> None:
        match sent:
            case client.Refused():
                self._note_refusal(sent)
            case client.Closed(session):
                # One that lives on has moved to another link, or is a stale hub's outdated copy.
                if not self.pools.session(session) or "the hub lost" in sent.message:
                    self._witness.judge(sent, self._hearing)
            case store.Ask(number, take):
                if isinstance(take, store.Take):
                    self._takers[number] = take.holder.session
            case client.Reply(request):
                worker = self.pools.worker(self._drains.pop((link, request), ""))
                assert sent.code or not (worker and worker.sessions), "a drain left sessions behind"
            case _:
                self._witness.note_order(sent, link, self._hearing)
                self._check_weights(sent, link)

    def _check_weights(self, sent: Message, link: str) -> None:
        """Replayed inputs leave no mark of their version on a state, so they are caught here."""
        if isinstance(sent, cluster.Activate) and link in self._weights:
            self._made_by[sent.session] = self._weights[link]
        elif isinstance(sent, cluster.Place) and (
            sent.snapshot_bytes or sent.group or sent.entries
        ):
            made_by, weights = self._made_by.get(sent.session), self._weights[link]
            is_accepted = self._accepts and made_by and is_lower(made_by, weights)
            assert is_accepted or made_by in (None, "", weights), "a state crossed versions"


def _let_out(bug: Exception, session: members.Session | None) -> NoReturn:
    """A real hub would end the session that met the bug, and carry on."""
    raise bug


def _check_records(pool: Pool) -> None:
    settings, loads = pool.registry.settings, pool.loads
    assert len(pool.lifecycle.in_state[states.State.QUEUED]) <= settings.admission_queue
    assert all(each.state is not states.State.ENDED for each in _kept(pool)), (
        "the hub keeps a session that has ended"
    )
    for session, activity in loads.activity.items():
        assert activity.counted == loads.share_of(session), "a running total is out of date"
        # A named journal drops nothing that it needs, and a fork has its parent's until it steps.
        is_exempt = session.spec.name or (session.spec.parent and not session.ledger.applied_id)
        assert is_exempt or session.journal.entries.nbytes <= settings.journal_bytes
        assert len(session.ledger.credit) <= settings.input_window


def _kept(pool: Pool) -> list[members.Session]:
    """The sessions that any of a pool's parts has data about."""
    parts = [*vars(pool).values(), *vars(pool.placement).values()]
    tables = [each for part in parts for each in getattr(part, "__dict__", {}).values()]
    tables += [each.due for each in pool.snapshots._classes.values()]
    tables += [pool.loads.version_totals(each).unplaced for each in pool.registry.versions]
    tables += pool.lifecycle.in_state.values()
    keys = [key for table in tables if isinstance(table, dict) for key in table]
    return [key for key in keys if isinstance(key, members.Session)]


class WorkerMonitor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._owners: dict[tuple[str, int], SessionActor] = {}  # by epoch, under every hub so far

    def check(self, worker: SimulatedWorker) -> None:
        config, states = self._config, worker.executor.states
        streamed: dict[str, int] = {}  # chunks, by connection
        for session in worker.process.node.actors.values():
            if type(session) is not SessionActor:
                continue
            stream = session.streamer.stream
            assert len(session.streamer.inbox.mailbox.queue) <= config.input_window
            assert len(stream.unreceived) <= config.buffer_chunks
            if session.role is Role.OWNER:
                owner = self._owners.setdefault((session.id, session.epoch), session)
                assert owner is session, "a session has two owners"
            if stream.backlog_bytes >= BALLAST.nbytes:
                large = (each for each in stream.unreceived if each.backlog_bytes >= BALLAST.nbytes)
                chunks = sum(each.duration_s > 0 for each in large)
                link = session.streamer.connection
                streamed[link] = streamed.get(link, 0) + chunks
                most = config.max_connection_bytes / BALLAST.nbytes + config.max_batch
                assert streamed[link] <= most, "a connection holds too many bytes"
        assert len(states) <= (config.slots or 0), "a worker is over its slots"
        for state in states.values():
            is_own = state["weights"] == worker.model.fingerprint()
            assert is_own or worker.model.accepts(state["weights"]), "a state crossed versions"


def leftovers(home: Cluster) -> list[object]:
    """All that is still held, without the help of a garbage collection."""
    left = [each for x in home.directors for pool in x.pools.values() for each in _left_in(pool)]
    for names in (director.names for director in home.directors):
        left += [*names.commits.by_name, *names.commits.by_session, *names._openings]
        left += [*names.commits._apart, *names._naming]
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
