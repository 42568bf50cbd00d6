"""Every `python -m` command that the manual or the Makefile gives starts."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HELP_OF_EACH = """
import runpy, sys
for name in sys.argv[1:]:
    sys.argv[1:] = ["--help"]
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        assert not exit.code, name
"""


def test_the_documented_commands_start():
    pages = [ROOT / "Makefile", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")]
    text = "".join(page.read_text("utf-8") for page in pages)
    names = set(re.findall(r"(?:-m|\(RUN\)+) (tempoact\.[\w.]*\w)", text))
    assert {"tempoact.bench.checks.gpu.gpu_check", "tempoact.bench.traces.generate"} < names
    printed = subprocess.check_output([sys.executable, "-P", "-c", HELP_OF_EACH, *names], text=True)
    assert printed.count("usage: ") == len(names)
