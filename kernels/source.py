"""The source of a model's own code, and the live values that its expressions stand for."""

import ast
import inspect
import linecache
import textwrap
import threading
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from tempoact.kernels.collector import without_collector
from tempoact.kernels.contents import Routine, Variables, names_in

_PARSING = threading.Lock()


class Named(NamedTuple):
    owner: Any = None
    name: str = ""
    value: Any = None
    is_exact: bool = False  # or else the expression is some item of that value, or is unknown


def live_nodes(routine: Routine) -> list[ast.AST]:
    """Without what a constant flag turns off, as in `if self.training:`."""
    code = routine.function.__code__
    nodes, assigned = list(parse(code)), names_in(code, "STORE_")
    for node in nodes:  # which grows
        if isinstance(node, ast.If):
            _, name, flag, is_exact = resolve(node.test, routine.variables)
            if is_exact and isinstance(flag, bool) and name not in assigned:
                nodes += node.body if flag else node.orelse
                continue
        nodes += ast.iter_child_nodes(node)
    return nodes


def resolve(node: ast.expr, variables: Variables) -> Named:
    match node:
        case ast.Name(name) if name in variables:
            return Named(variables[name][0], name, variables[name][1], True)
        case ast.Call(ast.Name("type"), [inner]):
            return resolve(inner, variables)
        case ast.Attribute(inner, name):
            _, _, owner, is_exact = resolve(inner, variables)
            if is_exact:
                children = inspect.getattr_static(owner, "_modules", None)  # of a torch module
                child = children.get(name) if isinstance(children, dict) else None
                return Named(owner, name, inspect.getattr_static(owner, name, child), True)
        case ast.Subscript(inner, key):
            _, _, owner, is_exact = resolve(inner, variables)
            if is_exact and isinstance(owner, dict) and isinstance(key, ast.Constant):
                return Named(owner, f"[{key.value!r}]", owner.get(key.value), True)
            return Named(value=owner)
    return Named()


def parse(code: CodeType) -> tuple[ast.AST, ...]:
    """Nothing if it has no source. Python 3.10 cannot tell the lambdas of one line apart."""
    if code.co_name != "<lambda>":
        return _parse_function(code, code.co_filename)
    spans = [x for x in getattr(code, "co_positions", tuple)() if x[2] != x[3]]
    return tuple(
        each
        for each in ast.walk(parse_file(code))
        if isinstance(each, ast.Lambda) and each.lineno == code.co_firstlineno
        if not spans or any(_span(x) in spans for x in ast.walk(each.body))
    )


def parse_file(code: CodeType) -> ast.AST:
    return _parse_text("".join(linecache.getlines(code.co_filename)))


@lru_cache(maxsize=256)
def _parse_function(code: CodeType, _file: str) -> tuple[ast.AST, ...]:
    with suppress(OSError):
        return (_parse_text(textwrap.dedent(inspect.getsource(code))),)
    return ()


@lru_cache(maxsize=64)
def _parse_text(text: str) -> ast.AST:
    """Python 3.11 raises SystemError if anything else parses meanwhile, as a traceback does.

    Only a collection can run other code, or let another thread run, in the middle of a parse.
    """
    with suppress(SyntaxError), _PARSING, without_collector():
        return ast.parse(text)
    return ast.Module([], [])


def _span(node: ast.AST) -> tuple[int | None, ...]:
    names = "lineno", "end_lineno", "col_offset", "end_col_offset"
    return tuple(getattr(node, name, None) for name in names)
