"""Serves ABot-World on a GPU: the runtime's half of `make gpu-check`.

python -P -m tempoact.bench.gpu_runtime_check --out FOLDER

`--small` runs the same steps with the demo's size on a CPU, which tests this script.
"""

import argparse
import hashlib
import json
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tempoact.bench.profiling import measure_profile
from tempoact.bench.run import Run, perform, record
from tempoact.bench.trace import read_trace
from tempoact.config import load_config
from tempoact.errors import require
from tempoact.runtime.serving import Runtime
from tempoact.sdk.blocking import Client, connect

TRACE = Path(__file__).parent / "traces" / "short-peak8.csv"
CHUNKS = 9
MOVE_BEFORE = (1, 7)  # with the cache's window almost empty, and after it has wrapped

_PATIENCE_S = 120.0

# A step's findings. It has failed if it raises, or if its "passed" is false.
Findings = dict[str, Any]


class Check:
    def __init__(self, small: bool, out: Path) -> None:
        self.name = "demo" if small else "abot-h100"
        options = {"weights": "random", "image_encoder": "none"}
        overrides = {"isolation": "process", "workers": 1, "max_batch": 3, "model_options": options}
        self.config = load_config(self.name, overrides).secluded()
        self.trace_s = 3 if small else 30
        self.out = out

    def handoff(self) -> Findings:
        """Two workers on one GPU share it, and then the state goes over ZeroMQ, not NCCL."""
        with Runtime(replace(self.config, workers=2, max_batch=1, max_sessions=1)) as runtime:
            runtime._wait_until_ready()
            with connect(runtime.address, timeout=_PATIENCE_S) as client:
                expected, _ = _play(client, move_before=())
                got, moves = _play(client, MOVE_BEFORE)
                devices = [worker["device"] for worker in client.status()["workers"]]
        differing = [index for index in range(CHUNKS) if got[index] != expected[index]]
        return {"passed": not differing, "differing": differing, "devices": devices, "moves": moves}

    def trace(self) -> Findings:
        """Its peak is more than one H100 can stream, so stalls are reported and not judged."""
        trace = read_trace(TRACE).until(self.trace_s)
        run = Run(trace, self.config, self.name, "real", self.config.policy)
        logs = perform(run)
        summary = record(run, logs, self.out / "trace")
        errors = [str(error) for error in logs.failures]
        passed = bool(summary["frames_made"]) and not (errors or summary["graph_fallbacks"])
        shown = ("frames_made", "active_fps", "stall_ratio", "action_p50_s", "graph_fallbacks")
        return {"passed": passed, "errors": errors, **{key: summary[key] for key in shown}}

    def profile(self) -> Findings:
        measured = measure_profile(self.config)
        measured.write(self.out / "profile.json")
        return {"passed": True, **asdict(measured)}


def _play(client: Client, move_before: Sequence[int]) -> tuple[list[bytes], list[Findings]]:
    """A digest of each chunk's frames, and what each handoff took."""
    inputs = client.describe()["example_inputs"]
    digests, moves = [], []
    with client.open(seed=1) as session:
        for index in range(CHUNKS):
            if index in move_before:
                started_at = time.perf_counter()
                client.migrate(session.id, "w1" if session.worker == "w0" else "w0")
                took_s = time.perf_counter() - started_at
                (moved,) = client.status()["sessions"]
                moves.append({"path": moved["handoff_path"], "took_s": took_s})
            frames = session.step(inputs[index % len(inputs)]).data["frames"]
            digests.append(hashlib.sha256(frames.tobytes()).digest())
    return digests, moves


def _attempt(step: Callable[[], Findings]) -> Findings:
    """One step's failure must not waste the others' time on the GPU."""
    started_at = time.perf_counter()
    try:
        findings = step()
    except Exception as error:
        traceback.print_exc()
        findings = {"passed": False, "error": repr(error)[:300]}
    return {**findings, "took_s": time.perf_counter() - started_at}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Serve ABot-World on a GPU, and measure it.")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"), metavar="FOLDER")
    parser.add_argument("--small", action="store_true", help="use the demo's size, on the CPU")
    args = parser.parse_args(argv)
    if not args.small and not require("torch", "server").cuda.device_count():
        parser.error("PyTorch sees no CUDA device")

    check = Check(args.small, args.out)
    steps: dict[str, Findings] = {}
    args.out.mkdir(parents=True, exist_ok=True)
    # The profile comes last, because it loads the model into this process.
    for step in (check.handoff, check.trace, check.profile):
        print(f"{step.__name__} ...", flush=True)
        findings = steps[step.__name__] = _attempt(step)
        print("ok" if findings["passed"] else "FAILED", json.dumps(findings), flush=True)
        report = {"config": check.name, "device": check.config.device, "steps": steps}
        (args.out / "runtime.json").write_text(json.dumps(report, indent=2) + "\n")
    return int(not all(findings["passed"] for findings in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
