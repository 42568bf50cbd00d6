"""Small lock-step calls. Named and unnamed sessions take turns on one hub."""

import asyncio
import time
from dataclasses import dataclass, field
from statistics import median

from tempoact.bench.cluster import PATIENCE_S, Cluster, new_store
from tempoact.bench.scripting import cpu_s, name_of
from tempoact.bench.speed.free_models import Free
from tempoact.bench.speed.viewer import Row
from tempoact.sdk.aio import AsyncSession, connect_async

MANY = 64

_TURN_S = 0.5


@dataclass
class _Side:
    sessions: list[AsyncSession]
    calls_s: list[float] = field(default_factory=list)
    elapsed_s: float = 0.0
    hub_cpu_s: float = 0.0


def measure_calls(kind: str, turns: int) -> list[Row]:
    with (
        new_store(kind) as (store, _),
        Cluster(store, f"--model={name_of(Free)}", max_sessions=2 * MANY) as cluster,
    ):
        cluster.start_all()
        return [{"store": kind} | asyncio.run(_compare(cluster, n, turns)) for n in (1, MANY)]


async def _compare(cluster: Cluster, count: int, turns: int) -> Row:
    hub_pid = cluster.processes["hub0"].pid
    async with connect_async(cluster.addresses, timeout=PATIENCE_S) as client:
        unnamed = _Side([await client.open() for _ in range(count)])
        named = _Side([await client.open(name=f"{n} of {count}") for n in range(count)])
        for side in (unnamed, named):
            await _take_turn(_Side(side.sessions), hub_pid)  # to warm up
        for side in (unnamed, named) * turns:
            await _take_turn(side, hub_pid)
    row: Row = {"sessions": count}
    for name, side in (("unnamed", unnamed), ("named", named)):
        row[f"{name}_ms"] = 1000 * median(side.calls_s)
        row[f"{name}_per_s"] = len(side.calls_s) / side.elapsed_s
        row[f"{name}_hub_cpu_ms"] = 1000 * side.hub_cpu_s / len(side.calls_s)
    return row


async def _take_turn(side: _Side, hub_pid: int) -> None:
    async def step_flat_out(session: AsyncSession) -> None:
        while (called_at := time.perf_counter()) < started_at + _TURN_S:
            await session.step({"want": "small"})
            side.calls_s.append(time.perf_counter() - called_at)

    before_s, started_at = cpu_s(hub_pid), time.perf_counter()
    await asyncio.gather(*map(step_flat_out, side.sessions))
    side.elapsed_s += time.perf_counter() - started_at
    side.hub_cpu_s += cpu_s(hub_pid) - before_s
