"""The benchmark: a load generator that acts out traces, baselines, analysis, and other checks."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, spec_from_file_location

# `python -m tempoact.bench.NAME` is public, so these names lead to the folders that hold them.
_COMMANDS = {
    "tempoact": ["sim"],
    "tempoact.bench.checks": ["parity", "soak"],
    "tempoact.bench.checks.gpu": [
        "full_size_check",
        "gpu_check",
        "gpu_count",
        "gpu_model_check",
        "gpu_runtime_check",
    ],
    "tempoact.bench.speed": [
        "control_speed",
        "kernel_speed",
        "recovery_speed",
        "relay_speed",
        "scale",
    ],
    "tempoact.bench.traces": ["generate"],
}


class _CommandFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        command = name.removeprefix(f"{__name__}.")
        for package, commands in _COMMANDS.items():
            if name != command and command in commands:
                spec = find_spec(f"{package}.{command}")
                return spec and spec_from_file_location(name, spec.origin)
        return None


sys.meta_path.append(_CommandFinder())
