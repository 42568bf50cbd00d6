"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tempoact.errors import Error

if TYPE_CHECKING:
    from tempoact.config import Config

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Options = argparse.Namespace

DEFAULT_ADDRESS = "tcp://127.0.0.1:5870"


def add_command(
    commands: Commands, name: str, run: Callable[[Options], None]
) -> argparse.ArgumentParser:
    """The function's docstring is the command's help."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="a TOML file, or a built-in config's name")
    parser.add_argument("--model", help="a built-in model's name, or module:Class")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config key, which may be dotted; the value is TOML or else text; "
        "repeat it for several keys",
    )


def read_overrides(options: Options, *flags: str) -> dict[str, Any]:
    """`flags` name the command's own options that are also config keys."""
    from tempoact.config import merge, parse_assignment  # which a client's commands never need

    overrides = {flag: getattr(options, flag) for flag in ("model", *flags)}
    overrides = {key: value for key, value in overrides.items() if value is not None}
    for assignment in options.set:
        overrides = merge(overrides, parse_assignment(assignment))
    return overrides


def read_config(options: Options, *flags: str, **defaults: Any) -> "Config":
    """A server that has its process to itself gives its workers processes too."""
    from tempoact.config import load_config

    overrides = read_overrides(options, *flags)
    return load_config(options.config, overrides, {"isolation": "process", **defaults})


def one_of(what: str, by_position: str | None, by_flag: str | None) -> str | None:
    if None not in (by_position, by_flag) and by_position != by_flag:
        raise Error("bad_config", f"name one {what}, and not both {by_position} and {by_flag}")
    return by_position or by_flag


def add_access(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--key", metavar="FILE", help="a key file from tempoact keygen")
    parser.add_argument(
        "--insecure", action="store_true", help="allow plain text on an address other than loopback"
    )
    parser.add_argument(
        "--timeout",
        type=positive,
        default=5.0,
        metavar="SECONDS",
        help="how long to wait for the hub (default: %(default)g)",
    )


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def whole(text: str) -> int:
    """Also as a script that computed it may write it: 2.0 or 1e3."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise argparse.ArgumentTypeError(f"{text} is not a whole number") from None
        return int(float(text))
