"""What a serving model keeps outside its states, and the names that its code gives to fields."""

import dis
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tempoact.kernels.contents import Contents, functions_of, globals_of
from tempoact.kernels.model import Model
from tempoact.kernels.state.digests import Reading, is_generator, read

_TALLIES = (type(None), bool, int, float, list, deque)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Footprint:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._kinds = type(model).__mro__[: type(model).__mro__.index(Model)]
        contents = Contents(model, "self")
        self.places = contents.places
        methods = [y for x in self._kinds for each in vars(x).values() for y in functions_of(each)]
        methods += [function for _, function, *_ in contents.routines]
        self._functions: list[FunctionType] = list(dict.fromkeys(methods))
        idle = {each.function for each in contents.idle}
        self._serving = [each for each in self._functions if each not in idle]
        owned = (x for x in self.places if isinstance(x.owner, type | ModuleType | CellType))
        self._variables = {
            (id(x.owner), x.name): x.owner for x in owned if x.is_own and x.owner not in self._kinds
        }

    @cached_property
    def field_names(self) -> frozenset[str]:
        """A dict with only such keys is a record, so the order of its keys means nothing."""
        codes = (y for each in self._functions for y in _codes(each.__code__))
        return frozenset(y for x in codes for y in _texts((x.co_consts, x.co_names)))

    def read(self) -> Reading:
        """All that its code can keep between calls, but for random generators and tallies."""
        tables = [vars(each) for each in (self._model, *self._kinds)]
        tables += map(globals_of, self._functions)  # also those that are new
        kept = [
            (name, value)
            for table in tables
            for name, value in list(table.items())
            if not name.startswith(("__", "_abc_"))
        ]
        for (_, name), owner in self._variables.items():
            with suppress(AttributeError, ValueError):  # it has been deleted
                value = getattr(owner, "cell_contents" if isinstance(owner, CellType) else name)
                kept.append((name, value))
        for each in self._functions:
            kept += [("", each.__defaults__)] * bool(each.__defaults__) + list(vars(each).items())
        values = [
            value
            for name, value in kept
            if not (_is_code(value) or (name in self._tallies and type(value) in _TALLIES))
        ]
        return read(values, lambda value: value is self._model or is_generator(value))

    @cached_property
    def _tallies(self) -> set[str]:
        """The attributes that serving sets or adds to but never reads, such as a count of calls."""
        written, used = set[str](), set[str]()
        for code in (y for each in self._serving for y in _codes(each.__code__)):
            writes, reads = _uses(code)
            written, used = written | writes, used | reads
        is_indirect = used & {"getattr", "vars", "__dict__"}
        return set() if is_indirect else written - used


@lru_cache(maxsize=4096)
def _uses(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that it writes, and the names that it reads for more than to add to them."""
    writes, reads = set(), set()
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps[-1:] + steps, steps, steps[1:], strict=False):
        is_attribute = step.opname in _LOADS
        is_added_to = before.opname == "DUP_TOP" or (before.opname, before.arg) == ("COPY", 1)
        is_added_to |= after.opname in _LOADS and after.argval == "append"
        if step.opname == "STORE_ATTR" or (is_attribute and is_added_to):
            writes.add(step.argval)
        elif step.opcode in dis.hasname:
            reads.add(step.argval)
    return frozenset(writes), frozenset(reads)


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | ModuleType | type | property | staticmethod)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _codes(each) if isinstance(each, CodeType) else ()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, tuple | frozenset):
        yield from (text for each in value for text in _texts(each))
    elif isinstance(value, str):
        yield value
