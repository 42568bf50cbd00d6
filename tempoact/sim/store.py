"""The real store's SQL on a database in memory, behind a way that delays, fails and forgets."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tempoact.actors.actor import DIRECTOR, STORE
from tempoact.actors.messages.store import Answer, Ask, Request
from tempoact.sim.world import Event, Process, World
from tempoact.store.store import answer_from, in_memory
from tempoact.store.tables import Tables
from tempoact.transport.wire.codec import Message


class SimulatedStore:
    def __init__(self, world: World) -> None:
        self.delay_s = 0.001  # the most that a request, or its answer, is on its way
        self.failure_rate = 0.0
        self.clock_ahead_s = 0.0
        self.down_until = -math.inf  # it refuses every request
        self.stalled_until = -math.inf  # it answers none
        # Called with each request that is done, and its result, whether or not the hub hears.
        self.tap: Callable[[Process[Any], Request[Any], Any], None] = lambda *_: None
        self._world = world
        self._tables: Tables | None = None
        self._free_at: dict[Process[Any], float] = {}
        self._missed = defaultdict[Process[Any], list[Event]](list)

    @property
    def tables(self) -> Tables:
        self._tables = self._tables or in_memory(lambda: self._world.now + self.clock_ahead_s)
        return self._tables

    def ask(self, hub: Process[Any], ask: Message) -> None:
        """A hub's requests are served in order, and even after that hub has died."""
        assert isinstance(ask, Ask)
        at = max(self._world.now + self._draw_delay_s(), self._free_at.get(hub, 0.0))
        self._free_at[hub] = at = max(at, self.stalled_until)
        self._world.at(at, lambda: self._serve(hub, ask))

    def revive(self, hub: Process[Any]) -> None:
        """It was only thought dead, so its store's thread goes on where it was."""
        for event in self._missed.pop(hub, ()):
            hub.later(self._world.now, event)

    def _draw_delay_s(self) -> float:
        return self._world.random.uniform(0, self.delay_s)

    def _serve(self, hub: Process[Any], ask: Ask) -> None:
        world, answer = self._world, Answer(ask.number, None, "store_failed", "the store is down")
        if not hub.is_reachable and world.random.random() < 0.5:  # it has stopped before sending
            self._on_hub(hub, world.now, lambda: self.ask(hub, ask))
            return
        fails = world.random.random() < self.failure_rate
        # A failure may come before the commit, or only keep the hub from hearing of it.
        if world.now >= self.down_until and not (fails and world.random.random() < 0.5):
            result = answer_from(self.tables, ask)
            answer = answer if fails else result
            if result.code is None:
                self.tap(hub, ask.request, result.result)
        at = world.now + self._draw_delay_s()
        self._on_hub(hub, at, lambda: hub.node.tell(DIRECTOR, answer, STORE))

    def _on_hub(self, hub: Process[Any], at: float, event: Event) -> None:
        hub.later(at, event)
        self._world.at(at, lambda: None if hub.alive else self._missed[hub].append(event))
