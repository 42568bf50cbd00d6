"""The runtime's half of `make gpu-check`. It takes the arguments of `gpu_check`.

python -P -m tempoact.bench.gpu_runtime_check --out FOLDER

Here `--small` also means the CPU. The step `tuned` comes first, since it sets the trace's load.
"""

import sys
from functools import partial

from tempoact.bench.checks.gpu import gpu_check

main = partial(gpu_check.main, half="runtime")

if __name__ == "__main__":
    sys.exit(main())
