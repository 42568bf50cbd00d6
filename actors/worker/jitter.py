"""How much a stream keeps in reserve against the varying delay of its way to the client.

A chunk that leaves its client with more credit than was expected has travelled faster than the one
before it, which was therefore held up by that much. A hold-up cannot be measured as it happens,
since a buffer that has run dry does not say for how long.
"""

# TCP finds a lost packet within a round trip if another follows it, and otherwise only by a timeout
# of some 0.4 s. So a small message follows each chunk, late enough to be a packet of its own.
TRAILER_S = 0.01

NOISE_S = 0.02  # of timers and busy hosts
_STREAK_GAP_S = 1.0  # of play, beyond which two gains are not of one hold-up
_HALF_LIFE_S = 45.0  # of play, so that a pause forgets nothing
_MOST_S = 0.5  # anything longer is an outage, which must not slow down every input for minutes


class Jitter:
    def __init__(self) -> None:
        self.worst_s = 0.0
        self.round_trip_s = 0.0  # of the last chunk, to the client or its gateway
        self._streak_s = 0.0  # what the last chunks have all gained, or all lost
        self._streak_age_s = 0.0

    @property
    def reserve_s(self) -> float:
        """Deadlines count from the last chunk's delay, so they include what that one lost."""
        return self.worst_s + min(0.0, self._streak_s)

    def note_report(self, gain_s: float, round_trip_s: float | None) -> None:
        """A slow reader gains credit too, so the round trip must have changed the same way.

        There is none if a gateway passes on the credit of its player, who plays by the clock.
        """
        if round_trip_s is not None:
            gain_s = sorted((0.0, gain_s, self.round_trip_s - round_trip_s))[1]
            self.round_trip_s = round_trip_s
        if abs(gain_s) > NOISE_S:
            self._streak_age_s = 0.0
            self._streak_s = gain_s + self._streak_s * (gain_s * self._streak_s > 0)
            self.worst_s = min(max(self.worst_s, self._streak_s), _MOST_S)

    def note_play(self, duration_s: float) -> None:
        self.worst_s *= 0.5 ** (duration_s / _HALF_LIFE_S)
        if self._streak_age_s > _STREAK_GAP_S:
            self._streak_s = 0.0
        self._streak_age_s += duration_s
