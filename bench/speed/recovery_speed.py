"""What a large handoff costs other sessions, and how soon streams return after a crash.

python -P -m tempoact.bench.recovery_speed --out FOLDER

Both are measured where a viewer would see them: in the frames that a client plays.
"""

import argparse
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import tempoact
from tempoact.bench.scripting import print_table, status_of, time_handoff, wait_for, write_json
from tempoact.config import load_config
from tempoact.kernels.abot.model import AbotWorld, State
from tempoact.kernels.model import Tree

SESSIONS = 8
RECOVERY_TARGET_S = 2.0
LATE_FRAMES = 0.25  # the slack that the trace benchmark allows too

_TIMEOUT_S = 120.0
_PATHS = {"gloo": "tensors", "zeromq": "arrays"}  # a state without tensors goes through the hub

Row = dict[str, Any]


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


class ShownFrame(NamedTuple):
    at: float
    offset: int
    epoch: int


class Viewer:
    """Streams one session, and notes when each frame is played."""

    def __init__(self, client: tempoact.Client, seed: int, init: Tree = None) -> None:
        self.session = client.open(init, seed=seed)
        self.shown: list[ShownFrame] = []
        self.session.send({"keys": "W"})
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def chunk_delays_s(self, since: float) -> list[float]:
        """How long the picture stood still before each chunk, beyond one frame's time."""
        return [
            max(0.0, after.at - before.at - 1 / self.session.rate)
            for before, after in pairwise(self.shown[:])
            if after.at >= since and after.offset == 0
        ]

    def first_frame_after(self, epoch: int) -> float | None:
        return next((each.at for each in self.shown[:] if each.epoch > epoch), None)

    def close(self) -> None:
        self.session.close()
        self._thread.join()

    def _watch(self) -> None:
        for frame in self.session.frames():
            self.shown.append(
                ShownFrame(time.monotonic(), frame.offset, frame.chunk._message.epoch)
            )


def measure_handoffs(padding_bytes: int, rounds: int) -> list[Row]:
    model = "tempoact.bench.speed.recovery_speed:PaddedWorld"
    with (
        tempoact.serve("demo", model=model, workers=2, isolation="process") as runtime,
        tempoact.connect(runtime.address, timeout=_TIMEOUT_S) as client,
    ):
        others = []
        for seed in range(SESSIONS):
            others.append(Viewer(client, seed))
            time.sleep(_chunk_s(others[0]) / SESSIONS)  # so that some deadline is always near
        rows = []
        for path, form in _PATHS.items():
            padded = Viewer(client, 0, {"padding_bytes": padding_bytes, "form": form})
            rows.append(_move_back_and_forth(client, padded, others, rounds))
            if rows[-1]["path"] != path:
                raise RuntimeError(f"the state went over {rows[-1]['path']}, not {path}")
            padded.close()
        for viewer in others:
            viewer.close()
    return rows


def _move_back_and_forth(
    client: tempoact.Client, padded: Viewer, others: list[Viewer], rounds: int
) -> Row:
    session, chunk_s = padded.session, _chunk_s(padded)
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


def measure_recoveries(rounds: int, **overrides: Any) -> list[Row]:
    """Each crash comes at the worst moment: just before the snapshots, with the most to replay."""
    longest_journal = load_config("demo", overrides).snapshot_every_chunks - 1
    with (
        tempoact.serve("demo", workers=2, isolation="process", **overrides) as runtime,
        tempoact.connect(runtime.address, timeout=_TIMEOUT_S) as client,
    ):
        return [_crash(client, longest_journal) for _ in range(rounds)]


def _crash(client: tempoact.Client, journal_chunks: int) -> Row:
    wait_for("workers", lambda: all(w["state"] == "ready" for w in client.status()["workers"]))
    viewers = [Viewer(client, seed) for seed in range(SESSIONS)]
    for viewer in viewers:
        client.migrate(viewer.session.id, "w0")  # which also keeps it there
    wait_for("long journals", lambda: min(_journal_lengths(client)) >= journal_chunks)
    replays = sum(_journal_lengths(client))
    epochs = {viewer: viewer.session.epoch for viewer in viewers}
    pid = status_of(client, "workers", "w0")["pid"]
    killed_at = time.monotonic()
    os.kill(pid, signal.SIGKILL)
    wait_for("frames", lambda: all(each.first_frame_after(epochs[each]) for each in viewers))
    back_at = max(each.first_frame_after(epochs[each]) or 0 for each in viewers)
    row = {
        "sessions": sum(each["recoveries"] for each in client.status()["sessions"]),
        "replayed_chunks": replays,
        "streaming_again_s": back_at - killed_at,
        "worst_freeze_s": max(max(viewer.chunk_delays_s(killed_at)) for viewer in viewers),
    }
    for viewer in viewers:
        viewer.close()
    return row


def _journal_lengths(client: tempoact.Client) -> list[int]:
    sessions = client.status()["sessions"]
    return [each["next_index"] - (each["snapshot_index"] or 0) for each in sessions]


def _chunk_s(viewer: Viewer) -> float:
    return viewer.session.chunk_items / viewer.session.rate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Time handoffs and crash recovery.")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="FOLDER")
    parser.add_argument("--megabytes", type=int, default=256, help="of the state that is moved")
    parser.add_argument("--handoffs", type=int, default=8, help="over each path")
    parser.add_argument("--crashes", type=int, default=3)
    args = parser.parse_args(argv)
    if min(args.megabytes, args.handoffs, args.crashes) < 1:
        parser.error("--megabytes, --handoffs and --crashes must be positive")

    print(f"Handoffs of a {args.megabytes} MB state, beside {SESSIONS} demo streams:", flush=True)
    handoffs = measure_handoffs(args.megabytes * 2**20, args.handoffs)
    print_table(handoffs)
    print(f"\nSIGKILL of a worker with {SESSIONS} demo streams:", flush=True)
    recoveries = measure_recoveries(args.crashes)
    print_table(recoveries)

    slowest_s = max(row["streaming_again_s"] for row in recoveries)
    targets = {
        "no other session is late": not any(row["others_late"] for row in handoffs),
        f"streaming again within {RECOVERY_TARGET_S:g} s": slowest_s <= RECOVERY_TARGET_S,
    }
    for target, met in targets.items():
        print(f"{target}: {'met' if met else 'MISSED'}")
    report = {
        "cores": os.cpu_count(),
        "state_bytes": args.megabytes * 2**20,
        "handoffs": handoffs,
        "recoveries": recoveries,
        "targets": targets,
    }
    write_json(args.out / "recovery.json", report)
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
