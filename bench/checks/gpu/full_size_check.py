"""Loads a random checkpoint of the released size on a CPU, and compares two chunks with plain.

Its steps run one at a time, and pass the checkpoint and a session on in 11 GB of temporary files.
"""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tempoact.bench.checks.gpu import oracle, random_checkpoint, runner
from tempoact.bench.checks.gpu.runner import Findings, Step
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.wan import checkpoint

MOST_RESIDENT_GB = 16

# None of these changes the shape of a weight. A text of 64 rows or fewer takes another path.
OPTIONS: dict[str, Any] = {
    "height": 32,
    "width": 64,
    "text_len": 80,
    "text_encoder": "none",
    "image_encoder": "none",
}
_LIMIT_S = 7200.0
_CHUNKS = 2


def write(folder: str, options: dict[str, Any]) -> Iterator[Findings]:
    parsed = kernel_speed.parse_options(options)
    random_checkpoint.write_world(Path(folder), parsed, torch.bfloat16)
    yield {"file_gb": Path(folder, parsed.family.dit_file).stat().st_size / 1e9}


def serve(folder: str, options: dict[str, Any]) -> Iterator[Findings]:
    model = kernel_speed.build(options | {"weights": folder}, slots=1)
    yield {"fast_paths": dict(model.fast_paths), "load_cpu_s": time.process_time()}
    session = oracle.play(model, _CHUNKS)
    save_file(session._asdict(), Path(folder, f"{options['dtype']}.session"))
    yield {"cpu_s": time.process_time()}


def compare(folder: str, options: dict[str, Any], quantised: bool) -> Iterator[Findings]:
    parsed = kernel_speed.parse_options(options)
    stored = checkpoint.read(Path(folder, parsed.family.dit_file))
    # Each is read again for each use: in float32 they would fill 21 GB.
    weights = checkpoint.LazyWeights(stored, lambda name: stored[name].float())
    world = kernel_speed.plain_world(weights, parsed, quantised)
    session = oracle.Session(**load_file(Path(folder, f"{parsed.dtype}.session")))
    yield oracle.judge(world, session, oracle.LATENT_TOLERANCES[parsed.dtype])


def _steps(folder: str, overrides: dict[str, Any]) -> Iterator[Step]:
    def given(config: str, **more: str) -> dict[str, Any]:
        return {"folder": folder, "options": kernel_speed.config_options(config) | overrides | more}

    fp8, bfloat16 = given("abot-h100-fp8"), given("abot-h100", dtype="bfloat16")
    for name, function, arguments in (
        ("write", write, fp8),
        ("bfloat16", serve, bfloat16),
        ("bfloat16_beside_plain", compare, bfloat16 | {"quantised": False}),
        ("fp8", serve, fp8),
        ("fp8_beside_plain_fp8", compare, fp8 | {"quantised": True}),
        ("fp8_beside_plain", compare, fp8 | {"quantised": False}),
    ):
        yield Step(name, function, arguments, _LIMIT_S)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__, "out/full-size.json").parse_args(argv)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or page faults take most of the time
    steps: dict[str, Findings] = {}
    with TemporaryDirectory() as folder:
        for step in _steps(folder, OPTIONS):
            findings = steps[step.name] = runner.run(step)
            if findings.get("resident_gb", 0) > MOST_RESIDENT_GB:
                findings |= {"passed": False, "error": f"it took more than {MOST_RESIDENT_GB} GB"}
            print(step.name, *runner.describe(findings), sep=": ", flush=True)
            write_json(args.out, {"options": OPTIONS, "steps": steps})
    return int(not all(findings["passed"] for findings in steps.values()))


if __name__ == "__main__":
    sys.exit(main())
