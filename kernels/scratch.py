"""What a model holds that is no part of its weights, as the source of its own code shows.

That is what serving overwrites, what it keeps up from a blank start, such as a cache or a counter,
and what loading leaves to chance, such as the time or an array that was never filled. Whatever is
in doubt stays among the weights.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tempoact.kernels.contents import (
    CONTAINERS,
    SCALARS,
    SERVING,
    Contents,
    Place,
    Routine,
    Variables,
    is_array,
    names_in,
)
from tempoact.kernels.source import Named, live_nodes, parse_file, resolve

_CALLS = ("__call__", "forward")
_LOGGING = {"append", "appendleft", "clear", "extend", "insert", "put"}
_OVERWRITING = {"copy_", "fill", "fill_", "zero_"}
_AMENDING = {"pop", "setdefault", "update"}
_UNFILLED = {"empty", "empty_like", "empty_strided", "ndarray", "new_empty"}
_BLANK = {"Counter", "defaultdict", "deque", "new_zeros", "zeros", "zeros_like", *_UNFILLED}
_OF_THIS_PROCESS = {"time", "time_ns", "monotonic", "monotonic_ns", "now", "utcnow", "today"}
_OF_THIS_PROCESS |= {"perf_counter", "perf_counter_ns", "process_time", "ctime", "strftime"}
_OF_THIS_PROCESS |= {"uuid1", "uuid4", "token_hex", "token_urlsafe", "token_bytes", "urandom"}
_OF_THIS_PROCESS |= {"gethostname", "getfqdn", "node", "getuser", "cwd", "getcwd", "cpu_count"}
_OF_THIS_PROCESS |= {"getpid", "get_ident", "id"}
_CASTS = {"int", "float", "round", "str", "hex"}
_READING_BY_NAME = {"getattr", "vars", "__dict__"}


class _Marks:
    """Variables, by their owners and their names, and values wherever they are kept."""

    def __init__(self) -> None:
        self._variables: set[tuple[int, str]] = set()
        self._values: set[int] = set()

    def add_variable(self, named: Named) -> None:
        if named.is_exact:
            self._variables |= {(id(x), named.name) for x in (named.owner, type(named.owner))}

    def add_value(self, value: Any) -> None:
        if is_array(value) or isinstance(value, CONTAINERS):
            self._values.add(id(value))

    def __contains__(self, each: Named | Place) -> bool:
        return id(each.value) in self._values or (id(each.owner), each.name) in self._variables


class Scratch:
    def __init__(self, contents: Contents) -> None:
        self._scratch, self._loaded, self._by_chance = _Marks(), _Marks(), _Marks()
        self.serving, loading = _split(contents)
        loading += contents.idle
        read = {x for each in loading for x in names_in(each.function.__code__, "LOAD_")}
        for routine in loading:
            self._note_loading(live_nodes(routine), routine.variables, read)
        names = {each.function.__name__ for each in self.serving}
        for routine in self.serving:
            for nodes, variables in _surroundings(routine, names):
                self._note_loading(nodes, variables, _READING_BY_NAME)  # any code may fill these
        for routine in self.serving:
            self._note_serving(live_nodes(routine), routine.variables)

    def __contains__(self, place: Place) -> bool:
        is_chance = place in self._by_chance and not is_array(place.value)
        return is_chance or any(each in self._scratch for each in place.lineage())

    def is_written(self, named: Named) -> bool:
        return named in self._scratch

    def _note_loading(self, nodes: list[ast.AST], variables: Variables, read: set[str]) -> None:
        of_chance: set[str] = set()  # local variables
        for node in sorted(nodes, key=lambda each: getattr(each, "lineno", 0)):
            for target, value in _assignments(node):
                named = resolve(target, variables)
                if _is_chance(value, variables, of_chance):
                    of_chance.add(ast.unparse(target))
                    self._by_chance.add_variable(named)
                elif _is_made_by(value, _UNFILLED) and not read & {named.name, *_READING_BY_NAME}:
                    self._scratch.add_variable(named)
                elif not _is_made_by(value, _BLANK, SCALARS):
                    self._loaded.add_variable(named)
                    self._loaded.add_value(named.value)
                    self._loaded.add_value(named.owner)
            match node:
                case ast.Call(ast.Attribute(target, "update" | "copy_")):
                    self._loaded.add_value(resolve(target, variables).value)
                case ast.arg(name) if name in variables:
                    self._loaded.add_variable(resolve(ast.Name(name), variables))

    def _note_serving(self, nodes: list[ast.AST], variables: Variables) -> None:
        for node in nodes:
            for target, value in _assignments(node):
                named = resolve(target, variables)
                if _converts(value, target) and not isinstance(named.value, int | float):
                    continue
                if not named.is_exact:
                    is_overwritten = _is_sliced(target)
                elif isinstance(value, ast.Starred):  # one result of several, such as a new key
                    is_overwritten = True
                else:
                    is_overwritten = not _is_read_by(getattr(node, "end_lineno", 0), target, nodes)
                self._note_write(named, is_overwritten)
            match node:
                case ast.AugAssign(target):
                    self._note_write(resolve(target, variables), is_overwritten=False)
                case ast.Call(ast.Attribute(_, "copyto"), [target, *_]) | ast.keyword(
                    "out", target
                ):
                    self._scratch.add_value(resolve(target, variables).value)
                case ast.Call(ast.Attribute(target, method)):
                    value = (named := resolve(target, variables)).value
                    # A tensor's `add` changes nothing.
                    is_logged = method in _LOGGING or (method == "add" and isinstance(value, set))
                    is_amended = method in _AMENDING and named not in self._loaded
                    if is_logged or is_amended or method in _OVERWRITING:
                        self._scratch.add_value(value)

    def _note_write(self, named: Named, is_overwritten: bool) -> None:
        """To amend what was loaded, as by converting it or filling a gap, leaves it a weight."""
        is_item = is_array(named.value) and Named(value=named.owner) in self._loaded
        if is_overwritten or not (is_item or named in self._loaded):
            self._scratch.add_variable(named)
            self._scratch.add_value(None if named.is_exact else named.value)


def _split(contents: Contents) -> tuple[list[Routine], list[Routine]]:
    """Those that serving calls, and the rest. A dict's `update` is not the one that trains."""
    called = {(id(contents.places[0].value), name) for name in SERVING}
    methods = (each.value for each in contents.places if inspect.ismethod(each.value))
    called |= {(id(each.__self__), each.__name__) for each in methods}

    def is_called(routine: Routine) -> bool:
        if routine.name in contents.loading and routine.name not in (*SERVING, *_CALLS):
            return False  # what `load` calls may fill in the weights, though serving calls it too
        is_entry = routine.receiver is None or routine.name in _CALLS
        return is_entry or (id(routine.receiver), routine.name) in called

    serving: list[Routine] = []
    waiting = list(contents.routines)
    while found := list(filter(is_called, waiting)):
        serving, waiting = serving + found, [each for each in waiting if not is_called(each)]
        for routine in found:
            for node in live_nodes(routine):
                if isinstance(node, ast.Attribute):
                    called.add((id(resolve(node, routine.variables).owner), node.attr))
    return serving, waiting


def _surroundings(routine: Routine, serving: set[str]) -> Iterator[tuple[list[ast.AST], Variables]]:
    """The code that gives a routine's globals, closure and class their first values."""
    code, kind = routine.function.__code__, type(routine.receiver)
    nodes = [parse_file(code)]
    for node in nodes:  # which grows
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            encloses = node.lineno < code.co_firstlineno <= (node.end_lineno or 0)
            if isinstance(node, ast.ClassDef) and encloses:
                members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
                yield [*node.body], {name: (kind, value) for name, value in members}
                nodes += [each for each in node.body if isinstance(each, ast.FunctionDef)]
                continue
            has_globals = any(isinstance(each, ast.Global) for each in node.body)
            if node.name in serving or not (encloses or has_globals):
                continue
        nodes += () if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    yield nodes, {name: x for name, x in routine.variables.items() if x[0] is not None}


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value, which is starred if the target gets only a part of it."""
    match node:
        case ast.Assign(targets, value):
            pairs = [(target, value) for target in targets]
        case ast.AnnAssign(annotated, _, ast.expr() as value):
            pairs = [(annotated, value)]
        case _:
            return
    for pair in pairs:  # which grows
        match pair:
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                pairs += zip(targets, values, strict=True)
            case ast.Tuple(targets), value:
                pairs += [(target, ast.Starred(value)) for target in targets]
            case target, ast.Dict(keys, values):
                yield pair
                items = zip(keys, values, strict=True)
                pairs += [(ast.Subscript(target, key), value) for key, value in items if key]
            case _:
                yield pair


def _is_made_by(value: ast.expr, calls: set[str], constants: tuple[type, ...] = ()) -> bool:
    """Whether it holds nothing but the results of these calls, and constants of these types."""
    match value:
        case ast.Call(ast.Attribute(inner, "to" | "cuda" | "pin_memory" | "astype")):
            return _is_made_by(inner, calls, constants)
        case ast.Call(ast.Attribute(_, name) | ast.Name(name), arguments, keywords):
            is_empty = name in ("dict", "list", "set", "OrderedDict") and not arguments + keywords
            return name in calls or (is_empty and bool(constants))
        case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items) if items or constants:
            return all(_is_made_by(each, calls, constants) for each in items)
        case ast.ListComp(x) | ast.DictComp(_, x) | ast.UnaryOp(_, x) | ast.BinOp(ast.List() as x):
            return _is_made_by(x, calls, constants)
    return isinstance(value, ast.Constant) and isinstance(value.value, constants)


def _is_chance(value: ast.expr, variables: Variables, known: set[str]) -> bool:
    """Whether it is a value of this process's own, or no more than such a value in another form."""
    parts: list[ast.expr] = []
    match value:
        case ast.Call(ast.Name(name), parts) if name in _CASTS:
            pass
        case ast.Call(function):
            if _name_in_python(function, variables) in _OF_THIS_PROCESS:
                return True
            parts = [function.value] if isinstance(function, ast.Attribute) else []
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.FormattedValue(inner):
            parts = [inner]
        case ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.JoinedStr(parts):
            pass
    is_known = bool(known) and ast.unparse(value) in known
    return is_known or any(_is_chance(each, variables, known) for each in parts)


def _name_in_python(function: ast.expr, variables: Variables) -> str | None:
    """The name of a function of the standard library, under whatever name it was imported."""
    first, *rest = ast.unparse(function).split(".")
    if first not in variables:  # a builtin, or an import within a function
        return [first, *rest][-1] if not rest or first in sys.stdlib_module_names else None
    value = variables[first][1]
    if not (isinstance(value, type | ModuleType) or inspect.isroutine(value)):
        return None
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    is_pythons = str(module).partition(".")[0] in sys.stdlib_module_names
    return [getattr(value, "__name__", first), *rest][-1] if is_pythons else None


def _converts(value: ast.expr, target: ast.expr) -> bool:
    """As in `net = net.to(device).eval()` or `net = torch.compile(net)`."""
    match value:
        case ast.Call(function, arguments):
            sources = [*arguments[:1], getattr(function, "value", function)]
            return any(
                ast.unparse(x) == ast.unparse(target) or _converts(x, target) for x in sources
            )
    return False


def _is_sliced(target: ast.expr) -> bool:
    match target:
        case ast.Subscript(_, ast.Tuple([first, *_]) | first):
            return isinstance(first, ast.Slice) or getattr(first, "value", None) is ...
    return False


def _is_read_by(line: int, target: ast.expr, nodes: list[ast.AST]) -> bool:
    alike = (each for each in nodes if isinstance(each, type(target)) and each.lineno <= line)
    read = (each for each in alike if isinstance(getattr(each, "ctx", None), ast.Load))
    return ast.unparse(target) in map(ast.unparse, read)
