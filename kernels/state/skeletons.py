"""A model's state, taken apart into a skeleton and leaves, and put together again exactly.

The skeleton is JSON text: `{"tree": node, "leaves": [spec, ...]}`. A node is whatever JSON holds
faithfully, or else an object of one entry, such as `{"tuple": [...]}` or `{"leaf": 0}`. Arrays,
tensors, NumPy scalars and bytes are leaves. Whatever acts as a plain array, such as a memmap, comes
back as one. Parts stay tied: a dict or a list that appears twice is `{"same": n}` the second time,
and an array that lies within another is `{"view": [leaf, offset, shape, strides]}`.

A skeleton holds no code, so a defaultdict comes back as a plain dict unless its factory is one of
a few built-in types.
"""

import math
import re
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from tempoact.errors import Error
from tempoact.kernels.model import Tree
from tempoact.kernels.state.leaves import Leaf, LeafSpec, as_byte_tensor, describe, rebuild
from tempoact.kernels.state.ties import View, find_views, take_view

if TYPE_CHECKING:
    from torch import Tensor

MAX_DEPTH = 64
_SHORT_CHARACTERS = 16 * 1024

_Notes = TypeVar("_Notes")

_SURROGATE = re.compile("[\ud800-\udfff]")  # legal in a str, but not in UTF-8
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)
_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, str, tuple)}


class _Parts(msgspec.Struct):
    """A skeleton, of which a reader parses only what it needs."""

    tree: msgspec.Raw
    leaves: msgspec.Raw
    notes: msgspec.Raw = msgspec.Raw(b"{}")


class _Found(NamedTuple):
    leaves: list[tuple[LeafSpec, Leaf, dict[str, Any]]]  # each with its node
    containers: dict[int, int]  # by id: the order in which dicts and lists were finished


class _Built(NamedTuple):
    leaves: dict[int, Any]
    unplaced: set[int]
    containers: list[Any] | None  # None refuses ties


def flatten(tree: Tree) -> tuple[str, list[Leaf]]:
    """Return a state's skeleton and its leaves, which are not copied."""
    found = _Found([], {})
    root, leaves = _to_node(tree, "state", 0, found), found.leaves
    arrays = [leaf if spec.kind in ("array", "tensor") else None for spec, leaf, _ in leaves]
    if len(leaves) > 1 and (views := find_views(arrays)):
        kept = [position for position in range(len(leaves)) if position not in views]
        for number, position in enumerate(kept):
            leaves[position][2]["leaf"] = number
        for position, (whole, view) in views.items():
            spec, _, node = leaves[position]
            del node["leaf"]
            shape, strides = ([each[axis] for axis in spec.axes] for each in view[1:])
            node["view"] = [leaves[whole][2]["leaf"], view.offset, shape, strides]
        leaves = [leaves[position] for position in kept]
    skeleton = msgspec.json.encode({"tree": root, "leaves": [each[0] for each in leaves]})
    return skeleton.decode(), [each[1] for each in leaves]


def unflatten(skeleton: str, buffers: Sequence[Leaf], device: str, *, ties: bool = True) -> Tree:
    """Rebuild a state from one flat uint8 buffer for each leaf, which it may keep.

    Tensors that lived on an accelerator go to `device`. Refuse `ties` in what will be copied part
    by part, since they could make a small file endlessly large.
    """
    root, specs = (_read_short if len(skeleton) <= _SHORT_CHARACTERS else _read)(skeleton)
    if [len(buffer) for buffer in buffers] != [spec.nbytes for spec in specs]:
        raise Error("bad_snapshot", "the state's buffers do not have the sizes in its skeleton")
    leaves = {n: rebuild(spec, buffers[n], device) for n, spec in enumerate(specs)}
    built = _Built(leaves, set(leaves), [] if ties else None)
    try:
        tree = _from_node(root, 0, built)
        if built.unplaced:
            raise ValueError(f"{len(built.unplaced)} leaves have no place in the tree")
    except (LookupError, TypeError, ValueError, struct.error, msgspec.ValidationError) as error:
        raise _malformed(error) from None
    return tree


def with_notes(skeleton: str, notes: Any) -> str:
    """Whatever carries the state then carries these, unread."""
    text = msgspec.json.encode(notes).decode()
    return skeleton if text == "{}" else f'{skeleton[:-1]},"notes":{text}}}'


def read_notes(skeleton: str, kind: type[_Notes]) -> _Notes:
    notes: _Notes = _parse(_parse(skeleton, _Parts).notes, kind)
    return notes


def leaf_specs(skeleton: str) -> list[LeafSpec]:
    if len(skeleton) <= _SHORT_CHARACTERS:
        return list(_read_short(skeleton)[1])
    return _parse_specs(_parse(skeleton, _Parts).leaves)


def leaf_bytes(skeleton: str) -> list[int]:
    return [spec.nbytes for spec in leaf_specs(skeleton)]


def has_tensors(skeleton: str) -> bool:
    return any(spec.kind == "tensor" for spec in leaf_specs(skeleton))


def as_byte_tensors(leaves: Sequence[Leaf]) -> "list[Tensor]":
    """Return each leaf as a flat uint8 tensor, copying only those whose layout demands it."""
    return [as_byte_tensor(leaf) for leaf in leaves]


def state_bytes(tree: Tree) -> int:
    """Add up the leaves' bytes. What `flatten` would refuse counts as nothing."""

    nbytes, values, seen = 0, [tree], set[int]()
    for value in values:  # which grows
        if type(value) not in _CONTAINERS:
            nbytes += described[0].nbytes if (described := describe(value, "")) else 0
        elif id(value) not in seen:
            seen.add(id(value))
            values += value.values() if isinstance(value, dict) else value
    return nbytes


def _to_node(value: Any, path: str, depth: int, found: _Found) -> Any:
    # Types must match exactly: a subclass would come back as its base.
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) < 2**63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if kind is str and (value.isascii() or not _SURROGATE.search(value)):
        return value
    if kind in (str, np.str_):
        return {kind.__name__: value.encode(errors="surrogatepass").hex()}
    if kind is np.bytes_:
        return {"bytes_": value.hex()}
    if kind in _CONTAINERS:
        if id(value) in found.containers:
            return {"same": found.containers[id(value)]}
        node = _container_to_node(value, path, depth + 1, found)
        if kind is not tuple:
            found.containers[id(value)] = len(found.containers)
        return node
    if described := describe(value, path):
        found.leaves.append((*described, node := {"leaf": len(found.leaves)}))
        return node
    dtype = f" of dtype {value.dtype}" if hasattr(value, "dtype") else ""
    raise _unsupported(f"{path} is a {kind.__name__}{dtype}")


def _container_to_node(container: Any, path: str, depth: int, found: _Found) -> Any:
    if depth > MAX_DEPTH:
        raise _unsupported(f"{path:.80} contains itself or nests deeper than {MAX_DEPTH} levels")
    if not isinstance(container, dict):
        items = [_to_node(item, f"{path}[{n}]", depth, found) for n, item in enumerate(container)]
        return items if type(container) is list else {"tuple": items}
    entries = []
    for key, item in container.items():
        if type(key) not in (str, int):
            raise _unsupported(f"{path} has the {type(key).__name__} {key!r:.40} as a key")
        entries.append(
            [_to_node(key, path, depth, found), _to_node(item, f"{path}[{key!r}]", depth, found)]
        )
    if type(container) is OrderedDict:
        return {"OrderedDict": entries}
    if type(container) is defaultdict:
        for name, factory in _FACTORIES.items():
            if container.default_factory is factory:
                return {"defaultdict": [name, entries]}
    return {"dict": entries}


def _from_node(node: Any, depth: int, built: _Built) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    if type(node) not in (dict, list):
        return node
    if type(node) is dict and len(node) == 1 and "leaf" in node:  # the commonest, by far
        built.unplaced.remove(node["leaf"])
        return built.leaves[node["leaf"]]
    match node:
        case {"same": int(number)} if built.containers is not None:
            return built.containers[number]
        case {"view": [number, *view]} if built.containers is not None:
            return take_view(built.leaves[number], msgspec.convert(view, View))
    value = _build(node, depth, built)
    if isinstance(value, dict | list) and built.containers is not None:
        built.containers.append(value)
    return value


def _build(node: Any, depth: int, built: _Built) -> Any:
    if type(node) is list:
        return [_from_node(item, depth + 1, built) for item in node]
    [(tag, body)] = node.items()
    match tag:
        case "dict":
            return {
                _from_node(key, depth + 1, built): _from_node(item, depth + 1, built)
                for key, item in body
            }
        case "OrderedDict":
            return OrderedDict(_build({"dict": body}, depth, built))
        case "defaultdict":
            factory, entries = body
            return defaultdict(_FACTORIES[factory], _build({"dict": entries}, depth, built))
        case "tuple":
            return tuple(_from_node(item, depth + 1, built) for item in body)
        case "int":
            return int(body, 16)
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "str" | "str_":
            text = bytes.fromhex(body).decode(errors="surrogatepass")
            return text if tag == "str" else np.str_(text)
        case "bytes_":
            return np.bytes_(bytes.fromhex(body))
    raise ValueError(f"unknown tag {tag!r:.40}")


def _read(skeleton: str) -> tuple[Any, list[LeafSpec]]:
    parts = _parse(skeleton, _Parts)
    return _parse(parts.tree, Any), _parse_specs(parts.leaves)


_read_short = lru_cache(maxsize=16)(_read)  # a vector's rows often have one skeleton


def _parse(text: str | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _malformed(error) from None


def _parse_specs(text: msgspec.Raw) -> list[LeafSpec]:
    specs: list[LeafSpec] = _parse(text, list[LeafSpec])
    try:
        for spec in specs:
            spec.check()
    except (TypeError, ValueError) as error:
        raise _malformed(error) from None
    return specs


def _malformed(cause: Exception) -> Error:
    return Error("bad_snapshot", f"the state's skeleton is corrupt: {cause!r:.200}")


def _unsupported(what: str) -> Error:
    return Error(
        "model_error",
        f"{what}, which cannot be saved or moved; have the model's export() turn it into plain "
        "dicts, lists, arrays, tensors and scalars, and its restore() turn them back",
    )
