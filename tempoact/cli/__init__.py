"""The `tempoact` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tempoact.errors import Error
from tempoact.version import __version__


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tempoact", description="Serve many stateful, real-time model sessions."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Scripts run `status` often, so no module is imported once the command has been found.
    for name in ("asking", "operating", "checking", "measuring", "demo"):
        if command not in commands.choices:
            import_module(f"tempoact.cli.{name}").add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    first = next(iter(sys.argv[1:] if arguments is None else arguments), None)
    options = build_parser(first).parse_args(arguments)
    # For "module:Class". Last, so that a folder here cannot hide an installed package.
    with suppress(OSError):  # it has been removed
        sys.path.append(str(Path.cwd()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.run(options)
    except (Error, OSError) as error:
        from tempoact.cli import log_output

        log_output.print_failure(options, str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
