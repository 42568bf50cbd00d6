"""The runtime's half of `make gpu-check`. It takes the arguments of `gpu_check`.

python -P -m tempoact.bench.gpu_runtime_check --out FOLDER

Here `--small` also means the CPU. The step `tuned` comes first, since it sets the trace's load.
"""

import sys
from collections.abc import Sequence

from tempoact.bench.checks.gpu import gpu_check
from tempoact.bench.checks.gpu.plan import RUNTIME_STEPS


def main(argv: Sequence[str] | None = None) -> int:
    parser = gpu_check.make_parser()
    parser.set_defaults(device=None)
    args = parser.parse_args(argv)
    args.device = args.device or ("cpu" if args.small else "cuda")
    return gpu_check.check(parser, args, dict.fromkeys(["tuned", *RUNTIME_STEPS], "runtime").get)


if __name__ == "__main__":
    sys.exit(main())
