"""What a model holds that is no part of its weights, as the source of its own code shows.

That is what serving writes to, such as a cache or a counter, and what loading leaves to chance,
such as the time or an array that was never filled. Whatever is in doubt stays among the weights.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from tempoact.kernels.contents import (
    CONTAINERS,
    SERVING,
    Contents,
    Place,
    Routine,
    Variables,
    is_array,
    names_in,
)

_CALLS = ("__call__", "forward")
_CHANGING = {"append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update"}
_CHANGING |= {"copy_", "fill", "fill_", "put", "zero_"}
_OF_THIS_PROCESS = {"time", "time_ns", "monotonic", "perf_counter", "now", "gethostname", "uuid4"}
_UNFILLED = {"empty", "empty_like"}
_READING_BY_NAME = {"getattr", "vars", "__dict__"}


class Scratch:
    def __init__(self, contents: Contents) -> None:
        self._variables: set[tuple[int, str]] = set()  # by their owners' ids and their names
        self._values: set[int] = set()
        root = contents.places[0].value
        self._called = {(id(root), name) for name in SERVING}
        for place in contents.places:
            if inspect.ismethod(place.value):
                self._called.add((id(place.value.__self__), place.value.__name__))
        waiting = contents.routines
        while called := [each for each in waiting if self._is_called(each, contents.loading)]:
            waiting = [each for each in waiting if not self._is_called(each, contents.loading)]
            for routine in called:
                self._note_serving(routine)
        self._note_loading(waiting + contents.idle)

    def __contains__(self, place: Place) -> bool:
        return any(
            id(each.value) in self._values or (id(each.owner), each.name) in self._variables
            for each in place.lineage()
        )

    def _is_called(self, routine: Routine, loading: set[str]) -> bool:
        """A name alone does not show it: a dict's `update` is not the one that trains a network."""
        if routine.name in loading and routine.name not in (*SERVING, *_CALLS):
            return False  # what `load` calls may fill in the weights, though serving calls it too
        is_entry = routine.receiver is None or routine.name in _CALLS
        return is_entry or (id(routine.receiver), routine.name) in self._called

    def _note_serving(self, routine: Routine) -> None:
        variables = routine.variables
        for node in _live_nodes(routine):
            if isinstance(node, ast.Attribute):
                self._called.add((id(_resolve(node, variables)[0]), node.attr))
            for target, is_rebound in _targets(node, variables):
                owner, name, value, is_exact = _resolve(target, variables)
                if is_rebound and is_exact:
                    self._variables |= {(id(owner), name), (id(type(owner)), name)}
                elif is_array(value) or isinstance(value, CONTAINERS):
                    self._values.add(id(value))

    def _note_loading(self, routines: list[Routine]) -> None:
        read = {x for each in routines for x in names_in(each.function.__code__, "LOAD_")}
        for routine in routines:
            is_plain = (_OF_THIS_PROCESS | _UNFILLED).isdisjoint(routine.function.__code__.co_names)
            for node in () if is_plain else _live_nodes(routine):
                match node:
                    case ast.Assign([target], ast.Call(ast.Attribute(_, call) | ast.Name(call))):
                        owner, name, _, is_exact = _resolve(target, routine.variables)
                        is_unfilled = call in _UNFILLED and not read & {name, *_READING_BY_NAME}
                        if is_exact and (is_unfilled or call in _OF_THIS_PROCESS):
                            self._variables.add((id(owner), name))


@lru_cache(maxsize=256)
def _parse(code: CodeType) -> tuple[ast.AST, ...]:
    with suppress(OSError, SyntaxError):  # it has no source
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        if code.co_name == "<lambda>":  # whose source is its whole statement
            return tuple(each for each in ast.walk(tree) if isinstance(each, ast.Lambda))
        return (tree,)
    return ()


def _live_nodes(routine: Routine) -> list[ast.AST]:
    """Without what a constant flag turns off, as in `if self.training:`."""
    code = routine.function.__code__
    nodes, assigned = list(_parse(code)), names_in(code, "STORE_")
    for node in nodes:  # which grows
        if isinstance(node, ast.If):
            _, name, flag, is_exact = _resolve(node.test, routine.variables)
            if is_exact and isinstance(flag, bool) and name not in assigned:
                nodes += node.body if flag else node.orelse
                continue
        nodes += ast.iter_child_nodes(node)
    return nodes


def _targets(node: ast.AST, variables: Variables) -> Iterator[tuple[ast.expr, bool]]:
    """What it assigns to, and with False what it changes in place."""
    match node:
        case ast.Assign([target], value) if _converts(value, target):
            if isinstance(_resolve(target, variables)[2], int | float):
                yield target, True
        case ast.Assign(targets):
            for target in targets:
                yield from ((each, True) for each in getattr(target, "elts", [target]))
        case ast.AugAssign(target) | ast.AnnAssign(target):
            yield target, True
        case ast.Call(ast.Attribute(target, method)):
            # A tensor's `add` changes nothing.
            is_added_to = method == "add" and isinstance(_resolve(target, variables)[2], set)
            if is_added_to or method in _CHANGING:
                yield target, False
        case ast.keyword("out", target):
            yield target, False


def _converts(value: ast.expr, target: ast.expr) -> bool:
    """As in `net = net.to(device).eval()` or `net = torch.compile(net)`."""
    match value:
        case ast.Call(function, arguments):
            sources = [*arguments[:1], getattr(function, "value", function)]
            return any(
                ast.unparse(x) == ast.unparse(target) or _converts(x, target) for x in sources
            )
    return False


def _resolve(node: ast.expr, variables: Variables) -> tuple[Any, str, Any, bool]:
    """An expression's owner, name and value. With False, it is some item of that value."""
    match node:
        case ast.Name(name) if name in variables:
            return variables[name][0], name, variables[name][1], True
        case ast.Call(ast.Name("type"), [inner]):
            return _resolve(inner, variables)
        case ast.Attribute(inner, name):
            _, _, owner, is_exact = _resolve(inner, variables)
            if is_exact:
                children = inspect.getattr_static(owner, "_modules", None)  # of a torch module
                child = children.get(name) if isinstance(children, dict) else None
                return owner, name, inspect.getattr_static(owner, name, child), True
        case ast.Subscript(inner, key):
            _, _, owner, is_exact = _resolve(inner, variables)
            if is_exact and isinstance(owner, dict) and isinstance(key, ast.Constant):
                return owner, f"[{key.value!r}]", owner.get(key.value), True
            return None, "", owner, False
    return None, "", None, False
