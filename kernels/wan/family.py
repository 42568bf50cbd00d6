"""What tells one Wan model from another: its controls, refresh, opening pass and checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor

from tempoact.kernels.controls import Controls
from tempoact.kernels.wan.dims import Dims
from tempoact.kernels.wan.fp8 import Mapped
from tempoact.kernels.wan.rowwise import Operand, Rowwise
from tempoact.kernels.wan.weights import Shapes, Weights

if TYPE_CHECKING:
    from tempoact.kernels.wan.options import Options
    from tempoact.kernels.wan.paths import Paths

Action = Any  # what a player does in one chunk, as plain data that a record can hold


class Steer(NamedTuple):
    """How the actions of a batch enter each of its passes."""

    added: Tensor  # to the tokens, before the first block: [batch, tokens, dim]
    # From a layer's number, and the input and output of its self attention, to a new output.
    branch: Callable[[int, Operand, Mapped], Tensor] | None = None


class RandomRows(NamedTuple):
    """Each makes a row of the given shape for every token of a chunk."""

    rows: Callable[..., Tensor]
    mapped: Callable[[int], Mapped]


# From `Family.stack_actions` and the chunks' length in latent frames. A graph can capture it.
Steering = Callable[[Tensor, int], Steer]


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """A subclass's fields are further keys of [model_options]."""

    defaults: ClassVar[Mapping[str, Any]]  # of the other options
    # What the first part of the fingerprint hashes, to be filled with the options. Users' saves
    # hold that, so a released template must never change.
    identity: ClassVar[str]

    rate: ClassVar[int]  # video frames a second
    controls: ClassVar[Controls]
    action_fields: ClassVar[tuple[str, ...]] = ("keys", "events")
    refresh_sigma: ClassVar[float] = 0.0  # the pass that fills the cache is told it, with no noise

    # The given frame and the references have a pass to themselves. Otherwise they join chunk 0.
    prefills: ClassVar[bool] = False
    references_read_text: ClassVar[bool] = True
    references_may_be_missing: ClassVar[bool] = False
    picture_filter: ClassVar[str]  # one of Pillow's
    crops_picture: ClassVar[bool] = True  # or else stretches it

    dit_file: ClassVar[str]

    @abstractmethod
    def check_options(self, options: "Options") -> None:
        """Raise ValueError for what this family was not made for."""

    @abstractmethod
    def wrong_weights(self, folder: Path) -> str | None:
        """What shows that a folder or a hub's name is another model's, and the cure."""

    @abstractmethod
    def steering_shapes(self, dims: Dims) -> Shapes:
        """The tensors that the checkpoint has beside the trunk's."""

    @abstractmethod
    def load_steering(self, weights: Weights, options: "Options", paths: "Paths") -> Steering: ...

    @abstractmethod
    def read_action(self, fields: Mapping[str, Any]) -> Action:
        """From an input's `action_fields`. Raise ValueError to refuse them."""

    @abstractmethod
    def check_action(self, recorded: Any) -> Action:
        """Raise ValueError unless `read_action` could have returned it."""

    @abstractmethod
    def stack_actions(self, actions: Sequence[Action], frames: int, is_first: bool) -> Tensor:
        """On the host, for a batch of chunks with so many latent frames."""

    def try_steering(
        self, options: "Options", fast: Rowwise, random: RandomRows
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """For the start-up trial: each function that it fuses, its result, and the right one."""
        return iter(())
