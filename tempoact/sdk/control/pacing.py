"""When a control loop should send, from what its recent observations and chunks took."""

from collections import deque

from tempoact.sdk.control.options import Cadence, ControlOptions

_REMEMBERED_SAMPLES = 8
_SERVER_RESERVE_HORIZONS = 0.25  # the most by which a server brings a deadline forward
_LEAST_GAP_S = 0.002
_GAP_UPLOADS = 2  # replacements may take up half of a link
_GAP_DELAYS = 0.25
_WAITING_GAP_HORIZONS = 0.05


class Estimate:
    """The upper quartile of the recent samples."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._samples = deque([seconds], maxlen=_REMEMBERED_SAMPLES)

    def add(self, sample_s: float) -> None:
        self._samples.append(sample_s)
        self.seconds = sorted(self._samples)[len(self._samples) * 3 // 4]


class Pacing:
    def __init__(self, options: ControlOptions, cadence: Cadence) -> None:
        self.upload = Estimate(0.0)  # from the start of a send until the worker has confirmed it
        self.service = Estimate(0.0)  # from the start of a step until its chunk is here
        self.delay = Estimate(cadence.step_s)  # from an observation to its chunk
        self._cadence = cadence
        self._options = options

    @property
    def delay_s(self) -> float:
        return min(self.delay.seconds, self._cadence.horizon_s)

    @property
    def send_below_s(self) -> float:
        """With less than this left of the plan, the server could want an observation."""
        cadence = self._cadence
        if not cadence.prefetch:
            return 0.0
        lead_s = max(_SERVER_RESERVE_HORIZONS * cadence.horizon_s, self.upload.seconds)
        return cadence.prefetch_s + lead_s + self.service.seconds + cadence.step_s

    @property
    def max_age_s(self) -> float:
        """A robot that waits has not moved during a delay that is usual for it."""
        is_extended = self._options.waits and not self._options.max_age
        return self._cadence.max_age_s + (self.delay.seconds if is_extended else 0.0)

    @property
    def stale_s(self) -> float:
        """The age at which an observation can give no action that would be played."""
        if self._options.wait_s:
            return self._options.wait_s
        if self._options.max_age:
            return self._options.max_age
        if self._options.waits:
            return self._cadence.max_age_s + self.upload.seconds
        return self._cadence.horizon_s

    def gap_s(self, *, replaces: bool, has_moved: bool) -> float:
        """The least time since the last send.

        An unanswered observation is replaced less often as answers get slower. Else a busy server
        would get more of them for being late, and so grow later still. But each step by which its
        observation is behind costs a waiting robot a row.
        """
        if not replaces:
            return _LEAST_GAP_S
        horizon_s, gap_s = self._cadence.horizon_s, _GAP_DELAYS * self.delay_s
        if self._options.waits and has_moved:
            gap_s = min(gap_s, _WAITING_GAP_HORIZONS * horizon_s)
        return max(_LEAST_GAP_S, gap_s, min(_GAP_UPLOADS * self.upload.seconds, horizon_s))
