"""The command `check`."""

from tempoact.cli import arguments
from tempoact.cli.arguments import Commands, Options, add_command
from tempoact.errors import Error
from tempoact.runtime.checking import check_config


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "check", check)
    parser.add_argument("name", nargs="?", metavar="MODEL", help="the same as --model")
    arguments.add_config(parser)


def check(options: Options) -> None:
    """Try a model on its examples, and say what to change."""
    other = arguments.read_overrides(options).get("model", options.name)
    if options.name not in (None, other):
        raise Error("bad_config", f"name one model, and not both {options.name} and {other}")
    options.model = options.name or options.model
    findings = check_config(arguments.read_config(options))
    for text in findings:
        print(f"{text}.\n")
    if findings:
        raise Error("model_error", f"the check has {len(findings)} finding(s)")
    print("The check found nothing wrong.")
