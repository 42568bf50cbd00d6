"""How long a transfer keeps a session from making chunks, as measured for such states and paths."""

from typing import Literal

from tempoact.actors.messages.cluster import Ready

Path = Literal["snapshot", "channel", "pieces", "rebuild", "reopen"]

# Cautious guesses, which the first measurement replaces. The last two run beside the stream.
_GUESSED_S_PER_GB: dict[Path, float] = {
    "snapshot": 1.0,
    "channel": 1.0,
    "pieces": 5.0,
    "rebuild": 0,
    "reopen": 0,
}
_GAIN = 0.3


class TransferCosts:
    def __init__(self) -> None:
        self._profiled_handoff_s: float | None = None
        self._guessed_s_per_gb = dict(_GUESSED_S_PER_GB)
        self._last_handoff_path: Path = "channel"
        # By the magnitude of the state too, since fixed costs make up most of a small one's time.
        self._s_per_byte: dict[tuple[Path, int], float] = {}

    def note_ready(self, ready: Ready) -> None:
        self._profiled_handoff_s = ready.handoff_s
        if ready.device == "cpu":  # its states may have no tensors, which no channel carries
            self._guessed_s_per_gb["channel"] = _GUESSED_S_PER_GB["pieces"]

    def hold_s(self, path: Path, nbytes: int) -> float:
        if (s_per_byte := self._s_per_byte.get((path, nbytes.bit_length()))) is not None:
            return s_per_byte * max(1, nbytes)
        guess_s = self._guessed_s_per_gb[path] * nbytes / 1e9
        if self._profiled_handoff_s is None:
            return guess_s
        if path in ("channel", "pieces"):
            return self._profiled_handoff_s
        return min(guess_s, self._profiled_handoff_s)

    def usual_handoff_s(self, nbytes: int) -> float:
        return self.hold_s(self._last_handoff_path, nbytes)

    def observe(self, path: Path, nbytes: int, held_s: float) -> None:
        if path != "snapshot":
            self._last_handoff_path = path
        key, s_per_byte = (path, nbytes.bit_length()), held_s / max(1, nbytes)
        known = self._s_per_byte.get(key, s_per_byte)
        self._s_per_byte[key] = known + _GAIN * (s_per_byte - known)
