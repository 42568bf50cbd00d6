"""What a joined worker's SIGTERM costs its streams, when another worker has room for them."""

import subprocess
import time
from contextlib import ExitStack
from typing import Any

import tempoact
from tempoact.bench.scripting import command_process, ready_workers, served, wait_for
from tempoact.bench.speed.viewer import SETTLING_CHUNKS, Row, Viewer, watching
from tempoact.kernels.model import Tree

_EXIT_TIMEOUT_S = 120.0


def measure_leaving(
    streams: int, rounds: int, value: Tree, warm_up_chunks: int, **config: Any
) -> list[Row]:
    """In each round all streams are on one worker, and the other has just joined."""
    with served(workers=0, **config) as (runtime, client), ExitStack() as cleanup:

        def join(name: str) -> subprocess.Popen[str]:
            joining = command_process("worker", "--join", runtime.address, "--id", name)
            process = cleanup.enter_context(joining)
            wait_for(name, lambda: name in ready_workers(client))
            return process

        def pin(name: str) -> None:
            """For a minute, the rebalancer leaves alone what an operator has placed."""
            for viewer in viewers:
                client.migrate(viewer.session.id, name)

        leaving, rows = join("joined-0"), []
        viewers = cleanup.enter_context(watching(client, streams, value))
        time.sleep(warm_up_chunks * viewers[0].chunk_s)
        for number in range(rounds):
            pin(f"joined-{number}")
            staying = join(f"joined-{number + 1}")
            pin(f"joined-{number}")  # a slow start outlasts the first
            time.sleep((SETTLING_CHUNKS + number / rounds) * viewers[0].chunk_s)
            rows.append(_terminate(client, leaving, viewers))
            leaving = staying
        return rows


def _terminate(
    client: tempoact.Client, worker: subprocess.Popen[str], viewers: list[Viewer]
) -> Row:
    epochs = [each.session.epoch for each in viewers]
    signalled_at = time.monotonic()
    worker.terminate()
    exit_status = worker.wait(_EXIT_TIMEOUT_S)
    exit_s = time.monotonic() - signalled_at
    wait_for("frames", lambda: all(map(Viewer.first_frame_after, viewers, epochs)))
    time.sleep(SETTLING_CHUNKS * viewers[0].chunk_s)
    until, sessions = time.monotonic(), client.status()["sessions"]
    return {
        "streams": len(viewers),
        "path": sorted({each["handoff_path"] or "none" for each in sessions}),
        "exit_s": exit_s,
        "exit_status": exit_status,
        "recoveries": sum(each["recoveries"] for each in sessions),
        "worst_freeze_s": max(each.freezes(signalled_at, until).longest_s for each in viewers),
    }
