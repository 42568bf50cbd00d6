"""The model's half of `make gpu-check`. It takes the arguments of `gpu_check`.

python -P -m tempoact.bench.gpu_model_check [GOLDEN_FOLDER] --out FOLDER
"""

import sys
from collections.abc import Sequence

from tempoact.bench.checks.gpu import gpu_check
from tempoact.bench.checks.gpu.plan import RUNTIME_STEPS


def main(argv: Sequence[str] | None = None) -> int:
    parser = gpu_check.make_parser()
    args = parser.parse_args(argv)
    return gpu_check.check(parser, args, lambda step: None if step in RUNTIME_STEPS else "model")


if __name__ == "__main__":
    sys.exit(main())
