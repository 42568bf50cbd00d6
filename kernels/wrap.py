"""A plain batched function, or a torch module, as a model."""

import logging
import math
import sys
import time
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from tempoact.errors import Error
from tempoact.kernels.actions import Guard, columns_of, width_of
from tempoact.kernels.example import Example, field, map_leaves, stack, to_arrays
from tempoact.kernels.identity import OPTIONS, derive, find_parts
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model, Tree, Withheld, without_autograd

_log = logging.getLogger("tempoact.worker")

# What the policy is told of an input that comes from no control loop.
_NO_CONTROL = {"episode": 0, "step": 0, "delay": 0}
_CONTROL = Example(_NO_CONTROL)


def wrap(
    policy: Callable[..., Any],
    example: Tree,
    *,
    rate: float,
    with_control: bool = False,
    with_device: bool = False,
    with_seed: bool = False,
    allow_nonfinite: Collection[str] = (),
    version: str | int | None = None,
    actions: Any = None,
    bounds: Any = None,
) -> Model:
    """Make a `Model` of a policy that maps a batch of observations to a batch of action chunks.

    `example` is one observation: an array, or nested dicts of arrays, numbers and text. Inputs must
    have its keys and shapes. The policy gets them stacked, as tensors if it is a `torch.nn.Module`,
    and returns a `[batch, horizon, ...]` array or a dict of such arrays. See
    docs/robots.md#wrap-a-policy.

    - `rate` is the number of actions that a robot plays in a second.
    - `with_control` adds a second argument for real-time chunking. It holds `episode`, `step` and
      `delay` as arrays, and `previous`, which is the rest of each robot's last chunk. That is
      `None` at the start of an episode, after a latch and after a recovery.
    - `with_device` adds the keyword `device`, which is the worker's, such as `"cuda:1"`.
    - `with_seed` adds the keyword `seed`, which has a 32-bit seed for each row. A robot's seeds do
      not depend on who shares its batch.
    - `allow_nonfinite` lists the keys or paths that may hold NaN and infinity. An example that is a
      bare array has the key `"observation"`.
    - `version` takes the place of the hash of the policy's weights in the fingerprint. Give it if
      the weights lie elsewhere, as on another server.
    - `actions` says what the columns are, as `Model.actions` does.
    - `bounds` is `(low, high)`. A chunk that lies outside them, is not finite or has another shape
      than the example's is a `model_error`.
    """
    if not callable(policy):
        raise Error("bad_config", f"a policy must be callable, not a {type(policy).__name__}")
    if not (isinstance(rate, int | float | np.integer | np.floating) and 0 < rate < math.inf):
        raise Error("bad_config", f"rate must be a positive number, not {rate!r:.60}")
    if not isinstance(version, str | int | np.integer | None):
        raise Error("bad_config", f"version must be text or a whole number, not {version!r:.60}")
    keys = [allow_nonfinite] if isinstance(allow_nonfinite, str) else allow_nonfinite
    if not (isinstance(keys, Collection) and all(isinstance(key, str) for key in keys)):
        raise Error("bad_config", f"allow_nonfinite must be a list of keys, not {keys!r:.60}")
    try:
        checked = Example(example, keys)
    except ValueError as error:
        raise Error("bad_config", f"the example is no observation: {error}") from None
    try:
        guard = Guard(actions, bounds)
    except ValueError as error:
        raise Error("bad_config", str(error)) from None
    if checked.is_dict and "control" in checked.value:
        text = "the example has the key 'control', which control loops reserve: rename it"
        if with_control:
            raise Error("bad_config", text)
        _log.warning(text)
    torch = sys.modules.get("torch")
    kind = _WrappedModule if torch and isinstance(policy, torch.nn.Module) else _Wrapped
    return kind(policy, checked, guard, float(rate), version, with_control, with_device, with_seed)


class _Wrapped(Model):
    recovery = "reopen"  # old observations are of no use to a robot
    steps_in_place = False

    def __init__(
        self,
        policy: Any,
        example: Example,
        guard: Guard,
        rate: float,
        version: str | int | None,
        with_control: bool,
        with_device: bool,
        with_seed: bool,
    ) -> None:
        self.rate = rate
        self.example_inputs = [example.value]
        self.actions = guard.declared or None
        self._policy = policy
        self._guard = guard
        self._example = example
        self._name = getattr(policy, "__qualname__", type(policy).__qualname__)
        self._version = version
        self._with_control = with_control
        self._with_device = with_device
        self._with_seed = with_seed
        self._device = "cpu"
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the example's chunk
        self._doubt: str | None = None  # of whether its chunks have a horizon axis
        self._warm_batch = 0
        self._loaded_as = ""

    def load(self, device: str) -> None:
        self._device, self._warm_batch, self._loaded_as = device, 0, ""
        self._loaded_as = self.fingerprint()  # before a call can leave anything in the policy
        memory = Memory(self, with_data=False)
        with without_autograd():
            self._try_example()
        memory.rewind_generators(shared=False)

    def _try_example(self) -> None:
        [(_, output)] = self._rehearse([self.open(None, 0)], step=0)
        self._shapes, self.chunk_items = _shapes_of(output), _check_chunk(output)
        self._guard.fix_shapes(output)
        if isinstance(output, Withheld):
            _log.warning("robots would be refused the example's chunk: %s", output.error.message)
        self._doubt = self._find_doubt()
        if self._doubt:
            _log.warning("control loops will be refused: %s", self._doubt)
        if self._with_control:
            self._try_previous_chunks()
        chunk_s = self.chunk_items / self.rate
        if all(self._time_a_call() > chunk_s for _ in range(2)):
            text = (
                "a call of %s takes longer than its %d actions last at rate=%g: loops will starve"
            )
            _log.warning(text, self._name, self.chunk_items, self.rate)

    def _find_doubt(self) -> str | None:
        """A robot would else get one number for all its joints."""
        declared = (width_of(columns_of(self._guard.declared, name)) for name in self._shapes)
        is_flat = all(len(shape) == 1 for shape in self._shapes.values())
        if not is_flat or all(declared) or _count_numbers(self._example.value) < 2:
            return None
        n = self.chunk_items
        return (
            f"the policy returns [batch, {n}]. If that is one action, it lacks the horizon axis: "
            f"return [batch, 1, {n}]. If it is {n} steps of one number, return [batch, {n}, 1]"
        )

    def warm_up(self, max_batch: int, cuda_graphs: bool) -> None:
        """A policy may compile for each new size, as `jax.jit` and `torch.compile` do."""
        for size in range(self._warm_batch + 1, max_batch + 1):
            [(_, output), *_] = self._rehearse([self.open(None, 0)] * size, step=0)
            if (shapes := _shapes_of(output)) != self._shapes:
                text = f"{self._shapes} alone, but {shapes} in a batch of {size}"
                raise Error("model_error", f"the policy's chunk has the shapes {text}")
            self._warm_batch = size

    def open(self, init: Tree, seed: int) -> Tree:
        return {"episode": 0, "step": 0, "chunk": None, "seed": seed, "index": 0}

    def restore(self, exported: Tree) -> Tree:
        if exported["chunk"] is not None and self._with_control and self._shapes:
            shapes = _shapes_of(_as_output(exported["chunk"]))
            if _action_shapes(shapes) != _action_shapes(self._shapes):
                raise ValueError(f"its chunk has the shapes {shapes}, not {self._shapes}")
        return self.open(None, 0) | exported  # an older snapshot has no seed

    def reseed(self, state: Tree, seed: int) -> Tree:
        return state | {"seed": seed}

    def check_input(self, value: Tree) -> None:
        self._read(value, self._example.conform)
        if self._doubt and isinstance(value, dict) and "control" in value:
            raise Error("model_error", self._doubt)

    def step(self, states: list[Tree], inputs: list[Tree]) -> list[tuple[Tree, dict[str, Any]]]:
        observations, controls = zip(
            *(self._read(x, self._example.cast) for x in inputs), strict=True
        )
        arguments, keywords = [stack(observations)], dict[str, Any]()
        if self._with_control:
            previous = list(map(_remaining_actions, states, controls, inputs))
            arguments.append({**stack(controls), "previous": previous})
        if self._with_device:
            keywords["device"] = self._device
        if self._with_seed:
            keywords["seed"] = np.array(list(map(_chunk_seed, states)), np.int64)
        chunks = _split(self._call(arguments, keywords), len(inputs))
        return list(map(self._hand_out, states, controls, chunks))

    def fingerprint(self) -> str:
        if self._version is not None:
            return f"{self._name}@{self._version}"
        options = vars(self).get(OPTIONS, {})
        return self._loaded_as or derive(self._name, find_parts(self._policy, "policy", options))

    def _hand_out(self, state: Tree, control: Tree, chunk: Tree) -> tuple[Tree, dict[str, Any]]:
        """To raise would have the batch retried one by one, and make every other robot late."""
        output = _as_output(chunk)
        try:
            self._guard.check(output)
        except Error as error:
            return state, Withheld(output, Error(*error.args))
        return _remember(state, control, chunk), output

    def _call(self, arguments: list[Tree], keywords: dict[str, Any]) -> Tree:
        return self._policy(*arguments, **keywords)

    def _read(self, value: Tree, conform: Callable[[Tree, str], Tree]) -> tuple[Tree, Tree]:
        """Split an input into its observation, in the example's form, and its control values."""
        control = _NO_CONTROL
        if isinstance(value, dict):
            if "control" in value and self._with_control:
                control = _CONTROL.conform(value["control"], "control")
            if not self._example.is_dict:
                value = field(value, "observation", "the input")
        return conform(value, "observation"), control

    def _rehearse(self, states: list[Tree], step: int) -> Sequence[tuple[Tree, dict[str, Any]]]:
        """Step on the example, as a control loop would send it."""
        example = self._example
        value = example.value if example.is_dict else {"observation": example.value}
        control = {"control": _NO_CONTROL | {"step": step}}
        return self.step(states, [control | value] * len(states))

    def _try_previous_chunks(self) -> None:
        """Loops bring the rest of a chunk, which has no rows once they have starved."""
        [(state, _)] = self._rehearse([self.open(None, 0)], step=0)
        for rows in (self.chunk_items - 1, 0):
            try:
                self._rehearse([state], step=self.chunk_items - rows)
            except Exception as error:
                text = "%s fails if control['previous'] has %d rows, as it will in a control loop"
                _log.warning(text, self._name, rows, exc_info=error)

    def _time_a_call(self) -> float:
        started_at = time.perf_counter()
        self._rehearse([self.open(None, 0)], step=0)
        return time.perf_counter() - started_at


class _WrappedModule(_Wrapped):
    def load(self, device: str) -> None:
        self._policy.eval()
        if device != "cpu":  # the default, which must not pull a host's module off its GPU
            self._policy.to(device)
        tensors = chain(self._policy.parameters(), self._policy.buffers())
        weights = (each for each in tensors if each.is_floating_point())
        self._like = next(weights, sys.modules["torch"].zeros((), device=device))
        super().load(str(self._like.device))

    def _call(self, arguments: list[Tree], keywords: dict[str, Any]) -> Tree:
        with sys.modules["torch"].inference_mode():
            return self._policy(*self._as_tensors(arguments), **self._as_tensors(keywords))

    def _as_tensors(self, value: Tree) -> Tree:
        if isinstance(value, dict):
            return {key: self._as_tensors(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._as_tensors, value))
        if not isinstance(value, np.ndarray):
            return value
        dtype = self._like.dtype if value.dtype.kind == "f" else None
        return sys.modules["torch"].from_numpy(value).to(self._like.device, dtype)


def _split(result: Tree, size: int) -> list[Tree]:
    """One chunk for each session."""
    result = to_arrays(result, "the policy's result")
    for name, array in _as_output(result).items():
        if isinstance(array, dict):
            raise Error("model_error", f"the policy's {name!r} must be an array, and not a dict")
        if np.ndim(array) < 2 or len(array) != size:
            text = f"must have the shape [{size}, horizon, ...], not {list(np.shape(array))}"
            raise Error("model_error", f"the policy's {name!r} {text}")
    return [map_leaves(itemgetter(index), result) for index in range(size)]


def _check_chunk(output: dict[str, np.ndarray]) -> int:
    """Refuse the example's chunk, or return its horizon."""
    shapes = _shapes_of(output)
    horizons = {shape[0] for shape in shapes.values()}
    if len(horizons) != 1 or not all(map(math.prod, shapes.values())):
        text = f"must have one horizon and hold actions, but a chunk has the shapes {shapes}"
        raise Error("model_error", f"the policy's arrays {text}")
    for name, array in output.items():
        if array.dtype.kind not in "biufcU" or array.dtype.char in "gG":  # long doubles
            raise Error("model_error", f"the policy's {name!r} cannot be sent as {array.dtype}")
    return horizons.pop()


def _count_numbers(tree: Tree) -> int:
    if isinstance(tree, dict):
        return sum(map(_count_numbers, tree.values()))
    return tree.size if isinstance(tree, np.ndarray) else 0


def _as_output(chunk: Tree) -> dict[str, Any]:
    return chunk if isinstance(chunk, dict) else {"actions": chunk}


def _shapes_of(output: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in output.items()}


def _action_shapes(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {name: shape[1:] for name, shape in shapes.items()}


def _chunk_seed(state: Tree) -> int:
    """32 bits, which every library takes, and the same whatever else is in the batch."""
    return int(np.random.SeedSequence([state["seed"] % 2**64, state["index"]]).generate_state(1)[0])


def _remember(state: Tree, control: Tree, chunk: Tree) -> Tree:
    played = control is not _NO_CONTROL
    return state | {
        "episode": control["episode"],
        "step": control["step"],
        "chunk": chunk if played else None,
        "index": state["index"] + 1,
    }


def _remaining_actions(state: Tree, control: Tree, value: Tree) -> Tree:
    """The rest of the session's previous chunk, whose row 0 is for the observation's step."""
    if control is not _NO_CONTROL and value["control"].get("stopped"):
        return None  # the robot has not followed it
    passed = int(control["step"] - state["step"])
    if state["chunk"] is None or control["episode"] != state["episode"] or passed < 0:
        return None
    return map_leaves(lambda array: array[passed:].copy(), state["chunk"])
