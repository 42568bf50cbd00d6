"""Mistakes in a model's names, methods and examples, and in how the command is told of it."""

import checked_models as models
import pytest

import tempoact
from tempoact.checks.spelling import find_misspellings
from tempoact.cli import main


def method(self, state):
    return state


def refuse(self, value):
    raise ValueError("too hard")


def glider(**members):
    return type("Changed", (models.Glider,), members)


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("stepInPlace", True, "steps_in_place"),
        ("chunk_size", 4, "chunk_items"),
        ("Rate", 4, "rate"),
        ("example_input", [1], "example_inputs"),
        ("comit", method, "commit"),
        ("exprot", method, "export"),
        ("checkInput", method, "check_input"),
        *((name, method, None) for name in ("report", "reload", "clone", "preserve", "undo")),
        *((name, 1, None) for name in ("gate", "norms", "example_outputs")),
    ],
)
def test_a_slip_is_told_from_another_word(name, value, meant):
    kind = type("Bare", (tempoact.Model,), {"open": method, "step": method, name: value})
    expected = [f"nothing reads its `{name}`. If you meant `{meant}`, rename it"] if meant else []
    assert list(find_misspellings(kind())) == expected


@pytest.mark.parametrize(
    ("members", "text"),
    [
        ({"warm_up": method}, "Write `def warm_up(self, max_batch, cuda_graphs)`"),
        ({"close": lambda self: None}, "Write `def close(self, state)`"),
        ({"record": method}, "has `record` but no `redo`"),
        ({"redo": lambda self, states, records: states}, "has `redo` but no `record`"),
        ({"check_input": refuse}, "refuses example_inputs[0] (ValueError: too hard)"),
    ],
)
def test_a_method_that_does_not_fit_is_named(members, text):
    (finding,) = tempoact.check(glider(**members))
    assert text in finding


class Unfinished(tempoact.Model):
    open = setp = method


class Quits(models.Glider):
    def __init__(self, status):
        raise SystemExit(status)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([f"{__name__}:Unfinished"], "no `step`; nothing reads its `setp`"),
        ([f"{__name__}:Quits"], "missing a required argument: 'status'"),
        ([f"{__name__}:Quits", "--set", "model_options.staus=0"], "'staus'. It takes status"),
        ([f"{__name__}:Quits", "--set", "model_options.status=0"], "SystemExit"),
        ([f"{__name__}:__doc__"], "is no model"),
        (["no_such_module:Name"], "no module named 'no_such_module'"),
        (["a:One", "--model", "b:Other"], "not both a:One and b:Other"),
        (["a:One", "--set", "model=b:Other"], "not both a:One and b:Other"),
    ],
)
def test_the_command_says_in_a_line_why_it_has_no_model(arguments, text, capsys):
    assert main(["check", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line
