"""What decides the results of a library's objects, beyond the arrays among their attributes."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tempoact.kernels.contents import is_array, is_plain
from tempoact.kernels.state.checksums import checksum

_SHOWN = (Decimal, Fraction, attrgetter, itemgetter, range, re.Pattern, slice, timedelta)
_VOCABULARIES = ("get_vocab", "serialized_model_proto", "token_byte_values")
_UNIMPORTANT = ("inplace", "device")


def is_shown_whole(value: Any) -> bool:
    """Whether its `repr` is all of it."""
    return isinstance(value, (*_SHOWN, np.dtype)) or str(type(value)) == "<class 'torch.dtype'>"


def read_settings(value: Any) -> list[Any]:
    """As plain data. Most objects have none, since a client's or a pool's are not the model's."""
    kind, found = type(value), list[Any]()
    with suppress(Exception):  # each library fails in its own way, and what was read still counts
        for name in (each for each in _VOCABULARIES if hasattr(kind, each)):
            words = getattr(value, name)()
            found.append(sorted(words.items()) if isinstance(words, dict) else words)
        if kind.__module__.startswith("torch.jit"):
            found += _read_script(value)
        elif kind.__module__.startswith("torch.fx") and hasattr(kind, "graph"):
            found += [x for node in value.graph.nodes for x in node.args if is_plain(x)]
        elif hasattr(kind, "named_buffers") and kind.__module__.startswith("torch.nn."):
            found += _read_layer(value)
    return found


def _read_layer(layer: Any) -> Iterator[Any]:
    """Defaults are left out, so that a release of torch with one more setting changes nothing."""
    if not any(True for _ in layer.children()):
        yield type(layer).__name__
    for name, parameter in inspect.signature(type(layer).__init__).parameters.items():
        value = vars(layer).get(name, parameter.default)
        if name not in _UNIMPORTANT and is_plain(value) and value != parameter.default:
            yield name, value


def _read_script(script: Any) -> Iterator[Any]:
    """Tracing and freezing turn weights into the constants of a graph."""
    for module in script.modules():
        with suppress(AttributeError, RuntimeError):  # it has no `forward`
            graph = module.graph
            values = [x.output().toIValue() for x in graph.findAllNodes("prim::Constant")]
            values += [getattr(module, x.s("name"), 0) for x in graph.findAllNodes("prim::GetAttr")]
            for value in values:
                for each in value if isinstance(value, list) else [value]:
                    if is_array(each) or type(each) in (int, float):
                        yield checksum(each) if is_array(each) else each
