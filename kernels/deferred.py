"""Weights that a model loads only when it first needs them."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from tempoact.kernels.contents import CACHED, Variables
from tempoact.kernels.scratch import Scratch
from tempoact.kernels.source import live_nodes, resolve

_LOADING = {"load", "loadtxt", "genfromtxt", "fromfile", "load_file", "from_pretrained"}


def load_cached(scratch: Scratch) -> dict[str, Any]:
    """What serving gets from cached properties, and from cached functions with fixed arguments.

    A cache's other entries depend on what has been served, so they must not count.
    """
    found: dict[str, Any] = {}
    for routine in scratch.serving:
        variables = routine.variables
        for node in live_nodes(routine):
            with suppress(Exception):  # an argument varies, or serving will meet the same error
                if isinstance(node, ast.Attribute):
                    owner, name, member, _ = resolve(node, variables)
                    if isinstance(member, cached_property):
                        getattr(owner, name)  # which is now one of its attributes
                        found[name] = None
                elif isinstance(node, ast.Call):
                    found |= _call(node, variables, scratch)
    return found


def find_named_files(scratch: Scratch) -> Iterator[str]:
    """The texts in the code that reads a file while it serves. One of them may be its name."""
    for routine in scratch.serving:
        if reads_files(set(routine.function.__code__.co_names)):
            yield from (x for x in routine.function.__code__.co_consts if isinstance(x, str))


def reads_files(names: set[str]) -> bool:
    return not _LOADING.isdisjoint(names)


def _call(node: ast.Call, variables: Variables, scratch: Scratch) -> dict[str, Any]:
    def evaluate(argument: ast.expr) -> Any:
        named = resolve(argument, variables)
        is_fixed = named.is_exact and not scratch.is_written(named) and named.value is not None
        is_fixed &= not hasattr(type(named.value), "__get__")  # a property
        return named.value if is_fixed else ast.literal_eval(argument)

    owner, name, function, _ = resolve(node.func, variables)
    if not isinstance(getattr(function, "__func__", function), CACHED):
        return {}
    if isinstance(node.func, ast.Attribute):
        function = getattr(owner, name)
    keywords = {str(each.arg): evaluate(each.value) for each in node.keywords}
    return {ast.unparse(node): function(*map(evaluate, node.args), **keywords)}
