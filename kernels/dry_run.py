"""What a model's examples show of its shapes, and of how it treats a state."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Final, Model, Tree
from tempoact.kernels.state.skeletons import as_byte_tensors, flatten

_MOST_EXAMPLES = 3
_SCALARS = (type(None), bool, int, float, complex, str)


def find_export_error(model: Model, device: Device) -> Exception | None:
    """Why a state that has made a chunk could not be saved or moved."""
    with _opened(model) as states:
        ((states[0], _),) = model.step(list(states), [model.example_inputs[0]])
        model.commit(list(states))
        try:
            flatten(model.export(states[0]))
        except Exception as error:
            device.check_after(error)
            return error
    return None


def first_output(model: Model) -> dict[str, Any]:
    with _opened(model) as states:
        ((states[0], output),) = model.step(list(states), [model.example_inputs[0]])
        model.commit(list(states))
    return output if isinstance(output, dict) else {}  # serving will say what is wrong with it


def signature(tree: Tree, name: str, *, from_axis: int = 0) -> dict[str, str]:
    """Each leaf's type and shape, by its path."""
    if isinstance(tree, Mapping):
        parts = (signature(tree[key], f"{name}[{key!r}]", from_axis=from_axis) for key in tree)
        return {path: leaf for part in parts for path, leaf in part.items()}
    if hasattr(type(tree), "ndim"):
        return {name: f"{tree.dtype}{list(tree.shape[from_axis:])}"}
    return {name: type(tree).__name__}


def spoils_states(model: Model, device: Device) -> bool:
    """Whether a step changes the state that it is given in a way that a retry would notice.

    A change may show in the state, or only in the retry's output, as when the state is a slot's
    number. A twin that is never retried tells that from a model that is merely random.
    """
    examples = model.example_inputs[:_MOST_EXAMPLES]
    twins = []
    with _opened(model) as states:
        for value in [examples[0], *examples]:  # a first chunk is special
            ((states[0], output),) = model.step(list(states), [value])
            twins.append((value, _digest(output)))
            model.commit(list(states))
            if isinstance(output, Final):
                break
    with _opened(model) as states:
        for value, twins_output in twins:
            before, tries = _state_digest(model, states[0]), []
            for _ in range(2):
                try:
                    ((stepped, output),) = model.step(list(states), [value])
                except Exception as error:  # which the twin did not meet
                    device.check_after(error)
                    return True
                tries.append((_state_digest(model, states[0]), _digest(output)))
            (once, first_try), retry = tries
            if retry != tries[0] and (once != before or first_try == twins_output):
                return True
            states[0] = stepped
            model.commit(list(states))
    return False


@contextmanager
def _opened(model: Model) -> Iterator[list[Tree]]:
    states = [model.open(model.example_init, 0)]
    try:
        yield states
    finally:
        model.close(states[0])


def _state_digest(model: Model, state: Tree) -> int:
    """An export may have more than the state, such as its rows of an arena, or less."""
    shared = [model, *vars(model).values()]  # such as the weights, if a state refers to them
    try:
        exported = model.export(state)
    except Exception:
        exported = None
    return _digest([state, exported], shared)


def _digest(tree: Any, skipped: Sequence[Any] = ()) -> int:
    """A checksum of all that `tree` holds, even in objects such as a KV cache."""
    digest, waiting = 0, [tree]
    seen = {id(each): each for each in skipped}  # which also keeps an id from being used again
    while waiting:
        value = waiting.pop()
        content: Any = repr(value if isinstance(value, _SCALARS) else type(value)).encode()
        if isinstance(value, bytes):
            content = value
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = value.tobytes()
        elif hasattr(type(value), "data_ptr"):  # a torch tensor
            content = as_byte_tensors([value])[0].numpy(force=True)
        elif not isinstance(value, _SCALARS) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _members(value)
        digest = zlib.crc32(content, digest)
    return digest


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    try:
        recipe = value.__reduce_ex__(4)[1:]  # as `copy` takes an object apart
    except Exception:  # a lock, a class or a function
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]
