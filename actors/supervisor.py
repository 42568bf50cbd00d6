"""The supervisor starts, restarts and scales the workers of one host. It outlives the hub.

Its workers join the hub like any others. It tells the hub of their exits, so that recovery need not
wait for a silence, and hears from the hub which of them have hung and whether a pool needs more.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

from tempoact.actors.actor import DRIVER, HUB, Actor
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.node import LinkUp
from tempoact.actors.settings import Settings, first_workers
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 30.0
_HEALTHY_AFTER_S = 2.0  # what served this long did not fail for the same reason again


@dataclass
class Backoff:
    failures_in_a_row: int = 0

    def next_s(self, served_s: float) -> float:
        """How long to wait before restarting what has just failed."""
        is_healthy = served_s >= _HEALTHY_AFTER_S
        self.failures_in_a_row = 0 if is_healthy else min(self.failures_in_a_row + 1, 20)
        return min(_FIRST_BACKOFF_S * 2.0**self.failures_in_a_row, _LONGEST_BACKOFF_S)


@dataclass
class _Child:
    id: str
    pool: str
    incarnation: int
    backoff: Backoff
    restart_at: float = math.inf
    ready_at: float = math.inf
    draining: bool = False
    retiring: bool = False  # it is stopped once it has been drained
    is_met: bool = False  # the present hub has listed it as loaded, and so knows of its drain


class Supervisor(Actor):
    def __init__(self, pools: Mapping[str, Settings], *, has_threads: bool = False) -> None:
        super().__init__()
        self._pools = pools
        self._has_threads = has_threads
        self._children: dict[str, _Child] = {}
        self._incarnations = count(1)
        self._unstarted = [name for name, each in pools.items() for _ in range(first_workers(each))]
        self._first_workers = len(self._unstarted)
        self._start_failures: dict[str, cluster.StartFailed] = {}
        self._roster = cluster.Roster([], {}, {})
        self._trends = dict.fromkeys(pools, (0, 0.0))  # the change that is wanted, and since when

    def receive(self, message: Message, sender: str) -> None:
        match message:
            case LinkUp():
                self._roster = cluster.Roster([], {}, {})
                self.out.send(HUB, cluster.Supervise())
                for child in self._children.values():
                    child.is_met = False
                    self._report(child)
                for failure in self._start_failures.values():
                    self.out.send(HUB, failure)
                while self._unstarted:
                    self._add(self._unstarted.pop(0))
            case local.WorkerExited(worker, incarnation, cause, code):
                if (exited := self._running(worker, incarnation)) is not None:
                    self._replace(exited, Error(code, cause))
            case cluster.Roster():
                earlier, self._roster = self._roster, message
                for listed in message.workers:
                    self._follow(listed)
                for pool, convictions in message.convictions.items():
                    if convictions > earlier.convictions.get(pool, 0):
                        self._forgive(pool)
            case client.Reply(code=code) if code:  # its sessions found no other place
                for child in self._children.values():
                    child.retiring &= child.incarnation != message.request
        for child in self._children.values():
            if self.out.now >= child.restart_at:
                self._start(child)
        scale_at = [self._scale(name) for name in self._pools]
        self.out.wake_at(min(scale_at + [each.restart_at for each in self._children.values()]))

    def _follow(self, listed: cluster.Listed) -> None:
        if (child := self._running(listed.worker, listed.incarnation)) is None:
            return
        if listed.failure:
            self._replace(child, Error(*listed.failure))
        elif listed.state in ("ready", "draining", "drained"):
            child.ready_at, child.draining = min(child.ready_at, self.out.now), listed.draining
            if child.retiring and listed.state == "drained":
                self._replace(child, Error("closed", "it is no longer needed"))
            elif child.retiring and not child.is_met:  # the hub that was asked has gone
                self._retire(child)
            child.is_met = True

    def _forgive(self, pool: str) -> None:
        """A session was at fault, and has ended. The others must not wait for its sake."""
        for child in self._children.values():
            if child.pool == pool:
                child.backoff = Backoff()
                if child.restart_at < math.inf:
                    child.restart_at = min(child.restart_at, self.out.now + _FIRST_BACKOFF_S)

    def _replace(self, child: _Child, error: Error) -> None:
        """It has exited, or the hub has given it up, in which case it may be stopped or stuck."""
        self.out.send(DRIVER, local.StopWorker(child.id))
        # A thread's successor would find the same process, such as one with a dead CUDA context.
        is_hopeless = self._has_threads and error.code == "bad_config"
        is_first = child.incarnation <= self._first_workers and child.ready_at == math.inf
        if child.retiring or is_hopeless:
            del self._children[child.id]
        else:
            child.restart_at = self.out.now + child.backoff.next_s(self.out.now - child.ready_at)
            child.incarnation, child.ready_at = next(self._incarnations), math.inf
        self._report(child, error)
        if is_first or is_hopeless:
            verb = "could not start" if is_first else "cannot be replaced"
            text = f"worker {child.id} {verb}: {error.message}"
            failure = cluster.StartFailed(child.pool, error.code, text)
            self.out.send(HUB, self._start_failures.setdefault(child.pool, failure))

    def _scale(self, pool: str) -> float:
        """Make a change that has been wanted for long enough. Return when to look again."""
        settings, now = self._pools[pool], self.out.now
        own = self._listed(pool)
        change = self._roster.trends.get(pool, 0) if own is not None else 0
        serving = [each for each in own or () if each.state == "ready"]
        may_grow = len(own or ()) < (settings.max_workers or settings.workers)
        may_shrink = len(serving) > (settings.min_workers or settings.workers)
        change *= may_grow if change > 0 else may_shrink
        if change != self._trends[pool][0]:
            self._trends[pool] = change, now
        if not change:
            return math.inf
        wait_s = settings.scale_up_after_s if change > 0 else settings.scale_down_after_s
        if now < (due_at := self._trends[pool][1] + wait_s):
            return due_at
        self._trends[pool] = 0, now
        if change > 0:
            self._add(pool)
        else:
            self._retire(self._children[min(reversed(serving), key=lambda x: x.sessions).worker])
        return math.inf

    def _retire(self, child: _Child) -> None:
        child.retiring = True
        self.out.send(HUB, client.Drain(child.incarnation, child.id))

    def _listed(self, pool: str) -> list[cluster.Listed] | None:
        """Its workers in that pool, unless a change is under way or their version is replaced."""
        rows = {(each.worker, each.incarnation): each for each in self._roster.workers}
        own = [each for each in self._children.values() if each.pool == pool]
        listed = [rows.get((each.id, each.incarnation)) for each in own if not each.retiring]
        settled = [each for each in listed if each and each.is_current]
        return settled if len(settled) == len(own) else None

    def _running(self, worker_id: str, incarnation: int) -> _Child | None:
        child = self._children.get(worker_id)
        return child if child and child.incarnation == incarnation else None

    def _add(self, pool: str) -> None:
        taken = {*self._children, *(each.worker for each in self._roster.workers)}
        name = next(name for number in count() if (name := f"w{number}") not in taken)
        self._children[name] = _Child(name, pool, next(self._incarnations), Backoff())
        self._start(self._children[name])

    def _start(self, child: _Child) -> None:
        child.restart_at = math.inf
        self._report(child)
        self.out.send(DRIVER, local.StartWorker(child.id, child.incarnation, child.pool))

    def _report(self, child: _Child, exit: Error | None = None) -> None:
        state: cluster.ChildState = "started" if child.restart_at == math.inf else "down"
        state = state if child.id in self._children else "gone"
        ended = (exit.code, exit.message) if exit else None
        draining = child.draining and child.ready_at == math.inf and not child.is_met
        self.out.send(
            HUB, cluster.Child(child.id, child.pool, child.incarnation, state, ended, draining)
        )
