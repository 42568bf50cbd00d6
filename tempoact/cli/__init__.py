"""The `tempoact` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from tempoact.cli import checking, demo, log_output, measuring, operating
from tempoact.errors import Error
from tempoact.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tempoact", description="Serve many stateful, real-time model sessions."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (operating, checking, measuring, demo):
        module.add_commands(commands)
    options = parser.parse_args(arguments)
    # For "module:Class". Last, so that a folder here cannot hide an installed package.
    sys.path.append(str(Path.cwd()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.run(options)
    except (Error, OSError) as error:
        log_output.print_failure(options, str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
