"""How many chunks of real sizes one hub can pass on, over TCP and with keys."""

import asyncio
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tempoact.bench.scripting import command_process, read_line, thread_cpu_s
from tempoact.sdk.aio import AsyncSession, connect_async
from tempoact.transport import curve

_SESSIONS = 8
_WARM_UP_S, _MEASURED_S = 1.0, 4.0
_LATENT_BYTES = 449_280  # ABot-World's record of a chunk


class _Traffic(NamedTuple):
    model: str
    input_bytes: int
    output_bytes: int
    record_bytes: int = 0


_TRAFFIC = {
    "robot, joint angles": _Traffic("SizedPolicy", 112, 1_400),
    "robot, two JPEG cameras": _Traffic("SizedPolicy", 100_000, 1_400),
    "robot, two raw cameras": _Traffic("SizedPolicy", 1_843_200, 1_400),
    "player, H.264": _Traffic("SizedWorld", 16, 200_000, _LATENT_BYTES),
    "player, raw": _Traffic("SizedWorld", 16, 14_376_960, _LATENT_BYTES),
}


def hub_limit(_: Path) -> dict[str, Any]:
    """The hub's loop and ZeroMQ's I/O are a thread each, so the busier one sets the limit."""
    return {name: asyncio.run(_measure(traffic)) for name, traffic in _TRAFFIC.items()}


async def _measure(traffic: _Traffic) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        worker_key = curve.generate_key(Path(folder), "worker", "worker")
        client_key = curve.generate_key(Path(folder), "client", "client")
        serve = [
            "serve",
            f"--model=tempoact.bench.speed.free_models:{traffic.model}",
            f"--set=model_options.output_bytes={traffic.output_bytes}",
            f"--set=model_options.record_bytes={traffic.record_bytes}",
            *("--workers=0", "--set=isolation=thread", "--bind=127.0.0.1:0", f"--keys={folder}"),
        ]
        hub = cleanup.enter_context(command_process(*serve))
        address = read_line(hub).split()[-1]
        cleanup.enter_context(command_process("worker", f"--join={address}", f"--key={worker_key}"))
        async with connect_async(address, key=client_key) as client:
            sessions = [await client.open() for _ in range(_SESSIONS)]
            value = {"want": "small", "observation": np.ones(traffic.input_bytes, np.uint8)}
            await _step_flat_out(sessions, value, _WARM_UP_S)
            before_s, started_at = thread_cpu_s(hub.pid), time.monotonic()
            chunks = await _step_flat_out(sessions, value, _MEASURED_S)
            elapsed_s = time.monotonic() - started_at
            used_s = [s - before_s.get(thread, 0) for thread, s in thread_cpu_s(hub.pid).items()]
    return {
        "reached_chunks_per_s": chunks / elapsed_s,
        "cpu_s_per_chunk": sum(used_s) / chunks,
        "limit_chunks_per_s": chunks / max(used_s),
    }


async def _step_flat_out(sessions: list[AsyncSession], value: Any, duration_s: float) -> int:
    until = time.monotonic() + duration_s

    async def step(session: AsyncSession) -> int:
        chunks = 0
        while time.monotonic() < until:
            await session.step(value)
            chunks += 1
        return chunks

    return sum(await asyncio.gather(*map(step, sessions)))
