"""What NVIDIA's tools, which come with Triton, say of a built kernel."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from tempoact.errors import require

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")


def assemble(ptx: str) -> tuple[int, int]:
    """The registers that a kernel takes on the GPU that it names, and the bytes that it spills."""
    [(target, capability)] = re.findall(r"^\.target (sm_(\d+)a?)", ptx, re.MULTILINE)
    assembler = _tools().ptxas_blackwell if int(capability) >= 100 else _tools().ptxas
    log = _run([assembler.path, "--verbose", f"--gpu-name={target}"], ptx.encode(), "kernel.ptx")
    [registers] = re.findall(r"Used (\d+) registers", log)
    return int(registers), max(map(int, re.findall(r"(\d+) bytes spill", log)))


def disassemble(binary: bytes) -> str:
    return _run([_tools().cuobjdump.path, "--dump-sass"], binary, "kernel.cubin")


def instructions_issued(listing: str, trips: int, step: int) -> int:
    """By one warp that skips nothing, where each loop runs `trips` times and advances by `step`."""
    code = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(listing)]
    end = max(address for address, text in code if text.endswith("EXIT"))
    code = [(address, text) for address, text in code if address <= end]  # then padding and traps
    issued = len(code)
    for address, text in code:
        if (jump := re.search(r"\bBRA .*0x(\w+)", text)) and (start := int(jump[1], 16)) < address:
            body = [each for place, each in code if start <= place <= address]
            # A loop that was partly unrolled has a longer step, and would be counted too often.
            assert any(re.search(rf"ADD.* {step:#x}\b", x) for x in body), "a loop has another step"
            issued += (trips - 1) * len(body)
    return issued


def _tools() -> Any:
    return require("triton", "dev").knobs.nvidia


def _run(command: list[str], contents: bytes, name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(contents)
        return subprocess.check_output(
            [*command, name], cwd=folder, stderr=subprocess.STDOUT, text=True
        )
