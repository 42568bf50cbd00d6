"""What NVIDIA's tools, which come with Triton, say of a built kernel."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tempoact.errors import require


def assemble(ptx: str) -> tuple[int, int]:
    """The registers that a kernel takes on the GPU that it names, and the bytes that it spills."""
    [(target, capability)] = re.findall(r"^\.target (sm_(\d+)a?)", ptx, re.MULTILINE)
    assembler = _tools().ptxas_blackwell if int(capability) >= 100 else _tools().ptxas
    log = _run([assembler.path, "--verbose", f"--gpu-name={target}"], ptx.encode(), "kernel.ptx")
    [registers] = re.findall(r"Used (\d+) registers", log)
    return int(registers), max(map(int, re.findall(r"(\d+) bytes spill", log)))


def _tools() -> Any:
    return require("triton", "dev").knobs.nvidia


def _run(command: list[str], contents: bytes, name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(contents)
        return subprocess.check_output(
            [*command, name], cwd=folder, stderr=subprocess.STDOUT, text=True
        )
