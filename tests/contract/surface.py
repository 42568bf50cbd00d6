"""The public surface of the tempoact that is imported, as plain data.

Run as a script, it adds what is new to surface.json.
"""

import argparse
import dataclasses
import inspect
import json
import re
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints
from urllib.request import urlopen

import tempoact
from tempoact import cli, config, errors
from tempoact.actors.messages import client
from tempoact.bridges import groot, openpi
from tempoact.bridges.web import access
from tempoact.kernels.abot.model import _VERSIONS, Abot, AbotWorld
from tempoact.kernels.wan import dims, options
from tempoact.sdk.control.buffer import Counters
from tempoact.sdk.control.options import ControlOptions

SNAPSHOT = Path(__file__).with_name("surface.json")
# The other classes come only from the library's own functions.
CONSTRUCTED = ("Error", "Frame", "GraphRunner", "Tick", "Timing")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__getitem__")


class Idle(tempoact.Model):
    def open(self, init, seed):
        return 0

    def step(self, states, inputs):
        return [(0, {}) for _ in states]


def losses(released, today, path=""):
    """What breaks a program that was written for `released`. Anything may grow but `required`."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            if key not in today:
                yield f"{path}/{key} is gone"
            elif key == "required":
                yield from (f"{path} now requires {x}" for x in today[key] if x not in value)
            else:
                yield from losses(value, today[key], f"{path}/{key}")
    elif isinstance(released, list) and isinstance(today, list):
        yield from (f"{path} has lost {each}" for each in released if each not in today)
    elif released != today:
        yield f"{path} was {released}, and is {today}"


def names():
    found = {name: getattr(tempoact, name) for name in dir(tempoact) if name != "__version__"}
    return {"__all__": list(tempoact.__all__)} | {
        name: _class(each) if inspect.isclass(each) else signature(each)
        for name, each in found.items()
    }


def tables():
    model_options = _fields(options.Choices, dims.Dims, dims.Settings, Abot)
    for key, value in Abot.defaults.items():
        model_options["keys"][key]["default"] = repr(value)
    usual = inspect.signature(AbotWorld).parameters["version"].default
    model_options["keys"]["version"] = {"choices": list(_VERSIONS), "default": repr(str(usual))}
    model_options["required"] = [x for x in model_options["required"] if x not in Abot.defaults]
    return {
        "config": _fields(config.Config),
        "built-in configs": sorted(path.stem for path in config.BUILTIN_FOLDER.glob("*.toml")),
        "abot-world": model_options,
        "web": _fields(access.Options),
        "openpi": _fields(openpi.OpenpiOptions),
        "groot": _fields(groot.GrootOptions),
        "groot modality": _fields(groot._Modality),
        "groot action": _fields(groot._ActionConfig),
        "control options": _fields(ControlOptions),
        "control counters": _fields(Counters),
    }


def commands():
    return _parser(cli.build_parser())


def codes():
    return {"errors": list(get_args(errors.Code)), "closes": list(get_args(client.CloseReason))}


def reports():
    """The keys of what a server says of itself."""
    with (
        tempoact.serve(model=Idle, metrics_bind="127.0.0.1:0") as runtime,
        tempoact.connect(runtime.address) as server,
    ):
        server.open().close()
        server.open().step(None)
        status, described = server.status(), server.describe()
        with urlopen(runtime.addresses["metrics"] + "/metrics") as page:
            metrics = re.findall(r"^# TYPE (tempoact_\w+) (\w+)", page.read().decode(), re.M)
    return {
        "status": list(status),
        **{key: list(status[key]) for key in ("model", "counters")},
        **{key: list(status[key][0]) for key in ("workers", "sessions", "closed")},
        "describe": list(described),
        "metrics": {name: kind for name, kind in metrics if not name.endswith("_created")},
    }


PARTS = {part.__name__: part for part in (names, tables, commands, codes, reports)}


def signature(function):
    named = [
        each
        for each in inspect.signature(function).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and each.name != "self"
    ]
    positional = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
    return {
        "async": inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function),
        "positions": {name: position for position, name in enumerate(positional)},
        "keywords": [each.name for each in named if each.kind is not each.POSITIONAL_ONLY],
        "defaults": {x.name: repr(x.default) for x in named if x.default is not x.empty},
        "required": [each.name for each in named if each.default is each.empty],
    }


def _class(kind):
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tempoact"):
            members |= dict.fromkeys(inspect.get_annotations(base), ...) | dict(vars(base))
    return {
        "bases": [base.__name__ for base in kind.__mro__ if base.__module__ == "builtins"],
        "required": sorted(getattr(kind, "__abstractmethods__", ())),
        "constructor": signature(kind.__init__) if kind.__name__ in CONSTRUCTED else {},
        "members": {
            name: _member(value)
            for name, value in members.items()
            if not name.startswith("_") or name in PROTOCOLS
        },
    }


def _member(value):
    if inspect.isfunction(value):
        return signature(value)
    return {"default": repr(value)} if isinstance(value, int | float | str | tuple | None) else {}


def _fields(*kinds):
    keys, required = {}, []
    for kind in kinds:
        hints = get_type_hints(kind)
        for field in dataclasses.fields(kind):
            keys[field.name] = entry = {}
            if get_origin(hints[field.name]) is Literal:
                entry["choices"] = list(get_args(hints[field.name]))
            if field.default is not dataclasses.MISSING:
                entry["default"] = repr(field.default)
            elif field.default_factory is dataclasses.MISSING:
                required.append(field.name)
    return {"keys": keys, "required": required}


def _parser(parser):
    arguments, required = {}, []
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        spellings = action.option_strings or [f"argument {positional.index(action)}"]
        required += spellings if action.required else []
        if action.nargs == argparse.PARSER:
            entry = {name: _parser(command) for name, command in action.choices.items()}
        else:
            entry = {"values": action.nargs, "default": str(action.default)}
            entry |= {"choices": list(action.choices)} if action.choices else {}
        arguments |= dict.fromkeys(spellings, entry)
    return {"arguments": arguments, "required": required}


if __name__ == "__main__":
    today = {name: part() for name, part in PARTS.items()}
    if lost := list(losses(json.loads(SNAPSHOT.read_text()), today)):
        sys.exit("\n".join(lost))
    SNAPSHOT.write_text(json.dumps(today, indent=1) + "\n")
