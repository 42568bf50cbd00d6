"""All that a model holds: its attributes, and the variables and constants that its code names.

The user's own code is read, to learn which of these it uses. A library's objects are only looked
through, and those of Python and of tempoact not at all.
"""

import dis
import inspect
import sys
from argparse import Namespace
from array import array
from collections import ChainMap, UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tempoact.kernels.model import Model

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
SERVING = ("open", "step", "commit", "record", "redo", "export", "restore", "close", "check_input")
CACHED: Any = type(lru_cache(print))

_MAPPINGS = (dict, ChainMap, UserDict, MappingProxyType, np.lib.npyio.NpzFile)
_WRAPPERS: Any = (staticmethod, classmethod, CACHED)
_LONG = 64  # a container of more scalars than this is one value

Variables = dict[str, tuple[Any, Any]]  # each one's owner and value


class Routine(NamedTuple):
    """One of the user's functions, or a method with its object."""

    name: str
    function: FunctionType
    receiver: Any
    variables: Variables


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
    def __init__(
        self, root: Any, path: str, skipped: Iterable[Any] = (), also: Iterable[Place] = ()
    ) -> None:
        self.places: list[Place] = []
        self.names = {*SERVING, "__call__", "forward"}  # all that the code for serving mentions
        self.receivers: set[int] = set()  # the objects whose methods are part of that code
        self.routines: list[Routine] = []  # that code
        self.loading = {"__init__", "load"}  # and all that these two mention
        code = root.func if isinstance(root, partial) else root
        self._package = _package_of(inspect.unwrap(code) if inspect.isroutine(code) else type(code))
        self._seen: dict[int, Any] = {}
        self._skipped = set(map(id, skipped))
        self._waiting = deque([Place(path, root, True), *also])
        self._methods: list[tuple[Place, str, FunctionType]] = []
        while self._waiting:
            self._visit(self._waiting.popleft())
            while not self._waiting and (
                called := [x for x in self._methods if x[1] in self.names]
            ):
                self._methods = [each for each in self._methods if each[1] not in self.names]
                for place, name, method in called:
                    self._read(place, name, method, place.value)

    @property
    def idle(self) -> list[Routine]:
        """The methods that serving never names, such as `__init__` and `load`."""
        return [
            Routine(
                name, each, place.value, _global_variables(each) | {"self": (None, place.value)}
            )
            for place, name, each in self._methods
        ]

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
        if isinstance(value, (*_MAPPINGS, list, tuple, deque, np.ndarray)):
            items = value.flat if isinstance(value, np.ndarray) else value
            keyed = list(value.items() if isinstance(value, Mapping) else enumerate(items))
            for position, (key, item) in enumerate(keyed):
                shown = repr(key) if is_plain(key) else position
                path, name = f"{place.path}[{shown}]", f"[{shown}]"
                self._waiting.append(Place(path, item, place.is_own, place, value, name))
        elif isinstance(value, FunctionType):
            self._read(place, value.__name__, value, None)
        elif isinstance(value, MethodType | partial):
            parts = ("func", "args", "keywords") if isinstance(value, partial) else ("__self__",)
            self.names.add(getattr(value, "__name__", ""))
            self._add(place, None, {name: getattr(value, name) for name in parts}, place.is_own)
        elif isinstance(value, _WRAPPERS):
            self._add(place, None, {"__wrapped__": value.__wrapped__}, place.is_own)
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
                for function in (functions := list(functions_of(member))):
                    self._methods.append((place, name, function))
                    if name in ("__init__", "load"):
                        self.loading.update(names_in(function.__code__))
                if not (functions or name.startswith(("__", "_abc_"))):
                    shared[name] = member
        own = _attributes(value)
        if isinstance(value, Model):  # the runtime compares what a model declares by itself
            own, shared = ({k: x[k] for k in x if k not in vars(Model)} for x in (own, shared))
        self._add(place, kind, {k: shared[k] for k in shared if k not in own}, True)
        self._add(place, value, own, self._is_own(kind))

    def _add(self, parent: Place, owner: Any, members: Mapping[str, Any], is_own: bool) -> None:
        for name, value in list(members.items()):
            self._waiting.append(Place(f"{parent.path}.{name}", value, is_own, parent, owner, name))

    def _read(self, place: Place, called: str, function: FunctionType, receiver: Any) -> None:
        code, is_own = function.__code__, self._is_own(function)
        variables = _global_variables(function) if is_own else {}
        names = names_in(code) if is_own else ()
        self.names.update(names)
        if "getattr" in names:
            self.names.update(x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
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
        if receiver is not None and code.co_argcount:
            variables[code.co_varnames[0]] = None, receiver
            self.receivers.add(id(receiver))
        if is_own:
            self.routines.append(Routine(called, function, receiver, variables))

    def _is_own(self, code: Any) -> bool:
        """Whether a function, class or module is the user's: the model's, or not installed."""
        package = _package_of(code)
        if package in ("tempoact", "torch") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or "-packages" not in file


def is_array(value: Any) -> bool:
    """Of NumPy, torch, JAX or any other library."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return all(isinstance(each, SCALARS) for each in value.flat)  # or else it is a container
    return hasattr(type(value), "__array__") or isinstance(value, array | bytearray | memoryview)


def is_table(value: Any) -> bool:
    """Whether it is a set, or a long container of scalars and their tuples, as a vocabulary is."""
    if isinstance(value, set | frozenset):
        return all(map(is_plain, value))
    if not isinstance(value, CONTAINERS) or len(value) <= _LONG:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return all(map(is_plain, items))


def functions_of(member: Any) -> Iterator[FunctionType]:
    """The code of a class's method or property, after that of its decorators."""
    if isinstance(member, property | staticmethod | classmethod):
        member = member.fget if isinstance(member, property) else member.__func__
    member = member.func if isinstance(member, cached_property) else member
    while isinstance(member, FunctionType):
        yield member
        member = getattr(member, "__wrapped__", None)


@lru_cache(maxsize=4096)
def names_in(code: CodeType, operation: str = "") -> tuple[str, ...]:
    """The globals and attributes that it mentions in instructions whose names begin so."""
    names = code.co_names
    if operation:
        steps = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
        names = tuple(each.argval for each in steps if each.opname.startswith(operation))
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return *names, *(name for each in nested for name in names_in(each, operation))


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that it uses, and not those that only share a name with an attribute."""
    code, table = function.__code__, function.__globals__
    names = *names_in(code, "LOAD_GLOBAL"), *names_in(code, "STORE_GLOBAL")
    return {name: table[name] for name in names if name in table}


def _global_variables(function: FunctionType) -> Variables:
    module = sys.modules.get(function.__module__)
    return {name: (module, value) for name, value in globals_of(function).items()}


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
    if isinstance(code, FunctionType):  # a decorator's wrapper claims the module of what it wraps
        return str(code.__globals__.get("__name__")).partition(".")[0]
    module = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
    return str(module).partition(".")[0]


def is_plain(value: Any) -> bool:
    """Whether it has no parts that can change, and the same `repr` in every process."""
    is_tuple = isinstance(value, tuple) and all(map(is_plain, value))
    return is_tuple or isinstance(value, (*SCALARS, Enum, np.number))
