"""The contract between the runtime and a model."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tempoact.errors import Error

if TYPE_CHECKING:
    from tempoact.kernels.controls import Controls

# Nested dicts and lists of arrays, tensors and scalars.
Tree = Any


class Final(dict[str, Any]):
    """An output that ends its session's stream: return `Final(output)` in place of `output`."""


class Pause(dict[str, Any]):
    """An output that uses up its input, so that the stream rests until the next one."""


class Withheld(dict[str, Any]):
    """An output of `wrap` that must not leave the worker. Its step fails, and no other with it."""

    def __init__(self, output: dict[str, Any], error: Error) -> None:
        super().__init__(output)
        self.error = error


class Form(NamedTuple):
    """One way to make a chunk. See `Model.forms`."""

    items: int
    """The chunk's length."""
    effort: int
    """A measure of its quality, such as the number of denoising steps."""


class GraphStats(Protocol):
    """What the runtime reports about a model's CUDA Graphs."""

    mode: str  # how the latest call ran: "graph", "eager" or "fallback"
    fallbacks: int


class ItemAxisError(Error):
    """An output has more items than a chunk, so its arrays' first axis must be something else."""


class Model(ABC):
    """The base class of a stateful model. Only `open` and `step` are required.

    A worker calls `load`, `reserve` and `warm_up`, and then serves. Every method runs on one
    thread, one call at a time, except for `check_input` and `accepts`. See docs/models.md, and for
    the exact rules docs/reference/model.md.
    """

    rate: float = 1.0
    """The number of items that a client consumes in a second."""

    chunk_items: int = 1
    """The number of items in a full chunk."""

    actions: Any = None
    """What a policy's columns are, as one kind for all, or as a list such as
    `[("linear", 3), ("quaternion", 4)]`. The other kinds are `"angle"`, `"rotation_vector"` and
    `"discrete"`. A dict declares several outputs by name."""

    forms: Sequence[Form] = ()
    """The forms that a chunk can take. The first is the usual one, with the most items and effort.
    For any other, `step` gets a third argument, `form`. A first chunk always has the usual form."""

    recovery: Literal["replay", "rebuild", "snapshot", "reopen"] = "replay"
    """How a lost state comes back. `"replay"` takes the last snapshot through the inputs or records
    since, `"rebuild"` uses the kept records alone, `"snapshot"` goes back to the last snapshot, and
    `"reopen"` starts afresh. See docs/sessions.md#recovery."""

    kept_records: tuple[int, int] | None = None
    """How many of a session's first and latest records a rebuild needs, as `(first, latest)`. With
    `None`, it needs all."""

    steps_in_place: bool | None = None
    """Whether `step` changes its states so that it cannot be retried. With `None`, it is assumed
    to, unless the examples show otherwise."""

    example_init: Tree = None
    """A typical `init`."""
    example_inputs: Sequence[Tree] = ()
    """A few typical inputs. With them, a starting worker checks and measures the model. Profiles
    and benchmarks need them."""

    init_fields: Sequence[str] = ()
    """The keys that `init` may have, for clients to read. They are not enforced. The web page asks
    for `"prompt"` and `"image"` if they are listed."""

    required_init_fields: Sequence[str] = ()
    """The keys without which a new session is refused. The web page never fills them from the
    example. A fork or a restored session may lack them."""

    controls: "Controls | None" = None
    """The `Controls` that a page offers its player. The default is WASD and IJKL."""

    graphs: GraphStats | None = None
    """The model's `GraphRunner`, if it has one."""

    fast_paths: Mapping[str, str] = {}
    """The fast paths in use after `warm_up`, such as `{"linear": "fp8"}`, for the status."""

    @abstractmethod
    def open(self, init: Tree, seed: int) -> Tree:
        """Return a new session's state. Raise ValueError to refuse `init`."""

    @abstractmethod
    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        """Return one (new state, output) for each session in the batch.

        A failed batch is retried one session at a time, so write in place only what a retry
        would overwrite, or set `steps_in_place`. An output's arrays share their first axis,
        which counts its items.
        """

    def commit(self, states: list[Tree]) -> None:
        """Finish the step in place, after its outputs have left and before any other call."""

    def record(self, state: Tree) -> Tree:
        """Return what `redo` needs to repeat the step that has just returned `state`.

        This is called before `commit`. A record is plain data, and says which chunk it is of. Like
        an output, it may have tensors that are still on the device; `redo` gets NumPy arrays.
        """
        raise NotImplementedError

    def redo(self, states: list[Tree], records: list[Tree]) -> Sequence[Tree]:
        """Return each state as its record's step and commit left it. No `commit` follows.

        A state comes from `open` or `restore`, and gets its records in order. A rebuild skips those
        between the `kept_records`. The states of a batch have equal batch keys, but their records
        may be of different chunks. Raise ValueError to refuse a record, which may come from a
        user's file. The states of a failed batch are discarded.
        """
        raise NotImplementedError

    def check_input(self, value: Tree) -> None:
        """Raise ValueError to refuse an input before it can join a batch.

        This runs on the worker's loop, beside the other methods: keep it quick and pure.
        """

    def batch_key(self, state: Tree) -> Hashable:
        """Return a hashable key. Sessions share a batch only if their keys are equal."""
        return None

    def load(self, device: str) -> None:
        """Put the weights on `device`, such as "cpu" or "cuda:0"."""

    def reserve(self, slots: int) -> None:
        """Preallocate for `slots` open states. May be called again while none is open."""

    def warm_up(self, max_batch: int, cuda_graphs: bool) -> None:
        """Do what would otherwise slow the first calls, such as capturing graphs."""

    def state_bytes(self) -> int | None:
        """Return the most device memory that one state holds, or `None` to have it measured."""
        return None

    def export(self, state: Tree) -> Tree:
        """Return the state as plain dicts, lists, arrays, tensors and scalars.

        Views are fine: the runtime copies them before the state next changes.
        """
        return state

    def restore(self, exported: Tree) -> Tree:
        """Rebuild a state from what `export` returned. The model may keep the arrays."""
        return exported

    def close(self, state: Tree) -> None:
        """Free what `open` or `restore` took."""

    def reseed(self, state: Tree, seed: int) -> Tree:
        """Return the state with its chance drawn from this seed, so that copies of it part ways.

        It may change the state in place. This is for `fork(seed=)` and a vector's `copy`.
        """
        raise NotImplementedError

    def accepts(self, version: str) -> bool:
        """Say whether it may go on with the states of the model that had this other fingerprint.

        Like `check_input`, this runs on the worker's loop: keep it quick and pure.
        """
        return False

    def fingerprint(self) -> str:
        """Return text that is equal only for models that can restore each other's states.

        It is read after `load`. The default is the class's name, and a hash of its weights and its
        options. See docs/models.md#versions.
        """
        from tempoact.kernels import identity  # which imports this module

        parts = identity.find_parts(self, "self", vars(self).get(identity.OPTIONS, {}))
        # Without its module, which for a script has another name in each process.
        return identity.derive(type(self).__qualname__, parts)


def has_records(model: Model) -> bool:
    """A model that goes back in time after a crash has no use for them."""
    own = (getattr(type(model), name) is not getattr(Model, name) for name in ("record", "redo"))
    return all(own) and model.recovery in ("replay", "rebuild", None)


def check_reseeds(model: Model) -> None:
    if type(model).reseed is Model.reseed:
        text = f"{type(model).__name__} has no `reseed`, so its copies cannot be given seeds"
        raise Error("bad_input", text)


def reseeded(model: Model, state: Tree, seed: int) -> Tree:
    check_reseeds(model)
    try:
        result = model.reseed(state, seed)
    except ValueError as error:
        raise Error("bad_input", f"the model refused the seed {seed}: {error!s:.500}") from None
    return state if result is None else result


def are_valid_forms(forms: Sequence[tuple[int, int]]) -> bool:
    """Whether they differ, and none has more items or more effort than the first."""
    most_items, most_effort = forms[0]
    within = all(0 < items <= most_items and effort <= most_effort for items, effort in forms)
    return within and len(set(forms)) == len(forms)


def without_autograd() -> AbstractContextManager[Any]:
    """For one thread's calls into a model, which may import torch at any time."""
    return getattr(sys.modules.get("torch"), "no_grad", nullcontext)()


def check_items(model: Model, output: Mapping[str, Any], items: int, form: int) -> None:
    """A model that declares no pace is only stepped, and may return any array but a picture."""
    most = model.forms[form].items if form else model.chunk_items
    if items <= most or items <= most + getattr(model, "opening_items", 0):
        return
    owners = (model, *(each for each in type(model).__mro__ if each is not Model))
    has_pace = any(vars(each).get(name) for each in owners for name in ("rate", "chunk_items"))
    for name, value in output.items():
        shape = list(getattr(value, "shape", ()))
        if shape and (has_pace or (len(shape) == 3 and shape[-1] in (1, 3, 4))):
            raise ItemAxisError("model_error", explain_items(name, shape, most))


def explain_items(name: str, shape: list[int], most: int) -> str:
    return (
        f"output[{name!r}] has the shape {shape}, whose first axis counts {shape[0]} items, but a "
        f"chunk has at most {most}. Add the item axis, as in array[None], or raise chunk_items"
    )


def step_in_form(
    model: Model, states: list[Tree], inputs: list[Tree], position: int
) -> Sequence[tuple[Tree, dict[str, Any]]]:
    form = (model.forms[position],) if position else ()
    return model.step(states, inputs, *form)
