"""The page's generated blocks. Each table's opening comment says where it was measured."""

import os
import platform
import re
import subprocess
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import psutil

from tempoact.bench.postgres import find_programs
from tempoact.bench.speed.figures.parts import Table
from tempoact.version import __version__


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    memory_gib = psutil.virtual_memory().total / 2**30
    versions = [f"tempoact {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("torch", "numpy", "pyzmq")]
    if programs := find_programs():
        said = subprocess.check_output([programs / "postgres", "--version"], text=True)
        versions.append(f"PostgreSQL {said.split()[2]}")
    hardware = f"{os.cpu_count()} cores ({processor}) and {memory_gib:.0f} GiB of memory"
    return f"{hardware}, with {', '.join(versions)}"


def with_table(page: str, name: str, rows: Table, machine: str) -> str:
    """Also names the machines again, so that no table is credited to another's."""
    head, *body = ("| " + " | ".join(row) + " |" for row in rows)
    table = "\n".join([head, "|---" * len(rows[0]) + "|", *body])
    page = _with_block(page, name, f" on {machine}", table)
    tables: defaultdict[str, list[str]] = defaultdict(list)
    for each, where in re.findall(r"<!-- figures: (\w+) on (.*) -->", page):
        tables[where].append(f"`{each}`")
    lines = [f"{', '.join(names)}: measured on {where}." for where, names in tables.items()]
    text = "\n\n".join(lines) if lines[1:] else f"Every table was measured on {machine}."
    return _with_block(page, "machines", "", text)


def _with_block(page: str, name: str, note: str, text: str) -> str:
    block = f"<!-- figures: {name}{note} -->\n\n{text}\n\n<!-- end -->"
    old = rf"<!-- figures: {name} .*?<!-- end -->"
    page, count = re.subn(old, lambda _: block, page, flags=re.DOTALL)
    assert count == 1, f"the page has {count} blocks named {name}"
    return page
