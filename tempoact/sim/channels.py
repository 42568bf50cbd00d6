"""Tensor channels between simulated workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tempoact.sim.world import World

if TYPE_CHECKING:
    from tempoact.sim.worker import SimulatedWorker


@dataclass
class SimulatedChannels:
    """A transfer completes if both ends stay alive and reachable, and else times out.

    As with NCCL, each end starts its part between two jobs of its executor. The restore that
    follows is a job too, and so waits for a call that began during the transfer.
    """

    world: World
    takes_s: float
    timeout_s: float
    backend: str | None = "sim"
    enabled: bool = True  # whether they carry this model's states
    failure_rate: float = 0.0
    offered: dict[str, tuple["SimulatedWorker", list[Any]]] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)  # by either end


class ChannelEnd:
    def __init__(self, channels: SimulatedChannels, worker: "SimulatedWorker") -> None:
        self._channels = channels
        self._worker = worker

    def carries(self, skeleton: str) -> bool:
        return self._channels.enabled

    def send(self, group: str, leaves: list[Any], done: Callable[[str | None], None]) -> None:
        self._channels.offered[group] = (self._worker, leaves)

    def receive(
        self, group: str, sizes: list[int], done: Callable[[list[Any] | str], None]
    ) -> None:
        channels, world, process = self._channels, self._channels.world, self._worker.process
        sender, leaves = channels.offered.pop(group)

        def finish() -> None:
            reachable = not {sender.process.name, process.name} & world.cut
            if (
                sender.process.alive
                and reachable
                and group not in channels.forgotten
                and world.random.random() >= channels.failure_rate
            ):
                # Copied only now, so that a source that moved on too early would show.
                done([np.array(leaf).reshape(-1).view(np.uint8) for leaf in leaves])
            else:
                process.later(world.now + channels.timeout_s, lambda: done("it timed out"))

        process.later(max(world.now, self._worker.executor_free_at) + channels.takes_s, finish)
