"""The model's half of `make gpu-check`. It takes the arguments of `gpu_check`.

python -P -m tempoact.bench.gpu_model_check [GOLDEN_FOLDER] --out FOLDER
"""

import sys

from tempoact.bench.checks.gpu import gpu_check

if __name__ == "__main__":
    sys.exit(gpu_check.main(half="model"))
