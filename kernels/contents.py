"""All that a model holds: its attributes, and the variables and constants that its code names.

The user's own code is read, to learn which of these it uses and which it changes. A library's
objects are only looked through, and those of Python and of tempoact not at all.
"""

import ast
import inspect
import sys
import textwrap
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tempoact.kernels.model import Model

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)

_SERVING = ("open", "step", "commit", "record", "redo", "export", "restore", "__call__", "forward")
_CHANGING = "add append appendleft clear copy_ extend fill fill_ insert pop put setdefault update"
_LONG = 64  # a container of more scalars than this is one value

_Variables = dict[str, tuple[Any, Any]]  # each one's owner and value


@dataclass(eq=False)
class Place:
    path: str
    value: Any
    is_own: bool  # the user's code keeps it here, and not a library's
    parent: "Place | None" = None
    owner: Any = None  # the object, container, module or closure's cell that has it
    name: str = ""

    def lineage(self) -> Iterator["Place"]:
        yield self
        yield from self.parent.lineage() if self.parent else ()


class Contents:
    def __init__(self, root: Any, path: str, skipped: Iterable[Any] = ()) -> None:
        self.places: list[Place] = []
        self.names = {*_SERVING, "close", "check_input"}  # all that the code for serving mentions
        self.receivers: set[int] = set()  # the objects whose methods are part of that code
        self._rebound: set[tuple[int, str]] = set()
        self._changed: set[int] = set()
        code = getattr(root, "func", root)
        self._package = _package_of(code if inspect.isroutine(code) else type(code))
        self._seen: dict[int, Any] = {}
        self._skipped = set(map(id, skipped))
        self._waiting = deque([Place(path, root, True)])
        self._methods: list[tuple[Place, str, FunctionType]] = []
        self._loading: set[str] = set()
        while self._waiting:
            self._visit(self._waiting.popleft())
            while not self._waiting and (
                called := [x for x in self._methods if x[1] in self.names]
            ):
                self._methods = [each for each in self._methods if each[1] not in self.names]
                for place, _, method in called:
                    self._read(place, method, place.value)

    def is_written(self, place: Place) -> bool:
        """Whether serving changes it, as it does a cache or a counter."""
        return any(
            id(each.value) in self._changed or (id(each.owner), each.name) in self._rebound
            for each in place.lineage()
        )

    def _visit(self, place: Place) -> None:
        value = place.value
        if id(value) in self._skipped or len(list(place.lineage())) > _LONG:
            return
        self.places.append(place)
        if (
            id(value) in self._seen
            or isinstance(value, SCALARS)
            or is_array(value)
            or is_table(value)
        ):
            return
        self._seen[id(value)] = value  # which keeps its id from being used again
        if isinstance(value, dict | list | tuple | deque | np.lib.npyio.NpzFile):
            keyed = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            for position, (key, item) in enumerate(keyed):
                shown = repr(key) if isinstance(key, str | int) else position
                path, name = f"{place.path}[{shown}]", f"[{shown}]"
                self._waiting.append(Place(path, item, place.is_own, place, value, name))
        elif isinstance(value, FunctionType):
            self._read(place, value, None)
        elif isinstance(value, MethodType | partial):
            parts = ("func", "args", "keywords") if isinstance(value, partial) else ("__self__",)
            self.names.add(getattr(value, "__name__", ""))
            self._add(place, None, {name: getattr(value, name) for name in parts}, place.is_own)
        elif isinstance(value, SimpleNamespace | Namespace):
            self._add(place, value, vars(value), place.is_own)
        elif not isinstance(value, type | ModuleType):
            self._look_into(place)

    def _look_into(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        package = _package_of(kind)
        is_closed = package in sys.stdlib_module_names or package == "tempoact"
        if is_closed and place.parent and not self._is_own(kind):
            return
        shared: dict[str, Any] = {}
        for base in filter(self._is_own, reversed(kind.__mro__)):
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if isinstance(function, FunctionType):
                    self._methods.append((place, name, function))
                    if name in ("__init__", "load"):
                        self._loading.update(_names_in(function.__code__))
                elif not name.startswith(("__", "_abc_")):
                    shared[name] = member
        own = _attributes(value)
        if isinstance(value, Model):  # the runtime compares what a model declares by itself
            own, shared = ({k: x[k] for k in x if k not in vars(Model)} for x in (own, shared))
        self._add(place, kind, {k: shared[k] for k in shared if k not in own}, True)
        self._add(place, value, own, self._is_own(kind))

    def _add(self, parent: Place, owner: Any, members: Mapping[str, Any], is_own: bool) -> None:
        for name, value in list(members.items()):
            self._waiting.append(Place(f"{parent.path}.{name}", value, is_own, parent, owner, name))

    def _read(self, place: Place, function: FunctionType, receiver: Any) -> None:
        code, is_own = function.__code__, self._is_own(function)
        module = sys.modules.get(function.__module__)
        variables: _Variables = {}
        names = _names_in(code) if is_own else []
        self.names.update(names)
        for name in filter(function.__globals__.__contains__, names):
            variables[name] = module, function.__globals__[name]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has not been assigned yet
                variables[name] = cell, cell.cell_contents
        if is_own:
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            variables |= {x.name: (None, x.default) for x in parameters if x.default is not x.empty}
        for name, (owner, value) in variables.items():
            self._waiting.append(Place(name, value, is_own, place, owner, name))
            if isinstance(value, type | ModuleType) and self._is_own(value):
                members = {each: vars(value)[each] for each in names if each in vars(value)}
                self._add(self._waiting[-1], value, members, True)
            elif isinstance(value, FunctionType) and not is_own and receiver is not None:
                self._methods.append((place, "__call__", value))  # a method under its decorator
                self._seen[id(value)] = value
        if receiver is not None and code.co_argcount:
            variables[code.co_varnames[0]] = None, receiver
            self.receivers.add(id(receiver))
        # What `load` calls may fill in the weights, though serving calls it too.
        if is_own and (function.__name__ not in self._loading or function.__name__ in _SERVING):
            with suppress(OSError, SyntaxError):  # it has no source
                tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
                for target, is_rebound in _targets(tree):
                    self._note_write(target, is_rebound, variables)

    def _note_write(self, target: ast.expr, is_rebound: bool, variables: _Variables) -> None:
        owner, name, value, is_exact = _resolve(target, variables)
        if is_rebound and is_exact:
            self._rebound |= {(id(owner), name), (id(type(owner)), name)}
        elif is_array(value) or isinstance(value, CONTAINERS):
            self._changed.add(id(value))

    def _is_own(self, code: Any) -> bool:
        """Whether a function, class or module is the user's: the model's, or not installed."""
        package = _package_of(code)
        if package in ("tempoact", "torch") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or "-packages" not in file


def is_array(value: Any) -> bool:
    """Of NumPy, torch, JAX or any other library."""
    return hasattr(type(value), "__array__")


def is_table(value: Any) -> bool:
    """Whether it is a set, or a long container of scalars, such as a vocabulary."""
    if isinstance(value, set | frozenset):
        return all(isinstance(each, SCALARS) for each in value)
    if not isinstance(value, CONTAINERS) or len(value) <= _LONG:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return all(isinstance(each, SCALARS) for each in items)


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and "__slots__" in vars(base):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    if "_non_persistent_buffers_set" not in found:
        return found
    # A torch module, whose weights are those of its state_dict.
    if type(value).__module__.startswith(("torch.jit", "torch.ao")):
        return dict(value.state_dict())
    computed = found.pop("_non_persistent_buffers_set")
    for table in ("_modules", "_parameters", "_buffers"):
        found |= found.pop(table)
    return {name: found[name] for name in found if name not in computed}


def _package_of(code: Any) -> str:
    module = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
    return str(module).partition(".")[0]


def _names_in(code: CodeType) -> list[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]


def _targets(tree: ast.AST) -> Iterable[tuple[ast.expr, bool]]:
    """What the code assigns to, and with False what it changes in place."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([target], ast.Call(ast.Attribute(source))) if _same(source, target):
                pass  # as in self.weights = self.weights.to(device)
            case ast.Assign(targets):
                for target in targets:
                    yield from ((each, True) for each in getattr(target, "elts", [target]))
            case ast.AugAssign(target) | ast.AnnAssign(target):
                yield target, True
            case ast.Call(ast.Attribute(target, method)) if method in _CHANGING.split():
                yield target, False
            case ast.keyword("out", target):
                yield target, False


def _resolve(node: ast.expr, variables: _Variables) -> tuple[Any, str, Any, bool]:
    """An expression's owner, name and value. With False, it is some item of that value."""
    match node:
        case ast.Name(name) if name in variables:
            return variables[name][0], name, variables[name][1], True
        case ast.Call(ast.Name("type"), [inner]):
            return _resolve(inner, variables)
        case ast.Attribute(inner, name):
            _, _, owner, is_exact = _resolve(inner, variables)
            if is_exact:
                return owner, name, inspect.getattr_static(owner, name, None), True
        case ast.Subscript(inner, key):
            _, _, owner, is_exact = _resolve(inner, variables)
            if is_exact and isinstance(owner, dict) and isinstance(key, ast.Constant):
                return owner, f"[{key.value!r}]", owner.get(key.value), True
            return None, "", owner, False
    return None, "", None, False


def _same(first: ast.expr, second: ast.expr) -> bool:
    return ast.unparse(first) == ast.unparse(second)
