"""Whether two plays differ, and not just by chance or by rounding.

A difference counts only if it comes back every time, with the model's own data put back before each
play and its generators before each call. So a random model is tried like any other, and chance is
never taken for a fault that would have it refused.
"""

import math
import re

from tempoact.checks.findings import Verdict
from tempoact.checks.plays import APART, DRAWS, Play, Plays
from tempoact.checks.results import COARSE_ROUNDING, FAILURE, Key, Results, beyond, find_errors
from tempoact.kernels.contents import Contents, is_array
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model

_CONFIRMATIONS, _CONFIRMATIONS_AGAINST_CHANCE = 6, 20
_ROUNDING, _BATCH_ROUNDING = 1e-5, 1e-4  # relative errors; a batch changes the order of sums
_NARROW = re.compile("float16|float8|qu?int8")


class Judge:
    def __init__(
        self, model: Model, memory: Memory, plays: Plays, verdict: Verdict, *, is_coarse: bool
    ) -> None:
        self._model, self._memory, self._plays, self._verdict = model, memory, plays, verdict
        self._is_coarse = is_coarse
        self._before_holding: Memory | None = None
        self.usual: Results = {}  # of the session alone
        self.unsteady: set[Key] = set()  # which differ however the trial is held
        self.generators: list[str] = []  # the paths of those that are held
        self.changed: list[str] = []  # the paths of the model's own data that plays have changed
        self.is_random = False
        self.failure: str | None = None  # if that was the latest change that it found

    def change_by(
        self,
        changed: Play,
        usual: tuple[Play, Results] | None = None,
        *,
        played: Results | None = None,
        in_batch: bool = False,
    ) -> str | None:
        """How a play differs from the usual one, if it does so every time."""
        fine = _BATCH_ROUNDING if in_batch else _ROUNDING
        tolerance = COARSE_ROUNDING if self._is_coarse else fine

        def judge(first: Results, second: Results) -> Key | None:
            errors = find_errors(first, second, self.unsteady)
            ends = (index for index, path in errors if path.startswith((DRAWS, APART)))
            end = min(ends, default=math.inf)
            errors = {key: errors[key] for key in errors if key[0] < end}
            if in_batch and self._is_coarse:  # such rounding can change a token
                errors |= {
                    x: tolerance for x in errors if errors[x] == math.inf and x[1] != FAILURE
                }
            return beyond(errors, tolerance)

        usual = usual or (self._plays.alone, self.usual)
        if not judge(usual[1], self._plays.run(changed) if played is None else played):
            return None
        self.hold()
        plays = usual[0], changed
        first = list(map(self._plays.run, plays))
        for done in range(_CONFIRMATIONS_AGAINST_CHANCE):
            if (self.unsteady or done < _CONFIRMATIONS) and judge(*first):
                for results, play in zip(first, plays, strict=True):
                    self._note_unsteady(results, self._plays.run(play))
        if (key := judge(*first)) is None:  # so it was chance, as when `open` seeds a generator
            self.note_chance()
            return None
        index, path = key
        self.failure = first[1].get(key) if path == FAILURE else None
        what = f"fails ({self.failure})" if self.failure else f"gets another {path}"
        return f"a session {what} at chunk {index}"

    def hold(self) -> None:
        """From now on, each play starts from the same data and each call from the same chance."""
        self.changed = list(dict.fromkeys(self.changed + self._memory.changed_data()))
        generators = self._memory.hold()
        if not self._before_holding or generators != self.generators:
            self._before_holding = self._before_holding or Memory(self._model)
            self._plays.rewinds = True
            self.generators, self.usual = generators, self._plays.run(self._plays.alone)
            self._note_unsteady(self.usual, self._plays.run(self._plays.alone))

    def note_chance(self) -> None:
        self._verdict.repeats, self.is_random = False, True

    def put_back(self) -> None:
        """Leave the model's own data as it was when it was first held."""
        if self._before_holding:
            self._before_holding.rewind_data()

    def _note_unsteady(self, first: Results, second: Results) -> None:
        errors = find_errors(first, second)
        self.unsteady |= {key for key in errors if errors[key] > _ROUNDING}


def has_narrow_floats(model: Model) -> bool:
    values = (each.value for each in Contents(model, "self").places)
    kinds = (getattr(each, "dtype", "") if is_array(each) else each for each in values)
    names = (str(kind) for kind in kinds if "dtype" in type(kind).__name__.lower())
    return any(map(_NARROW.search, names))
