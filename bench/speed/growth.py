"""Whether the hub's work for an open, a step or an adoption grows with its sessions."""

import asyncio
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from tempoact.bench.scripting import command_process, cpu_s, read_line
from tempoact.errors import Error
from tempoact.sdk.aio import connect_async

Result = TypeVar("Result")

_FEW, _MANY = 500, 5000
_MOST_GROWTH = 1.5
_ROUNDS = 3
_SAMPLE = 400  # opens, or steps
_AT_ONCE = 50
_TIMEOUT_S = 120.0
_POLL_S = 0.1


def hub_growth(_: Path) -> dict[str, Any]:
    """The CPU time of a real hub's process, with one joined worker and one client."""
    runs = [{n: asyncio.run(_measure(n)) for n in (_FEW, _MANY)} for _ in range(_ROUNDS)]
    figures: dict[str, Any] = {}
    for name in runs[0][_FEW]:
        few_s, many_s = (median(run[n][name] for run in runs) for n in (_FEW, _MANY))
        figures[name] = {
            f"cpu_s_at_{_FEW}": few_s,
            f"cpu_s_at_{_MANY}": many_s,
            "growth": many_s / few_s,
        }
    return figures | {"passed": all(each["growth"] <= _MOST_GROWTH for each in figures.values())}


async def _measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        address = f"ipc://{folder}/hub"
        serve = ["serve", "--model", "tempoact.bench.speed.free_models:Free", "--bind", address]
        for setting in ("workers=0", "isolation=thread", f"max_sessions={count}", "lease_s=60"):
            serve += ["--set", setting]
        hub = cleanup.enter_context(command_process(*serve))
        worker = cleanup.enter_context(command_process("worker", "--join", address))
        async with connect_async(address, timeout=_TIMEOUT_S) as client:
            sessions = await _in_groups([client.open] * (count - _SAMPLE))
            before_s = cpu_s(hub.pid)
            sessions += await _in_groups([client.open] * _SAMPLE)
            open_s = (cpu_s(hub.pid) - before_s) / _SAMPLE

            before_s = cpu_s(hub.pid)
            spread = sessions[:: count // _SAMPLE][:_SAMPLE]
            await _in_groups([partial(each.step, {"want": "small"}) for each in spread])
            step_s = (cpu_s(hub.pid) - before_s) / _SAMPLE

            hub.kill()
            hub.wait()
            epochs = [each.epoch for each in sessions]
            # Both sides wait until the new hub has started, whose cost would hide any growth.
            worker.send_signal(signal.SIGSTOP)
            with client._connection.loop:
                hub = cleanup.enter_context(command_process(*serve))
                read_line(hub)
                before_s = cpu_s(hub.pid)
            worker.send_signal(signal.SIGCONT)
            deadline = time.monotonic() + _TIMEOUT_S
            while any(each.epoch == epoch for each, epoch in zip(sessions, epochs, strict=True)):
                if time.monotonic() > deadline or any(each.close_reason for each in sessions):
                    raise Error("lost", f"the new hub did not adopt all {count} sessions")
                await asyncio.sleep(_POLL_S)
            await sessions[-1].step({"want": "small"})  # behind every session's first report
            adoption_s = (cpu_s(hub.pid) - before_s) / count
    return {"open": open_s, "step": step_s, "adoption": adoption_s}


async def _in_groups(calls: Sequence[Callable[[], Awaitable[Result]]]) -> list[Result]:
    results: list[Result] = []
    for first in range(0, len(calls), _AT_ONCE):
        results += await asyncio.gather(*(call() for call in calls[first : first + _AT_ONCE]))
    return results
