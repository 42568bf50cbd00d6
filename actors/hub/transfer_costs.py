"""How long a transfer keeps a session from making chunks, as measured for such states and paths."""

from typing import Literal

Path = Literal["snapshot", "channel", "pieces", "rebuild"]

# Cautious guesses, which the first measurement replaces. A rebuild runs beside the stream.
_GUESSED_S_PER_GB: dict[Path, float] = {
    "snapshot": 1.0,
    "channel": 1.0,
    "pieces": 5.0,
    "rebuild": 0,
}
_GAIN = 0.3


class TransferCosts:
    def __init__(self) -> None:
        self.profiled_handoff_s: float | None = None
        # By the magnitude of the state too, since fixed costs make up most of a small one's time.
        self._s_per_byte: dict[tuple[Path, int], float] = {}

    def hold_s(self, path: Path, nbytes: int) -> float:
        if (s_per_byte := self._s_per_byte.get((path, nbytes.bit_length()))) is not None:
            return s_per_byte * max(1, nbytes)
        guess_s = _GUESSED_S_PER_GB[path] * nbytes / 1e9
        if self.profiled_handoff_s is None:
            return guess_s
        if path in ("channel", "pieces"):
            return self.profiled_handoff_s
        return min(guess_s, self.profiled_handoff_s)

    def observe(self, path: Path, nbytes: int, held_s: float) -> None:
        key, s_per_byte = (path, nbytes.bit_length()), held_s / max(1, nbytes)
        known = self._s_per_byte.get(key, s_per_byte)
        self._s_per_byte[key] = known + _GAIN * (s_per_byte - known)
