"""What a joined worker's SIGTERM costs its streams, when another worker has room for them."""

import subprocess
import time
from contextlib import ExitStack
from typing import Any

import tempoact
from tempoact.bench.scripting import python_process, wait_for
from tempoact.bench.speed.viewer import Viewer
from tempoact.kernels.model import Tree

_TIMEOUT_S = 120.0
_SETTLING_CHUNKS = 3

Row = dict[str, Any]


def measure_leaving(
    streams: int, rounds: int, value: Tree, warm_up_chunks: int, **config: Any
) -> list[Row]:
    """In each round all streams are on one worker, and the other has just joined."""
    with ExitStack() as cleanup:
        runtime = cleanup.enter_context(tempoact.serve(workers=0, isolation="process", **config))
        client = cleanup.enter_context(tempoact.connect(runtime.address, timeout=_TIMEOUT_S))

        def join(name: str) -> subprocess.Popen[str]:
            command = ("-P", "-m", "tempoact", "worker", "--join", runtime.address, "--id", name)
            process = cleanup.enter_context(python_process(*command, "--log-level", "warning"))
            wait_for(name, lambda: _states(client).get(name) == "ready")
            return process

        leaving, viewers, rows = join("joined-0"), [], []
        for seed in range(streams):
            viewers.append(Viewer(client.open(seed=seed), value))
            cleanup.callback(viewers[-1].close)
            time.sleep(viewers[0].chunk_s / streams)  # users do not start in step
        time.sleep(warm_up_chunks * viewers[0].chunk_s)
        for number in range(rounds):
            for viewer in viewers:  # which keeps the rebalancer from moving it first
                client.migrate(viewer.session.id, f"joined-{number}")
            staying = join(f"joined-{number + 1}")
            time.sleep((_SETTLING_CHUNKS + number / rounds) * viewers[0].chunk_s)
            rows.append(_terminate(client, leaving, viewers))
            leaving = staying
        return rows


def _terminate(
    client: tempoact.Client, worker: subprocess.Popen[str], viewers: list[Viewer]
) -> Row:
    epochs = [each.session.epoch for each in viewers]
    signalled_at = time.monotonic()
    worker.terminate()
    exit_status = worker.wait(_TIMEOUT_S)
    exit_s = time.monotonic() - signalled_at
    wait_for("frames", lambda: all(map(Viewer.first_frame_after, viewers, epochs)))
    time.sleep(_SETTLING_CHUNKS * viewers[0].chunk_s)
    until, sessions = time.monotonic(), client.status()["sessions"]
    return {
        "streams": len(viewers),
        "path": sorted({each["handoff_path"] or "none" for each in sessions}),
        "exit_s": exit_s,
        "exit_status": exit_status,
        "recoveries": sum(each["recoveries"] for each in sessions),
        "worst_freeze_s": max(each.freezes(signalled_at, until).longest_s for each in viewers),
    }


def _states(client: tempoact.Client) -> dict[str, str]:
    return {each["id"]: each["state"] for each in client.status()["workers"]}
