"""What a large handoff costs other demo streams, and how soon they return after a crash."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tempoact
from tempoact.bench.scripting import ready_workers, served, status_of, time_handoff, wait_for
from tempoact.bench.speed.viewer import LATE_FRAMES, Row, Viewer, kill, watching
from tempoact.config import load_config
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.model import Tree
from tempoact.kernels.wan.model import State

SESSIONS = 8
WALKING = {"keys": "W"}

_SETTLING_S = 3.0  # a hub that dies sooner after its start is restarted more slowly
_PATHS = {"gloo": "tensors", "zeromq": "arrays"}  # a state without tensors goes through the hub


class PaddedWorld(AbotWorld):
    """The demo, whose state can be padded to any size, and exported as NumPy arrays."""

    def __init__(self) -> None:
        super().__init__(**load_config("demo").model_options)
        self._extra: dict[int, Tree] = {}  # by slot

    def open(self, init: Tree, seed: int) -> State:
        if not init or "padding_bytes" not in init:
            return super().open(init, seed)
        state = super().open(None, seed)
        padding = np.full(init["padding_bytes"], 1, np.uint8)
        self._extra[state.slot] = {"form": init["form"], "padding": padding}
        return state

    def export(self, state: State) -> Tree:
        world, extra = super().export(state), self._extra.get(state.slot)
        if extra and extra["form"] == "arrays":
            world = _convert(world, torch.Tensor, torch.Tensor.numpy)
        return {"world": world, "extra": extra}

    def restore(self, exported: Tree) -> State:
        state = super().restore(_convert(exported["world"], np.ndarray, torch.from_numpy))
        self._extra[state.slot] = exported["extra"]
        return state

    def close(self, state: State) -> None:
        self._extra.pop(state.slot, None)
        super().close(state)


def _convert(tree: Tree, kind: type, function: Callable[[Any], Any]) -> Tree:
    if isinstance(tree, dict):
        return {key: _convert(value, kind, function) for key, value in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


def measure_handoffs(padding_bytes: int, rounds: int) -> list[Row]:
    with (
        served("demo", model=PaddedWorld, workers=2) as (_, client),
        watching(client, SESSIONS, WALKING) as others,
    ):
        rows = []
        for path, form in _PATHS.items():
            padded = Viewer(client.open({"padding_bytes": padding_bytes, "form": form}), WALKING)
            rows.append(_move_back_and_forth(client, padded, others, rounds))
            if rows[-1]["path"] != path:
                raise RuntimeError(f"the state went over {rows[-1]['path']}, not {path}")
            padded.close()
    return rows


def _move_back_and_forth(
    client: tempoact.Client, padded: Viewer, others: list[Viewer], rounds: int
) -> Row:
    session, chunk_s = padded.session, padded.chunk_s
    time.sleep(2 * chunk_s)
    since, times_s = time.monotonic(), []
    for _ in range(rounds):
        times_s.append(time_handoff(client, session))
        time.sleep(0.6 * chunk_s)
    time.sleep(chunk_s)
    delays_s = [delay_s for viewer in others for delay_s in viewer.chunk_delays_s(since)]
    return {
        "path": status_of(client, "sessions", session.id)["handoff_path"],
        "handoffs": rounds,
        "median_s": statistics.median(times_s),
        "others_chunks": len(delays_s),
        "others_late": sum(delay_s > LATE_FRAMES / session.rate for delay_s in delays_s),
        "others_worst_delay_s": max(delays_s),
        "own_worst_delay_s": max(padded.chunk_delays_s(since)),
    }


def measure_recoveries(rounds: int) -> list[Row]:
    with served("demo", workers=2) as (_, client):
        return [_crash(client) for _ in range(rounds)]


def _crash(client: tempoact.Client) -> Row:
    """It comes at the worst moment: just before the snapshots, with the most to replay."""
    longest_journal = load_config("demo").snapshot_every_chunks - 1
    wait_for("workers", lambda: len(ready_workers(client)) == 2)
    with watching(client, SESSIONS, WALKING, in_step=True) as viewers:
        for viewer in viewers:
            client.migrate(viewer.session.id, "w0")  # which also keeps it there
        wait_for("long journals", lambda: min(_journal_lengths(client)) >= longest_journal)
        replays = sum(_journal_lengths(client))
        killed_at, again_s = kill(ready_workers(client)["w0"], viewers)
        return {
            "sessions": sum(each["recoveries"] for each in client.status()["sessions"]),
            "replayed_chunks": replays,
            "streaming_again_s": max(again_s),
            "worst_freeze_s": max(max(viewer.chunk_delays_s(killed_at)) for viewer in viewers),
        }


def measure_hub_restarts(rounds: int) -> list[Row]:
    with served("demo") as (runtime, client), watching(client, SESSIONS, WALKING) as viewers:
        return [_kill_hub(runtime, client, viewers) for _ in range(rounds)]


def _kill_hub(runtime: tempoact.Runtime, client: tempoact.Client, viewers: list[Viewer]) -> Row:
    time.sleep(_SETTLING_S)
    killed_at, _ = kill(runtime._hub_pid, viewers)
    time.sleep(2 * viewers[0].chunk_s)  # the next chunks could be late too
    return {
        "adopted": client.status()["counters"]["adopted"],
        "worst_freeze_s": max(max(viewer.chunk_delays_s(killed_at)) for viewer in viewers),
    }


def _journal_lengths(client: tempoact.Client) -> list[int]:
    sessions = client.status()["sessions"]
    return [each["next_index"] - (each["snapshot_index"] or 0) for each in sessions]
