"""The loads, and tempoact under them. As a script, it takes a turn for each line that it reads."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tempoact

CLIENTS, MAX_BATCH, ROWS = 64, 32, 256
_JOINTS = {"joints": np.linspace(-1, 1, 24, dtype=np.float32)}
_CAMERAS = np.random.default_rng(0).integers(256, size=(3, 448, 448, 3), dtype=np.uint8)
INPUTS: dict[str, dict[str, np.ndarray]] = {
    "small": _JOINTS,
    "images": _JOINTS | {f"camera{number}": each for number, each in enumerate(_CAMERAS)},
}
_ACTIONS = np.ones((12, 7), np.float32)


class Free(tempoact.Model):
    """Like each peer's model, it says how many bytes it got, and does nothing else."""

    rate = 12
    chunk_items = 12
    example_inputs = (_JOINTS,)

    def open(self, init: Any, seed: int) -> Any:
        return {"seed": seed}

    def step(self, states: list[Any], inputs: list[Any]) -> Sequence[tuple[Any, dict[str, Any]]]:
        sizes = [sum(each.nbytes for each in value.values()) for value in inputs]
        pairs = zip(states, sizes, strict=True)
        return [(state, {"actions": _ACTIONS, "got": size}) for state, size in pairs]


class FreePolicy(Free):
    """Like the peers, it keeps nothing for a recovery."""

    recovery = "reopen"


def check_reply(reply: dict[str, Any], value: dict[str, np.ndarray]) -> None:
    sent = sum(each.nbytes for each in value.values())
    if reply["got"] != sent or not np.array_equal(reply["actions"], _ACTIONS):
        raise RuntimeError(f"a wrong reply to {sent} bytes: {reply!r:.200}")


def time_calls(call: Callable[[Any], Any], value: Any, turn_s: float) -> list[float]:
    """The seconds of each call, after one that wakes the server."""
    call(value)
    times_s: list[float] = []
    until = time.perf_counter() + turn_s
    while (started_at := time.perf_counter()) < until or not times_s:
        call(value)
        times_s.append(time.perf_counter() - started_at)
    return times_s


def median_ms(call: Callable[[Any], Any], load: str, turn_s: float) -> float:
    check_reply(call(INPUTS[load]), INPUTS[load])
    return 1000 * statistics.median(time_calls(call, INPUTS[load], turn_s))


async def _calls_per_s(address: str, turn_s: float) -> float:
    async def keep_calling(session: Any) -> int:
        calls, reply = 0, None
        while time.perf_counter() < started_at + turn_s or reply is None:
            calls, reply = calls + 1, (await session.step(_JOINTS)).data
        replies.append(reply)
        return calls

    replies: list[dict[str, Any]] = []
    async with tempoact.connect_async(address) as client:
        sessions = await asyncio.gather(*(client.open() for _ in range(CLIENTS)))
        await asyncio.gather(*(each.step(_JOINTS) for each in sessions))
        started_at = time.perf_counter()
        calls = sum(await asyncio.gather(*map(keep_calling, sessions)))
        elapsed_s = time.perf_counter() - started_at
    for reply in replies:
        check_reply(reply, _JOINTS)
    return calls / elapsed_s


def _rows_per_s(client: tempoact.Client, turn_s: float) -> float:
    with client.open_vector(ROWS) as vector:
        value = {"joints": np.tile(_JOINTS["joints"], (ROWS, 1))}
        check_reply({key: each[-1] for key, each in vector.step(value).data.items()}, _JOINTS)
        return ROWS / statistics.mean(time_calls(lambda x: vector.step(x).data, value, turn_s))


def _take_turn(address: str, client: tempoact.Client, load: str, turn_s: float) -> float:
    if load == "many":
        return asyncio.run(_calls_per_s(address, turn_s))
    if load == "vector":
        return _rows_per_s(client, turn_s)
    with client.open() as session:
        return median_ms(lambda value: session.step(value).data, load, turn_s)


def main(way: str) -> None:
    isolation = "thread" if way == "threads" else "process"
    limits: dict[str, Any] = {"max_batch": MAX_BATCH, "max_sessions": ROWS}
    model = "ours:FreePolicy" if way == "no-journal" else "ours:Free"
    with tempoact.serve(model=model, isolation=isolation, **limits) as runtime:
        # By another name, the address is not recognised as this process's own server.
        address = runtime.address.replace("127.0.0.1", "localhost" if way == "TCP" else "127.0.0.1")
        with tempoact.connect(address) as client:
            print("ready", flush=True)
            for line in sys.stdin:
                print(json.dumps(_take_turn(address, client, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
