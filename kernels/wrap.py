"""A plain batched function, or a torch module, as a model."""

import math
import sys
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from tempoact.arrays import as_array
from tempoact.errors import Error
from tempoact.kernels.model import Model, Tree

# What the policy is told of an input that comes from no control loop.
_NO_CONTROL = {"episode": 0, "step": 0, "delay": 0}


def wrap(
    policy: Callable[..., Any], example: Tree, *, rate: float, with_control: bool = False
) -> Model:
    """Make a model of a policy that maps a batch of observations to a batch of action chunks.

    `example` is one observation: an array, or nested dicts of arrays, numbers and text. Inputs
    must have its keys and shapes. The policy gets them stacked, as tensors if it is a
    `torch.nn.Module`, and returns a `[batch, horizon, ...]` array or a dict of such arrays.
    `with_control` adds a second argument, with what real-time chunking needs.
    """
    if not callable(policy):
        raise Error("bad_config", f"a policy must be callable, not a {type(policy).__name__}")
    if not (isinstance(rate, int | float | np.integer | np.floating) and 0 < rate < math.inf):
        raise Error("bad_config", f"rate must be a positive number, not {rate!r:.60}")
    torch = sys.modules.get("torch")
    kind = _WrappedModule if torch and isinstance(policy, torch.nn.Module) else _Wrapped
    return kind(policy, example, float(rate), with_control)


class _Wrapped(Model):
    recovery = "reopen"  # old observations are of no use to a robot

    def __init__(self, policy: Any, example: Tree, rate: float, with_control: bool) -> None:
        try:
            self._template = _to_arrays(example, "example")
            self.example_inputs = [_conform(self._template, self._template, "example")]
        except ValueError as error:
            raise Error("bad_config", f"the example is no observation: {error}") from None
        self.rate = rate
        self._policy = policy
        self._with_control = with_control

    def load(self, device: str) -> None:
        [(_, output)] = self.step([self.open(None, 0)], list(self.example_inputs))
        self.chunk_items = len(next(iter(output.values())))

    def open(self, init: Tree, seed: int) -> Tree:
        return {"episode": 0, "step": 0, "chunk": None}

    def check_input(self, value: Tree) -> None:
        self._read(value)

    def step(self, states: list[Tree], inputs: list[Tree]) -> list[tuple[Tree, dict[str, Any]]]:
        observations, controls = zip(*map(self._read, inputs), strict=True)
        arguments = [_stack(observations)]
        if self._with_control:
            previous = list(map(_remaining_actions, states, controls))
            arguments.append({**_stack(controls), "previous": previous})
        chunks = _split(self._call(arguments), len(inputs))
        return [
            (self._remember(control, chunk), _as_output(chunk))
            for control, chunk in zip(controls, chunks, strict=True)
        ]

    def fingerprint(self) -> str:
        return getattr(self._policy, "__qualname__", type(self._policy).__qualname__)

    def _call(self, arguments: list[Tree]) -> Tree:
        return self._policy(*arguments)

    def _remember(self, control: Tree, chunk: Tree) -> Tree:
        played = control is not _NO_CONTROL and all(
            np.isfinite(array).all() for array in _as_output(chunk).values()
        )
        chunk = chunk if played else None
        return {"episode": control["episode"], "step": control["step"], "chunk": chunk}

    def _read(self, value: Tree) -> tuple[Tree, Tree]:
        """Split an input into its observation, in the example's form, and its control values."""
        control = _NO_CONTROL
        if isinstance(value, dict):
            if "control" in value and self._with_control:
                control = _conform(value["control"], _CONTROL_TEMPLATE, "control")
            if not isinstance(self._template, dict):
                value = _field(value, "observation", "the input")
        return _conform(value, self._template, "observation"), control


class _WrappedModule(_Wrapped):
    def load(self, device: str) -> None:
        self._policy.eval()
        if device != "cpu":  # the default, which must not pull a host's module off its GPU
            self._policy.to(device)
        weights = (each for each in self._policy.parameters() if each.is_floating_point())
        self._like = next(weights, sys.modules["torch"].zeros((), device=device))
        super().load(device)

    def _call(self, arguments: list[Tree]) -> Tree:
        with sys.modules["torch"].inference_mode():
            return self._policy(*map(self._as_tensors, arguments))

    def _as_tensors(self, value: Tree) -> Tree:
        if isinstance(value, dict):
            return {key: self._as_tensors(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._as_tensors, value))
        if not isinstance(value, np.ndarray):
            return value
        dtype = self._like.dtype if value.dtype.kind == "f" else None
        return sys.modules["torch"].from_numpy(value).to(self._like.device, dtype)


def _map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: _map_leaves(function, each) for key, each in tree.items()}
    return function(tree)


def _to_arrays(tree: Tree, name: str) -> Tree:
    """Copy each leaf into a plain array."""
    if isinstance(tree, Mapping):
        return {key: _to_arrays(each, f"{name}[{key!r}]") for key, each in tree.items()}
    try:
        array = as_array(tree)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    if array is None:
        raise ValueError(f"{name} must hold numbers or text, not a {type(tree).__name__}")
    return np.array(array)


_CONTROL_TEMPLATE = _to_arrays(_NO_CONTROL, "control")


def _field(value: dict[str, Any], key: str, name: str) -> Any:
    if key not in value:
        raise ValueError(f"{name} lacks the key {key!r}")
    return value[key]


def _conform(value: Tree, template: Tree, name: str) -> Tree:
    """Give a value the template's keys and dtypes, or say why it cannot have them."""
    if isinstance(template, dict):
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be a dict with the keys {list(template)}")
        return {
            key: _conform(_field(value, key, name), each, f"{name}[{key!r}]")
            for key, each in template.items()
        }
    try:
        # As a dtype of text, every item would be padded to the size of the longest.
        array = np.asarray(value, object if _has_text(value) else None)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths") from None
    if array.shape != template.shape:
        raise ValueError(f"{name} must have the shape {template.shape}, not {array.shape}")
    if template.dtype.kind != "U":
        return _cast(array, template.dtype, name)
    if not all(isinstance(each, str) for each in array.flat):
        raise ValueError(f"{name} must hold text")
    return array.tolist()


def _has_text(value: Any) -> bool:
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str | bytes)


def _cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers or text, not {array.dtype.name}")
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(f"{name} must hold {dtype}, not {array.dtype.name}")
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if dtype.kind == "f" and not np.isfinite(cast).all():
        raise ValueError(f"{name} has a value that is NaN or infinite as {dtype}")
    if dtype.kind != "f" and cast is not array and (cast != array).any():
        raise ValueError(f"{name} has a value that does not fit {dtype}")
    return cast


def _stack(values: Any) -> Tree:
    if isinstance(values[0], dict):
        return {key: _stack([each[key] for each in values]) for key in values[0]}
    return np.stack(values) if isinstance(values[0], np.ndarray) else list(values)


def _split(result: Tree, size: int) -> list[Tree]:
    """One chunk for each session.

    A non-finite chunk is left for its own loop to refuse. To raise here would have the batch
    retried one by one, and make every other robot late.
    """
    result = _to_arrays(result, "the policy's result")
    for name, array in _as_output(result).items():
        if np.ndim(array) < 2 or len(array) != size:
            text = f"must have the shape [{size}, horizon, ...], not {list(np.shape(array))}"
            raise Error("model_error", f"the policy's {name!r} {text}")
    return [_map_leaves(itemgetter(index), result) for index in range(size)]


def _as_output(chunk: Tree) -> dict[str, Any]:
    return chunk if isinstance(chunk, dict) else {"actions": chunk}


def _remaining_actions(state: Tree, control: Tree) -> Tree:
    """The rest of the session's previous chunk, whose row 0 is for the observation's step."""
    passed = int(control["step"] - state["step"])
    if state["chunk"] is None or control["episode"] != state["episode"] or passed < 0:
        return None
    return _map_leaves(lambda array: array[passed:].copy(), state["chunk"])
