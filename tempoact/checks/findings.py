"""What the trials report, and the words for each fault and its cure."""

from dataclasses import dataclass, field
from typing import NamedTuple

RANDOM = (
    "it is random from outside its state, so the same seed and inputs do not repeat: it draws on "
    "{}. Derive random numbers from a seed and a count in the state, or add `record` and `redo`"
)
UNKNOWN_CHANCE = "a clock, an unseeded generator or data that an earlier session has left"
KEPT = (
    "{} once other sessions have run, because they share {}. Keep all of a session's data in the "
    "state that `open` and `step` return, and none on `self`"
)
RESEEDED = (
    "`open` seeds {}, which every session then draws on, so each new session changes the others. "
    "Derive random numbers from a seed and a count in the state"
)
_BY_ROW = (
    "Compute each row by itself, with no statistics or random numbers of the whole batch, or keep "
    "such sessions apart with `batch_key` or the config's max_batch = 1"
)
MIXED = "{} when the other sessions in its batch change. " + _BY_ROW
BY_SIZE = "{} in a batch than alone, by more than rounding. " + _BY_ROW
LOSSY_MOVE = (
    "{} after a move, so `export` and `restore` lose something. Have them carry all that a later "
    "step reads, in its own type, and not a view of it or a handle to data that the model keeps"
)
TIED = (
    "{}, and its results depend on that. A move splits them as soon as `export` or `restore` "
    "copies either: keep only the whole in the state, and take the view in `step`"
)
LOSSY_REDO = (
    "{} after a redo, so `record` and `redo` lose something. Have `redo` make every change to the "
    "state that `step` and `commit` make"
)
STAYS_LOST = (
    "{} is not the same after a {}, so {} lose it, though no output has shown that yet. Have them "
    "carry it in its own type, or drop it from the state. Until then, clients are told of a reset"
)
COPIERS = {"move": "`export` and `restore`", "redo": "`record` and `redo`"}
IN_PLACE = (
    "steps_in_place is False, but a step that is tried again gives another result. Set it to True, "
    "or have `step` return a new state"
)


class Finding(NamedTuple):
    text: str
    is_unsafe: bool = False  # no worker serves such a model


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    repeats: bool | None = None
    spared: list[str] = field(default_factory=list)  # what a copy may renew, such as a cache
    steps_in_place: bool | None = None  # None if the trials showed neither
    shapes: dict[str, str] = field(default_factory=dict)  # of the first example and its output
    output_bytes: int = 0
