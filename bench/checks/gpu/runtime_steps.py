"""The steps of `make gpu-check` that start a server. `overrides` are laid over the config."""

import hashlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tempoact.bench.checks.gpu.runner import Findings, expect
from tempoact.bench.profiling import measure_profile, pair_shares_a_gpu
from tempoact.bench.run import Run, perform, record
from tempoact.bench.scripting import status_of, time_handoff, wait_for
from tempoact.bench.traces.generate import generate_trace
from tempoact.config import Config, load_config, merge
from tempoact.errors import Error
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.preflight import footprint
from tempoact.runtime.fitting import count_batch
from tempoact.runtime.importing import build_model
from tempoact.runtime.serving import start
from tempoact.sdk.blocking import Client, Session, connect

CONFIG = "abot-h100-fp8"
LOAD = 0.9  # the share of the device's time that the trace asks for
MOST_STALL_RATIO = 0.01

_CHUNKS = 10
_MOVE_BEFORE = (1, 7)  # with the window almost empty, and after it has wrapped
_SNAPSHOT_AFTER = 7
_KILL_BEFORE = 8  # so that recovery both restores and replays
_CHUNK_PLAYS_MS = 1000
_CONTEXT_BYTES = 10**9  # about what CUDA and its libraries take in each process
_TIMEOUT_S = 3600.0  # the runner has the time limit
_SHOWN = ("admitted", "frames_made", "active_fps", "stall_ratio", "action_p50_s", "graph_fallbacks")

Disruption = Callable[[Client, Session], Findings]


def handoff(overrides: dict[str, Any]) -> Iterator[Findings]:
    """Move a session, then kill its worker. Workers on one GPU move it by records, not NCCL."""
    pair = {"workers": 2, "max_batch": 1, "max_sessions": 1}
    snapshots = {"snapshot_every_chunks": _SNAPSHOT_AFTER, "snapshot_bytes_per_s": 1e10}
    exact = merge(overrides, {"model_options": {"recovery": "replay"}})
    try:
        runtime = start(_config(exact | pair | snapshots))
    except Error as error:
        yield {"error": f"it needs two workers at once, and they did not start: {error.message}"}
        return
    with runtime, connect(runtime.address, timeout=_TIMEOUT_S) as client:
        workers = client.status()["workers"]
        yield {"devices": [worker["device"] for worker in workers]}
        yield {"fast_paths": [worker["fast_paths"] for worker in workers]}
        expected, _ = _play(client, {})
        yield expect(len(set(expected)) == _CHUNKS, "the frames do not change")
        for name, disruptions in (
            ("moves", dict.fromkeys(_MOVE_BEFORE, _move)),
            ("kills", {_KILL_BEFORE: _kill}),
        ):
            got, notes = _play(client, disruptions)
            differing = [index for index in range(_CHUNKS) if got[index] != expected[index]]
            yield {name: notes}
            yield expect(not differing, f"after the {name}, chunks {differing} differ")


def find_obstacle_to_handoff(overrides: dict[str, Any]) -> str | None:
    """From sizes alone, since a context here would take memory from every step."""
    config = _config(overrides)
    if not pair_shares_a_gpu(config.device):
        return None
    model, device = build_model(config), torch.device(config.device)
    assert isinstance(model, WanWorld)
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    if count_batch(footprint(model.options, device), total_bytes // 2 - _CONTEXT_BYTES, config):
        return None
    return f"it needs two workers, and a GPU of {total_bytes / 2**30:.0f} GiB cannot hold both"


def trace(
    overrides: dict[str, Any], chunk_ms: float, duration_s: float, folder: str
) -> Iterator[Findings]:
    """Stream to as many players, all active, as the measured time of a chunk can carry."""
    config = _config(overrides)
    players = max(1, min(int(LOAD * _CHUNK_PLAYS_MS / chunk_ms), config.max_sessions))
    yield {"players": players, "expected_chunk_ms": chunk_ms}
    config = replace(config, max_sessions=players)  # each slot may take graphs of its own
    workload = generate_trace(0, duration_s, players, "all-active")
    run = Run(workload, config, CONFIG, "real", config.policy)
    logs = perform(run)
    summary = record(run, logs, Path(folder))
    yield {key: summary[key] for key in _SHOWN}
    yield expect(not logs.failures, f"sessions failed: {logs.failures[:3]}")
    yield from judge_trace(summary, players, is_timed=config.device != "cpu")


def judge_trace(summary: Mapping[str, Any], players: int, is_timed: bool) -> Iterator[Findings]:
    yield expect(summary["admitted"] == players and summary["frames_made"], "some were not served")
    yield expect(not summary["graph_fallbacks"], "some calls had no graph")
    if is_timed:
        stalls = summary["stall_ratio"]
        is_smooth = stalls is not None and stalls <= MOST_STALL_RATIO
        yield expect(is_smooth, f"streams stalled for more than {MOST_STALL_RATIO:.0%} of the time")


def profile(overrides: dict[str, Any], file: str) -> Iterator[Findings]:
    measured = measure_profile(_config(overrides))
    measured.write(Path(file))
    yield asdict(measured)


def _config(overrides: Mapping[str, Any]) -> Config:
    return load_config(CONFIG, overrides).for_measurement()


def _play(
    client: Client, disruptions: Mapping[int, Disruption]
) -> tuple[list[bytes], list[Findings]]:
    """A digest of each chunk, and a note on each disruption, timed until the next chunk."""
    inputs = client.describe()["example_inputs"]
    digests, notes = [], []
    with client.open(seed=1) as session:
        for index in range(_CHUNKS):
            note = disruptions[index](client, session) if index in disruptions else None
            started_at = time.perf_counter()
            frames = session.step(inputs[index % len(inputs)]).data["frames"]
            if note:
                notes.append(note | {"next_chunk_s": round(time.perf_counter() - started_at, 3)})
            digests.append(hashlib.sha256(frames.tobytes()).digest())
    return digests, notes


def _move(client: Client, session: Session) -> Findings:
    took_s = round(time_handoff(client, session), 3)
    return {"path": status_of(client, "sessions", session.id)["handoff_path"], "took_s": took_s}


def _kill(client: Client, session: Session) -> Findings:
    status = partial(status_of, client, "sessions", session.id)
    wait_for("a snapshot", lambda: status()["snapshot_index"] is not None, _TIMEOUT_S)
    before = status()
    pid = status_of(client, "workers", before["worker"])["pid"]
    started_at = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    wait_for("the recovery", lambda: (now := status())["recoveries"] and now["worker"], _TIMEOUT_S)
    note = {"took_s": round(time.perf_counter() - started_at, 3)}
    return note | {"snapshot_index": before["snapshot_index"], "recoveries": status()["recoveries"]}
