"""Loads a random checkpoint of the released size on a CPU, and compares two chunks with plain.

python -P -m tempoact.bench.checks.gpu.full_size_check [--out out/full-size.json]

It needs 11 GB in the temporary folder, and runs one process at a time.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from tempfile import TemporaryDirectory
from typing import Any

from tempoact.bench.checks.gpu import full_size_steps, runner
from tempoact.bench.checks.gpu.runner import Findings, Step
from tempoact.bench.scripting import make_parser, write_json
from tempoact.bench.speed import kernel_speed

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


def _steps(folder: str, overrides: dict[str, Any]) -> Iterator[Step]:
    def given(config: str, **more: str) -> dict[str, Any]:
        return {"folder": folder, "options": kernel_speed.config_options(config) | overrides | more}

    fp8, bfloat16 = given("abot-h100-fp8"), given("abot-h100", dtype="bfloat16")
    for name, function, arguments in (
        ("write", full_size_steps.write, fp8),
        ("bfloat16", full_size_steps.serve, bfloat16),
        ("bfloat16_beside_plain", full_size_steps.compare, bfloat16 | {"quantised": False}),
        ("fp8", full_size_steps.serve, fp8),
        ("fp8_beside_plain_fp8", full_size_steps.compare, fp8 | {"quantised": True}),
        ("fp8_beside_plain", full_size_steps.compare, fp8 | {"quantised": False}),
    ):
        yield Step(name, function, arguments, _LIMIT_S)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, "out/full-size.json")
    args = parser.parse_args(argv)
    args.out.parent.mkdir(parents=True, exist_ok=True)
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
