"""Checks and times ABot-World on a GPU: the model's half of `make gpu-check`.

python -P -m tempoact.bench.gpu_model_check GOLDEN_FOLDER --out FOLDER

`--device cpu --small` runs the same steps on a small model, which tests this script.
"""

import argparse
import gc
import json
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tempoact.bench import kernel_speed, parity
from tempoact.kernels.abot.dims import CHUNK_LATENTS, SIGMAS
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.abot.options import Options

H100_FLOP_PER_S = 790e12  # about the most that its bfloat16 matrix products reach
BFLOAT16_TOLERANCE = 0.05  # rounding alone gives about 0.01
BATCHES = (1, 2, 3)

# A step's findings. It has failed if it raises, or if its "passed" is false.
Findings = dict[str, Any]


class Check:
    def __init__(self, golden: Path, device: str, small: bool, out: Path) -> None:
        self.device = torch.device(device)
        self.is_cuda = self.device.type == "cuda"
        self.golden = parity.Golden(golden, device)
        self.out = out
        self.rounds = 1 if small else 10
        self.options = kernel_speed.config_options("demo" if small else "abot-h100")
        self.options |= {"weights": "random", "image_encoder": "none", "compile": False}

    def golden_float32(self) -> Findings:
        errors = parity.worst_errors(self.golden, graphs=True)
        return {"passed": max(errors.values()) <= self.golden.tolerance, **errors}

    def golden_bfloat16(self) -> Findings:
        """Only this type reaches FlashAttention."""
        case = self._last_case()
        error = max(parity.dit_errors(self.golden, case, dtype="bfloat16"))
        return {"passed": error <= BFLOAT16_TOLERANCE, case: error}

    def plain(self) -> Findings:
        model = self._build(slots=0)
        times = self._time({"dit_b1_ms": kernel_speed.plain_dit(model)})
        return {**times, "dit_h100_floor_ms": 1000 * dit_flop(model.options) / H100_FLOP_PER_S}

    def eager(self) -> Findings:
        model = self._build(slots=1 + sum(BATCHES))
        dit = self._time({"dit_b1_ms": kernel_speed.serving_dit(model, 1)})
        return {"attention": model.fast_paths["attention"], **dit, **self._time_serving(model)}

    def graph(self) -> Findings:
        model = self._build(slots=sum(BATCHES))
        eager = [_play(model, batch) for batch in BATCHES]
        model.warm_up(max(BATCHES), cuda_graphs=True)
        equal = {
            f"b{batch}_equals_eager": torch.equal(_play(model, batch), expected)
            for batch, expected in zip(BATCHES, eager, strict=True)
        }
        times = self._time_serving(model)
        fallbacks = model.graphs.fallbacks
        passed = all(equal.values()) and not fallbacks
        return {"passed": passed, **equal, "fallbacks": fallbacks, **times}

    def golden_compiled(self) -> Findings:
        case = self._last_case()
        error = max(parity.dit_errors(self.golden, case, self.is_cuda, compile=True))
        return {"passed": error <= self.golden.tolerance, case: error}

    def compiled(self) -> Findings:
        torch.compiler.reset()  # or the golden model's shapes would make these ones dynamic
        model = self._build(slots=2, compile=True)
        model.warm_up(1, cuda_graphs=self.is_cuda)  # emulated graphs cannot record compiled code
        chunk = kernel_speed.serving(model, 1)
        times = self._time({"b1_ms": chunk})
        with torch.profiler.profile() as profile:
            chunk()
            self._wait()
        order = "self_device_time_total" if self.is_cuda else "self_cpu_time_total"
        (self.out / "kernels.txt").write_text(profile.key_averages().table(order, row_limit=30))
        return {"passed": not model.graphs.fallbacks, **times}

    def run(self, step: Callable[[], Findings]) -> Findings:
        """One step's failure must not waste the others' time on the GPU."""
        gc.collect()
        if self.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        start_s = time.perf_counter()
        try:
            findings = {"passed": True, **step()}
        except Exception as error:
            traceback.print_exc()
            findings = {"passed": False, "error": repr(error)[:300]}
        if self.is_cuda:
            findings["peak_gb"] = torch.cuda.max_memory_reserved(self.device) / 1e9
        return {**findings, "took_s": time.perf_counter() - start_s}

    def _last_case(self) -> str:
        return str(list(self.golden.config["cases"])[-1])

    def _build(self, slots: int, **overrides: Any) -> AbotWorld:
        return kernel_speed.build(self.options | overrides, slots, str(self.device))

    def _time_serving(self, model: AbotWorld) -> dict[str, float]:
        return self._time({f"b{n}_ms": kernel_speed.serving(model, n) for n in BATCHES})

    def _time(self, workloads: dict[str, kernel_speed.Workload]) -> dict[str, float]:
        once_each = {name: (run, 1) for name, run in workloads.items()}
        return kernel_speed.mean_ms(once_each, self.rounds, self._wait)

    def _wait(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.device)


def dit_flop(options: Options) -> int:
    """The arithmetic of one chunk's five whole passes, with a full window."""
    dims, settings = options.dims, options.settings
    tokens = CHUNK_LATENTS * settings.frame_tokens
    keys = settings.window * settings.frame_tokens + settings.reference_tokens + dims.text_len
    per_token = 2 * dims.dim * (6 * dims.dim + 2 * dims.ffn_dim + 2 * keys)
    return (len(SIGMAS) + 1) * dims.num_layers * tokens * per_token


def _play(model: AbotWorld, batch: int) -> Tensor:
    """The frames of a last chunk, which depend on all the state that came before."""
    states = [model.open(None, seed) for seed in range(batch)]
    for chunk in range(model.options.settings.window // CHUNK_LATENTS + 2):
        keys = [
            model.example_inputs[(chunk + index) % len(model.example_inputs)]
            for index in range(batch)
        ]
        results = model.step(states, keys)
        states = [state for state, _ in results]
        model.commit(states)
    for state in states:
        model.close(state)
    return torch.stack([output["frames"] for _, output in results])


def markdown(report: dict[str, Any]) -> str:
    def show(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())

    lines = [
        f"# ABot-World on {report['device']}, torch {report['torch']}",
        "",
        "`bN_ms` is one chunk for N sessions with full windows: `step` and `commit`, decoder",
        "included. `dit_*` leaves the decoder out. The weights are random.",
        "",
        "| Step | Result | Findings |",
        "|---|---|---|",
    ]
    for name, findings in report["steps"].items():
        details = ", ".join(f"{k} = {show(v)}" for k, v in findings.items() if k != "passed")
        lines.append(f"| {name} | {'ok' if findings['passed'] else 'FAILED'} | {details} |")
    return "\n".join(lines) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check and time ABot-World on a GPU.")
    parser.add_argument("golden", type=Path, help="the folder of golden data")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-check"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="use the demo's size")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    args = parser.parse_args(argv)
    on_gpu = args.device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    if not (args.golden / "config.json").is_file():
        parser.error(f"{args.golden} is not a folder of golden data")

    check = Check(args.golden, args.device, args.small, args.out)
    steps = [check.golden_float32, check.golden_bfloat16, check.plain, check.eager, check.graph]
    steps += [] if args.no_compile else [check.golden_compiled, check.compiled]
    report: dict[str, Any] = {
        "device": torch.cuda.get_device_name(args.device) if on_gpu else args.device,
        "torch": str(torch.__version__),
        "options": check.options,
        "steps": {},
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for step in steps:
        print(f"{step.__name__} ...", flush=True)
        report["steps"][step.__name__] = check.run(step)
        (args.out / "model.json").write_text(json.dumps(report, indent=2) + "\n")
        (args.out / "model.md").write_text(markdown(report))
    print(markdown(report))
    return int(not all(findings["passed"] for findings in report["steps"].values()))


if __name__ == "__main__":
    sys.exit(main())
