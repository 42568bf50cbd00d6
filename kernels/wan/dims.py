"""The numbers that define an instance. The default sizes are those of Wan2.2's 5B model."""

from dataclasses import dataclass
from typing import Literal

from tempoact.validation import NonNegativeInt, PositiveFloat, PositiveInt

KEYS = "WASDIJKL"
CHUNK_LATENTS = 3  # in a whole chunk
FRAMES_PER_LATENT = 4
PIXELS_PER_LATENT = 16
PIXELS_PER_TOKEN = 32


@dataclass(frozen=True, kw_only=True)
class Dims:
    """What fixes the shapes of the weights."""

    dim: PositiveInt = 3072
    ffn_dim: PositiveInt = 14336
    num_layers: PositiveInt = 30
    num_heads: PositiveInt = 24
    latent_channels: PositiveInt = 48
    text_len: PositiveInt = 512
    text_dim: PositiveInt = 4096
    freq_dim: PositiveInt = 256
    eps: PositiveFloat = 1e-6
    decoder_widths: tuple[PositiveInt, ...] = (256, 128, 64, 64)
    encoder_width: PositiveInt = 64

    def __post_init__(self) -> None:
        if self.dim % (2 * self.num_heads):
            raise ValueError("dim must be a multiple of twice num_heads")
        if self.freq_dim % 2:
            raise ValueError("freq_dim must be even")
        if len(self.decoder_widths) != 4:
            raise ValueError("decoder_widths must have four entries")

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How the weights are run: the picture's size and what a chunk attends to."""

    height: int = 480
    width: int = 832
    window: int = 21  # latent frames that a chunk sees, counting its own and the sinks
    sinks: NonNegativeInt = 0  # opening latent frames that are never evicted
    positions: Literal["counter", "window"] = "counter"
    rebase_limit: int = 256
    references: NonNegativeInt = 0  # slots for views of a character
    reference_height: int = 512
    reference_width: int = 512
    event_len: NonNegativeInt = 0  # the last rows of the text, which say what is happening now

    def __post_init__(self) -> None:
        for name in ("height", "width", "reference_height", "reference_width"):
            if getattr(self, name) <= 0 or getattr(self, name) % PIXELS_PER_TOKEN:
                raise ValueError(f"{name} must be a positive multiple of {PIXELS_PER_TOKEN}")
        if self.window < self.sinks + CHUNK_LATENTS:
            raise ValueError(f"window must be at least sinks + {CHUNK_LATENTS}")
        if self.positions == "counter" and self.sinks:
            raise ValueError('sinks need positions = "window"')
        if self.positions == "counter" and self.rebase_limit < self.window:
            raise ValueError("rebase_limit must be at least window")

    @property
    def position_limit(self) -> int:
        return self.rebase_limit if self.positions == "counter" else self.window

    def rebase(self, base: int, end: int) -> int:
        """The frame at position 0 for a chunk that stops before frame `end`, if it was `base`."""
        return end - self.window if end - base > self.position_limit else base

    def bases(self, end: int) -> range:
        """All that `rebase` may have come to by frame `end`, after chunks of any lengths."""
        return range(max(0, end - self.position_limit), max(0, end - self.window) + 1)

    def rows(self, frames: int) -> int:
        """The tokens of the references and of so many frames."""
        return self.reference_tokens + frames * self.frame_tokens

    @property
    def latent_size(self) -> tuple[int, int]:
        return self.height // PIXELS_PER_LATENT, self.width // PIXELS_PER_LATENT

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of tokens in a frame."""
        return self.height // PIXELS_PER_TOKEN, self.width // PIXELS_PER_TOKEN

    @property
    def reference_grid(self) -> tuple[int, int]:
        return self.reference_height // PIXELS_PER_TOKEN, self.reference_width // PIXELS_PER_TOKEN

    @property
    def frame_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def reference_tokens(self) -> int:
        return self.references * self.reference_grid[0] * self.reference_grid[1]

    @property
    def reference_times(self) -> list[int]:
        """Each reference slot's position on the time axis, well before the video."""
        spacing = max(self.reference_grid[0] * self.reference_grid[1], 256)
        return [(slot - self.references) * spacing for slot in range(self.references)]
