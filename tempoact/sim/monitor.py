"""The invariants that no client can see, checked from inside a simulated cluster."""

from collections import Counter

from tempoact.actors.actor import BATCHER, HOST, Effect, Send, Wake
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.registry import Registry
from tempoact.actors.messages import client
from tempoact.actors.policies.builtin import BUILTIN
from tempoact.actors.worker.session import Session
from tempoact.config import Config
from tempoact.sim.cluster import Cluster, SimulatedWorker
from tempoact.sim.hash_chain import BALLAST
from tempoact.transport.wire.codec import Message


class WatchedDirector(Director):
    def __init__(self, config: Config) -> None:
        super().__init__(config, BUILTIN[config.policy]())
        self._newest_ids: dict[str, int] = {}  # of the inputs that have reached the hub
        self._least_ids: dict[str, int] = {}  # that a new owner may stream with
        self._steps: set[tuple[str, int]] = set()
        self._refusals: set[tuple[str, int]] = set()

    def handle(self, message: Message, sender: str, now: float) -> list[Effect]:
        hub = self.registry
        if isinstance(message, client.Input):
            session = hub.by_link.get(sender, {}).get(message.session)
            if session:
                self._newest_ids[session.id] = max(message.id, self._newest_ids.get(session.id, 0))
            if message.mode == "step":
                self._steps.add((message.session, message.id))
        effects = super().handle(message, sender, now)
        assert "internal_errors" not in hub.counters, "the director met an exception"
        for effect in effects:
            if isinstance(effect, Send):
                self._check_freshness(effect.message)
        if isinstance(message, Wake):
            _check_records(hub)
        return effects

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


def _check_records(hub: Registry) -> None:
    assert len(hub.queued) <= hub.settings.admission_queue
    assert all(hub.has(each) for subset in hub.subsets() for each in subset.values()), (
        "the hub keeps a session that has ended"
    )
    for session in hub.sessions.values():
        assert session.standing == hub.standing(session), "a running total is out of date"
        assert session.journal.nbytes <= hub.settings.journal_bytes
        assert len(session.credit) <= hub.settings.input_window


class WorkerMonitor:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._owners: dict[tuple[str, int], Session] = {}  # by epoch, under every hub so far

    def check(self, worker: SimulatedWorker) -> None:
        config, streamed = self._config, Counter[str]()
        for session in worker.process.node.actors.values():
            if type(session) is not Session:
                continue
            stream = session._stream
            assert len(session._mailbox.queue) <= config.input_window
            assert len(stream._unreceived) <= config.buffer_chunks
            if session.role == "serving":
                owner = self._owners.setdefault((session.id, session.epoch), session)
                assert owner is session, "a session has two owners"
            if stream.backlog_bytes >= BALLAST.nbytes:
                streamed[session._connection] += sum(s.duration_s > 0 for s in stream._unreceived)
        most = config.max_connection_bytes / BALLAST.nbytes + config.max_batch
        assert max(streamed.values(), default=0) <= most, "a connection holds too many bytes"
        assert len(worker.executor.states) <= (config.slots or 0), "a worker is over its slots"


def leftovers(cluster: Cluster) -> list[object]:
    """All that is still held, without the help of a garbage collection."""
    hub = cluster.director.registry
    left: list[object] = [*hub.sessions, *hub.by_link]
    left += [name for subset in hub.subsets() for name in subset]
    if hub.snapshot_bytes or hub.admitted_units:
        left.append(f"{hub.snapshot_bytes} bytes of snapshots, {hub.admitted_units} units")
    for record in hub.workers.values():
        if record.sessions or record.claims or record.handoff or record.hosted or record.at_rest:
            left.append(record.id)
    for worker in cluster.workers.values():
        if worker.process.alive:
            left += worker.process.node.actors.keys() - {HOST, BATCHER}
            left += worker.executor.states
    return left
