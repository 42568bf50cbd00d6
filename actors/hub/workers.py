"""The director's record of a worker."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tempoact.actors.hub.versions import Version
from tempoact.actors.messages import cluster
from tempoact.errors import Error

if TYPE_CHECKING:
    from tempoact.actors.hub.lifecycle import Session


@dataclass(eq=False)
class Worker:
    """`Fleet` keeps these fields, but for the last five."""

    id: str
    pool: str
    incarnation: int = 0  # its supervisor's number for it, or 0
    link: str | None = None
    heartbeat: str | None = None  # the link that echoes beats even while a step holds the GIL
    join: cluster.Join | None = None
    ready: cluster.Ready | None = None
    version: Version | None = None  # until it is ready, that of its predecessor
    failure: Error | None = None  # that ended this incarnation
    is_down: bool = False  # its supervisor waits to start it again
    seniority: int = 0
    contested_since: float = -math.inf  # another worker has been asking for this id
    contested_at: float = -math.inf
    draining: bool = False  # an operator's drain sets this too
    leaving: bool = False  # it drains itself, and will stop
    stats: cluster.Stats | None = None
    clock_offset_s: float = math.inf
    busy_s: float = 0.0
    batch_sizes: Counter[int] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)

    # By `Lifecycle`.
    sessions: dict[str, "Session"] = field(default_factory=dict)  # owned or arriving
    handoff: "Session | None" = None  # one at a time, which bounds the memory for arriving states
    last_released: str = ""  # a session that it may still be closing
    # By `Lateness`.
    deadline_misses: int = 0
    # By `Adoption`.
    claims: int = 0  # slots held by sessions that wait for their clients

    @property
    def capacity(self) -> float:
        return self.stats.capacity if self.stats else 1.0

    @property
    def state(self) -> cluster.WorkerState:
        if self.ready is None:
            return "down" if self.failure or self.is_down else "loading"
        if self.draining:
            return "draining" if self.sessions or self.claims else "drained"
        return "ready"

    @property
    def in_service(self) -> bool:
        return self.ready is not None and not self.draining
