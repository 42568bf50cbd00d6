"""How long a batch takes: a prior, corrected by what has been observed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

_COMMON_GAIN = 0.15  # a slow call says that the device is slow for every size and form...
_OWN_GAIN = 0.05  # ...and a little about its own size
_JITTER_GAIN = 0.05
_MOST_SURPRISE = 3.0  # one stall must not rewrite the estimate
_TINY_S = 1e-6


@dataclass
class _Device:
    """What the costs of all forms have in common."""

    max_batch: int
    scale: float = 1.0
    jitter: float = 0.025


class Costs:
    """Of one form of a chunk. The usual form's `forms` has the costs of all, its own first."""

    def __init__(self, max_batch: int, batch_s: Sequence[float] = ()) -> None:
        self.forms = [self]
        self.length = 1.0  # of this form's chunks, over the usual one's
        self.effort = 0
        self._device = _Device(max_batch)
        self._known_s = {size: s for size, s in enumerate(batch_s, start=1) if s > 0}
        self._guesses_s: dict[int, float] = {}  # a plan asks for the same sizes again and again

    @property
    def max_batch(self) -> int:
        return self._device.max_batch

    @max_batch.setter
    def max_batch(self, size: int) -> None:
        self._device.max_batch = size

    def add_forms(
        self, forms: Sequence[tuple[int, int]], priors: Sequence[Sequence[float]]
    ) -> None:
        """`priors` are the `batch_s` of each form but the first, as far as they are known."""
        (usual_items, self.effort), *others = forms
        for (items, effort), batch_s in zip(others, chain(priors, repeat(())), strict=False):
            costs = Costs(0, batch_s)
            costs.length, costs.effort, costs._device = items / usual_items, effort, self._device
            self.forms.append(costs)

    def observe(self, size: int, elapsed_s: float) -> None:
        self._learn(size, max(elapsed_s, _TINY_S))
        self._guesses_s.clear()

    def _learn(self, size: int, elapsed_s: float) -> None:
        device = self._device
        if not self._known_s:
            self._known_s[size] = elapsed_s / device.scale
            return
        expected_s = self.expected_s(size)
        error = min(elapsed_s / expected_s, _MOST_SURPRISE) - 1
        if size not in self._known_s:
            self._known_s[size] = expected_s * (1 + error) / device.scale
            return
        device.scale *= 1 + _COMMON_GAIN * error
        self._known_s[size] *= 1 + _OWN_GAIN * error
        device.jitter += _JITTER_GAIN * (abs(error) - device.jitter)

    def expected_s(self, size: int) -> float:
        if size not in self._guesses_s:
            self._guesses_s[size] = self._known_s.get(size) or self._guess_s(size)
        return self._device.scale * self._guesses_s[size]

    def safe_s(self, size: int) -> float:
        """A time that few batches of this size exceed."""
        return self.expected_s(size) * (1 + 2 * self._device.jitter)

    def batched_s(self, count: int) -> float:
        """A safe time for `count` chunks, in batches as large as allowed."""
        full, rest = divmod(count, self.max_batch)
        return (full and full * self.safe_s(self.max_batch)) + (rest and self.safe_s(rest))

    def saving(self) -> float:
        """The share of device time that two sessions save by running together."""
        if self.max_batch < 2 or not self._known_s:
            return 0.0
        return max(0.0, 1 - self.expected_s(2) / (2 * self.expected_s(1)))

    def capacity(self, chunk_s: float) -> float:
        """How many sessions the device can stream in real time."""
        rates = [
            size / max(self.safe_s(size), _TINY_S)
            for size in {1, self.max_batch, *self._known_s}  # costs are linear between these
            if size == 1 or (size <= self.max_batch and self.safe_s(size) <= chunk_s)
        ]
        return max(rates) * chunk_s

    def _guess_s(self, size: int) -> float:
        known = self._known_s
        if not known:
            return 0.0
        low = max((other for other in known if other < size), default=None)
        high = min((other for other in known if other > size), default=None)
        if low is not None and high is not None:
            return known[low] + (known[high] - known[low]) * (size - low) / (high - low)
        smallest, largest = min(known), max(known)
        if low is None or smallest == largest:  # assume that half of a lone call is overhead
            return known[smallest] * (1 + size) / (1 + smallest)
        slope_s = max(0.0, known[largest] - known[smallest]) / (largest - smallest)
        return known[largest] + slope_s * (size - largest)
