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
    other = arguments.read_overrides(options).get("model")
    options.model = arguments.one_of("model", options.name, other)
    findings = check_config(arguments.read_config(options))
    for text in findings:
        print(f"{text}.\n")
    if findings:
        raise Error("model_error", f"the check has {len(findings)} finding(s)")
    print("The check found nothing wrong.")
