"""Workers join, become ready, and leave or fail."""

from msgspec.structs import replace

from tempoact.actors.actor import DRIVER, OBSERVER, Outbox
from tempoact.actors.hub.core.announcements import announce_failure, announce_worker
from tempoact.actors.hub.core.members import Worker
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.versions import Version, mismatch
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages import cluster, local
from tempoact.actors.node import Expect, HangUp
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.link import TICK_S

LOADING_SILENCE_S = 60.0  # loading may hold the GIL for long
_CLOCK_DRIFT_S = 1e-4  # allowed between two reports


class Fleet:
    def __init__(self, pools: Pools, out: Outbox) -> None:
        self.by_link: dict[str, Worker] = {}
        self.by_heartbeat: dict[str, Worker] = {}
        self._pools = pools
        self._out = out

    def join(self, link: str, join: cluster.Join) -> None:
        if join.heartbeat_of is not None:
            self._take_heartbeat(link, self.by_link.get(join.heartbeat_of), join)
            return
        try:
            check_release(f"worker {join.worker}", join.release)
            pool = self._pools.to_join(join.pool)
            _check_limits(join, pool.registry.settings)
        except Error as error:
            announce_failure(join.worker, error.message)
            self._out.send(link, cluster.Failed(*error.args))
            self._out.send(link, HangUp(error.message))
            return
        if join.standing.term > self._pools.term.number:
            self._out.send(DRIVER, local.StartOver(join.standing.term + 1))
            return
        if (worker := self._pools.worker(join.worker)) is None:
            worker = Worker(join.worker, pool.name, join.incarnation)
            pool.registry.workers[worker.id] = worker
        if worker.link or worker.failure or worker.incarnation != join.incarnation:
            self._turn_away(link, join, worker)
            return
        worker.link, worker.join, worker.seniority = link, join, join.standing.seniority
        worker.draining |= join.standing.draining
        self.by_link[link] = worker
        pool.registry.tell_standing(worker)
        self.want_heartbeat(worker)

    def want_heartbeat(self, worker: Worker) -> None:
        """Called as it joins, and when its heartbeat has stopped."""
        assert worker.link is not None
        self._drop_heartbeat(worker)
        self._listen(worker)
        if worker.join and not worker.join.is_thread:
            self._out.send(worker.link, cluster.WantHeartbeat(worker.link))

    def ready(self, worker: Worker, ready: cluster.Ready) -> None:
        assert worker.link is not None and worker.join is not None
        hub = self._registry(worker)
        seniority = worker.seniority or next(hub.term.serials)
        known = (each for each in hub.versions if not mismatch(ready.model, each.model))
        if (version := next(known, None)) is None:
            if not self._may_add_version(worker):
                why = f"{mismatch(ready.model, hub.current.model)}"
                why += "" if worker.incarnation else "; to replace that, join with --upgrade"
                self._out.send(worker.link, cluster.Failed("bad_config", why))
                self.fail(worker, Error("bad_config", why))
                return
            hub.versions.append(version := Version(ready.model, seniority))
            version.costs.note_ready(ready)
        if worker.join.upgrade:
            version.upgraded = max(version.upgraded, seniority)
        version.seniority = min(version.seniority, seniority)
        version.accepts.clear()  # this one may have been told to accept more
        worker.version, worker.ready, worker.seniority = version, ready, seniority
        hub.tell_standing(worker)
        announce_worker(worker, "ready")
        self._listen(worker)
        self._share_allowance()

    def take_stats(self, worker: Worker, stats: cluster.Stats) -> None:
        worker.stats = replace(stats, calls=[])
        # The quickest report so far shows best how the worker's clock differs from ours.
        offset_s = min(worker.clock_offset_s + _CLOCK_DRIFT_S, self._out.now - stats.sent_at)
        worker.clock_offset_s = offset_s
        for call in stats.calls:
            worker.busy_s += call.end - call.start
            worker.batch_sizes[len(call.sessions)] += 1
            worker.modes[call.mode] += 1
        if calls := [
            replace(call, start=call.start + offset_s, end=call.end + offset_s)
            for call in stats.calls
        ]:
            self._out.send(OBSERVER, local.Called(worker.id, calls))

    def fail(self, worker: Worker, error: Error, *, crashed: bool = True) -> None:
        """Fence a worker: nothing that it says from now on is heard."""
        hub = self._registry(worker)
        if worker.version:
            worker.version.has_left = error.code == "closed" or worker.leaving
        if error.code == "closed" or (worker.leaving and not worker.sessions):
            hub.counters["worker_exits"] += 1
            announce_worker(worker, "left")
        else:
            hub.counters["worker_failures"] += 1
            announce_failure(worker.id, error.message)
        if worker.link:
            del self.by_link[worker.link]
            self._out.send(worker.link, HangUp(error.message))
        self._drop_heartbeat(worker)
        worker.link = worker.ready = None
        self._share_allowance()
        crashed = crashed and error.code != "closed"
        self._pools[worker.pool].recovery.lose_worker(worker, error.message, crashed=crashed)
        del hub.workers[worker.id]
        if worker.incarnation:  # its supervisor will send another in its place
            hub.workers[worker.id] = Worker(
                worker.id,
                worker.pool,
                worker.incarnation,
                version=worker.version,
                failure=error,
                draining=worker.keeps_drain,
            )

    def tick(self) -> None:
        for pool in self._pools.values():
            self._forget_versions(pool)
            hub = pool.registry
            for version in (each for each in hub.versions if each is not hub.current):
                hub.accepts(hub.current, version.model.fingerprint)

    def _registry(self, worker: Worker) -> Registry:
        return self._pools[worker.pool].registry

    def _may_add_version(self, worker: Worker) -> bool:
        """A hub that restarts during an upgrade meets both versions again, in either order."""
        assert worker.join is not None
        hub = self._registry(worker)
        own = [each for each in hub.workers.values() if each.incarnation]
        is_first_own = worker in own and not any(each.version for each in own)
        return worker.join.upgrade or not hub.is_ready or bool(worker.seniority) or is_first_own

    def _forget_versions(self, pool: Pool) -> None:
        hub = pool.registry
        if len(hub.versions) > 1:
            used = {hub.current, *(worker.version for worker in hub.workers.values())}
            hub.versions = [
                each
                for each in hub.versions
                if each in used or pool.loads.version_totals(each).admitted.total()
            ]

    def _take_heartbeat(self, link: str, worker: Worker | None, join: cluster.Join) -> None:
        if worker is None or worker.join != replace(join, heartbeat_of=None):
            self._out.send(link, HangUp("its worker has gone"))
            return
        self._drop_heartbeat(worker)
        worker.heartbeat, self.by_heartbeat[link] = link, worker
        self._out.send(link, Expect(self._registry(worker).settings.worker_timeout_s))
        self._listen(worker)

    def _drop_heartbeat(self, worker: Worker) -> None:
        if worker.heartbeat:
            del self.by_heartbeat[worker.heartbeat]
            self._out.send(worker.heartbeat, HangUp("it is no longer needed"))
            worker.heartbeat = None

    def _listen(self, worker: Worker) -> None:
        """A worker that is known to be there may be silent for as long as a call may take."""
        assert worker.link is not None
        settings, is_there = self._registry(worker).settings, _is_there(worker)
        timeout_s: float | None = settings.worker_timeout_s
        if not worker.ready:
            timeout_s = None if is_there else LOADING_SILENCE_S
        elif is_there:
            timeout_s = max(settings.worker_timeout_s, settings.step_timeout_s + 2 * TICK_S)
        self._out.send(worker.link, Expect(timeout_s))

    def _share_allowance(self) -> None:
        ready = [worker for worker in self._pools.workers() if worker.ready]
        for worker in ready:
            hub = self._registry(worker)
            share_bytes = max(1, hub.settings.max_connection_bytes // len(ready))
            hub.tell(worker, cluster.Allowance(share_bytes))

    def _turn_away(self, link: str, join: cluster.Join, holder: Worker) -> None:
        """The holder may be its dead predecessor, so it is refused for good only after a while."""
        why = f"the id {join.worker} is taken by another worker"
        if holder.link and not (holder.ready or _is_there(holder)):
            # It may have died, or left a paused hub, before it could begin a heartbeat.
            self._out.send(holder.link, Expect(self._registry(holder).settings.worker_timeout_s))
        if holder.ready and not join.incarnation:
            now, patience_s = self._out.now, 2 * self._registry(holder).settings.worker_timeout_s
            if now > holder.contested_at + patience_s:
                holder.contested_since = now
            holder.contested_at = now
            if now >= holder.contested_since + patience_s:
                self._out.send(link, cluster.Failed("bad_config", why))
        self._out.send(link, HangUp(why))


def _is_there(worker: Worker) -> bool:
    return bool(worker.heartbeat or (worker.join and worker.join.is_thread))


def _check_limits(join: cluster.Join, settings: Settings) -> None:
    """A worker reads the config once, so it may have an earlier hub's."""
    for key in cluster.SHARED_LIMITS:
        if (its := join.limits.get(key)) != (own := getattr(settings, key)):
            text = f"worker {join.worker} has {key} = {its}, but the hub has {own}"
            raise Error("bad_config", f"{text}; restart it to read the hub's config")


def check_release(who: str, release: str) -> None:
    """What a hub and its workers say to each other changes with every minor release."""
    if release.split(".")[:2] != cluster.RELEASE.split(".")[:2]:
        text = f"{who} runs tempoact {release:.40}, which cannot work with the hub's"
        raise Error("unsupported_version", f"{text} {cluster.RELEASE}")
