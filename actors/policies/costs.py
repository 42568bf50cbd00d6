"""How long a batch takes: a prior, corrected by what has been observed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from tempoact.actors.messages.local import Loaded, Offer

_COMMON_GAIN = 0.15  # a slow call says that the device is slow for every size and form...
_OWN_GAIN = 0.05  # ...and a little about its own size
_JITTER_GAIN = 0.05
_OPEN_GAIN = 0.3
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
        self.open_s = 0.0  # an open's or a restore's
        self._slots = math.inf
        self._redos: Costs | None = None  # until one is measured, a redo counts as a step
        self._device = _Device(max_batch)
        self._usual = self
        self._known_s = _by_size(batch_s)
        self._guesses_s: dict[int, float] = {}  # a plan asks for the same sizes again and again

    @property
    def max_batch(self) -> int:
        return self._device.max_batch

    @max_batch.setter
    def max_batch(self, size: int) -> None:
        self._device.max_batch = size

    @property
    def margin(self) -> float:
        """A safe time over an expected one."""
        return 1 + 2 * self._device.jitter

    def take_priors(self, loaded: Loaded) -> None:
        self._known_s, self._guesses_s, self.open_s = _by_size(loaded.batch_s), {}, loaded.open_s
        self._slots = loaded.ready.slots
        if forms := loaded.ready.model.forms:
            self.add_forms(forms, loaded.forms_batch_s)

    def add_forms(
        self, forms: Sequence[tuple[int, int]], priors: Sequence[Sequence[float]]
    ) -> None:
        """`priors` are the `batch_s` of each form but the first, as far as they are known."""
        (usual_items, self.effort), *others = forms
        for (items, effort), batch_s in zip(others, chain(priors, repeat(())), strict=False):
            costs = Costs(0, batch_s)
            costs.length, costs.effort, costs._device = items / usual_items, effort, self._device
            costs._usual = self
            self.forms.append(costs)

    def cheapest_like(self, position: int) -> int:
        """The position of the form that is as long as this one, and has the least effort."""
        forms = self.forms
        alike = (at for at, form in enumerate(forms) if form.length == forms[position].length)
        return min(alike, key=lambda at: forms[at].effort)

    def observe(self, size: int, elapsed_s: float) -> None:
        self._learn(size, max(elapsed_s, _TINY_S))
        for form in self.forms:  # whose guesses may rest on this one's
            form._guesses_s.clear()

    def observe_open(self, elapsed_s: float) -> None:
        self.open_s += (elapsed_s - self.open_s) * (_OPEN_GAIN if self.open_s else 1)

    def observe_redo(self, size: int, elapsed_s: float) -> None:
        self._redos = self._redos or Costs(self.max_batch)
        self._redos.observe(size, elapsed_s)

    def _learn(self, size: int, elapsed_s: float) -> None:
        device = self._device
        expected_s = self.expected_s(size)
        if not (self._known_s or expected_s):
            self._known_s[size] = elapsed_s / device.scale
            return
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
        return self.expected_s(size) * self.margin

    def call_s(self, batch: Sequence[Offer]) -> float:
        """A safe time for this batch, whatever its work and its form."""
        work, form = batch[0].work, batch[0].form
        if work in ("open", "restore"):
            return self.open_s
        if rows := batch[0].task.rows:
            return self.safe_s(self.batch_of(rows))
        return ((work == "redo" and self._redos) or self.forms[form]).safe_s(len(batch))

    def batch_of(self, rows: int) -> int:
        """For a vector. The model has warmed up for no more states than there are slots."""
        return int(min(rows, self.max_batch, self._slots))

    def fit(self, batch: Sequence[Offer], spare_s: float) -> Sequence[Offer]:
        """As many of the first as can run together in this time."""
        while batch and spare_s < math.inf and self.call_s(batch) > spare_s:
            batch = batch[:-1]
        return batch

    def batched_s(self, count: int, size: int = 0) -> float:
        """A safe time for `count` chunks, in batches of `size` or else as large as allowed."""
        size = size or self.max_batch
        full, rest = divmod(count, size)
        return (full and full * self.safe_s(size)) + (rest and self.safe_s(rest))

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
        known, usual = self._known_s, self._usual
        if not known and usual is not self:  # a hopeful guess, so that the form gets measured
            work = self.length * max(1, self.effort) / max(1, usual.effort)
            return work * usual.expected_s(size) / self._device.scale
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


def _by_size(batch_s: Sequence[float]) -> dict[int, float]:
    return {size: each_s for size, each_s in enumerate(batch_s, start=1) if each_s > 0}
