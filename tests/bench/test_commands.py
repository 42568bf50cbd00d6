"""Every `python -m` command that the manual gives starts."""

import subprocess
import sys

import pytest

COMMANDS = """
    control_speed fleet_speed full_size_check generate gpu_check gpu_count instruction_count
    kernel_speed link_speed parity recovery_speed relay_speed scale sim.chaos soak video_speed
    web_speed
"""


def test_the_documented_commands_start():
    program = """
import runpy, sys
for name in sys.argv[1:]:
    sys.argv[1:] = ["--help"]
    try:
        runpy.run_module("tempoact.bench." + name, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        assert not exit.code, name
"""
    names = COMMANDS.split()
    printed = subprocess.check_output([sys.executable, "-P", "-c", program, *names], text=True)
    assert printed.count("usage: ") == len(names)


def test_an_unknown_command_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        import tempoact.bench.nothing  # noqa: F401
