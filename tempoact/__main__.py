"""`python -m tempoact`, which is how torchrun starts a worker."""

import sys

from tempoact.cli import main

sys.exit(main())
