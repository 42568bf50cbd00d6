"""The `demo` config, which is the one place that states the demo world's dimensions."""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_CONFIGS = Path(__file__).resolve().parents[1] / "configs"

WEIGHTS_FOLDER = _CONFIGS / "demo-world"
MODEL_OPTIONS: dict[str, Any] = tomllib.loads((_CONFIGS / "demo.toml").read_text())["model_options"]
