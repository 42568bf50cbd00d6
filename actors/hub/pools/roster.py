"""What the hub and a host's supervisor tell each other of the workers that it starts."""

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.members import Worker
from tempoact.actors.hub.pools.fleet import LOADING_SILENCE_S, Fleet
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages import cluster
from tempoact.errors import Error


class Roster:
    def __init__(self, pools: Pools, fleet: Fleet, out: Outbox) -> None:
        self.link: str | None = None
        self._pools = pools
        self._fleet = fleet
        self._out = out
        self._published: cluster.Roster | None = None
        self._awaited_since: dict[Worker, float] = {}

    def attach(self, link: str) -> None:
        self.link, self._published = link, None

    def take_child(self, child: cluster.Child) -> None:
        """Keep a worker's place while it starts, and fail it as soon as it has exited."""
        known, is_gone = self._pools.worker(child.worker), child.state == "gone"
        if known and known.incarnation > child.incarnation:
            return  # its successor has joined already
        if known and not known.failure and (is_gone or known.incarnation < child.incarnation):
            self._fleet.fail(known, Error(*child.exit or ("lost", "it was replaced")))
        registry = self._pools.named(child.pool).registry
        if is_gone:
            registry.workers.pop(child.worker, None)
            return
        # Listed in the order in which they were started, whichever has joined first.
        worker = registry.workers.pop(child.worker, None) or Worker(child.worker, child.pool)
        registry.workers[worker.id] = worker
        if worker.incarnation < child.incarnation:
            worker.incarnation, worker.failure = child.incarnation, None
        worker.is_down = child.state == "down"
        if child.draining:
            worker.draining = True
            registry.tell_standing(worker)

    def take_failure(self, failure: cluster.StartFailed) -> None:
        pool = self._pools.named(failure.pool)
        pool.registry.start_failure = Error(failure.code, failure.message)
        for session in [] if pool.registry.workers else list(pool.lifecycle.sessions.values()):
            pool.lifecycle.end(session, "lost", Error("lost", failure.message))

    def tick(self) -> None:
        self._fail_absent()
        if self.link:
            pools = self._pools
            listed = [_list(worker, pools[worker.pool]) for worker in pools.workers()]
            trends = {name: x.demand.trend() for name, x in pools.items()}
            convictions = {name: x.blame.convictions for name, x in pools.items()}
            roster = cluster.Roster(listed, trends, convictions)
            if roster != self._published:
                self._published = roster
                self._out.send(self.link, roster)

    def _fail_absent(self) -> None:
        """A worker that runs and has not joined has no link whose silence would be noticed."""
        now = self._out.now
        absent = (x for x in self._pools.workers() if not (x.link or x.failure or x.is_down))
        self._awaited_since = {each: self._awaited_since.get(each, now) for each in absent}
        for worker, since in self._awaited_since.items():
            if now > since + LOADING_SILENCE_S:
                text = f"it did not join within {LOADING_SILENCE_S:g} s"
                self._fleet.fail(worker, Error("timeout", text))


def _list(worker: Worker, pool: Pool) -> cluster.Listed:
    is_current = bool(worker.ready) and worker.version is pool.registry.current
    # One that has left is still closing its model, and its supervisor will see it exit.
    error = worker.failure
    failure = (error.code, error.message) if error and error.code != "closed" else None
    return cluster.Listed(
        worker.id,
        worker.incarnation,
        worker.state,
        is_current,
        len(worker.sessions),
        failure,
        worker.keeps_drain,
    )
