"""The runtime's half of `make gpu-check`. It takes the arguments of `gpu_check`.

python -P -m tempoact.bench.gpu_runtime_check --out FOLDER

Here `--small` also means the CPU. The step `tuned` comes first, since it sets the trace's load.
"""

import sys

from tempoact.bench.checks.gpu import gpu_check

if __name__ == "__main__":
    sys.exit(gpu_check.main(half="runtime"))
