"""The versions of a pool's model. A state belongs to one, and only its workers ever hold it."""

from dataclasses import dataclass, field
from functools import cached_property

from tempoact.actors.hub.core.transfer_costs import TransferCosts
from tempoact.actors.messages.cluster import ModelInfo

# Models with one fingerprint share their states, but may differ in what a journal or a client sees.
_SEEN_BY_CLIENTS = ("rate", "chunk_items", "shapes", "actions")
_AGREED = ("recovery", "has_records", "kept_records", "forms", *_SEEN_BY_CLIENTS)


@dataclass(eq=False)
class Version:
    """It ranks by its workers' seniority, so that a restarted hub finds the same order."""

    model: ModelInfo
    seniority: int  # of its first worker
    upgraded: int = 0  # of the last of its workers that joined with `upgrade`
    costs: TransferCosts = field(default_factory=TransferCosts)
    accepts: dict[str, bool] = field(default_factory=dict)  # its answers, by fingerprint
    has_left: bool = False  # its last worker to go was told to, and so will not be restarted

    @cached_property
    def vector_model(self) -> ModelInfo:
        return self.model.for_rows(1)

    def can_carry_on(self, other: "Version") -> bool:
        """Whether a live session of the other can move here, with its state and its journal."""
        is_accepted = self.accepts.get(other.model.fingerprint, False)
        return is_accepted and not _difference(self.model, other.model, _AGREED)

    def can_take_over(self, other: "Version") -> bool:
        """Whether a client could go on with this one, without being set up again."""
        return not _difference(self.model, other.model, _SEEN_BY_CLIENTS)


def mismatch(theirs: ModelInfo, ours: ModelInfo) -> str | None:
    """Why a worker with `theirs` is not of the version `ours`."""
    if theirs.fingerprint != ours.fingerprint:
        text = f"it runs {theirs.fingerprint}, but the hub serves {ours.fingerprint}"
        text += _differing_parts(theirs.parts, ours.parts)
        seen = _difference(theirs, ours, _SEEN_BY_CLIENTS)
        return f"{text}; {seen}" if seen else text
    return _difference(theirs, ours, _AGREED)


def _differing_parts(theirs: dict[str, str], ours: dict[str, str]) -> str:
    names = [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
    if not (theirs and ours and names):
        return ""
    shown = [f"{x} ({theirs.get(x, 'absent')}, not {ours.get(x, 'absent')})" for x in names[:3]]
    more = f" and {len(names) - 3} more" if names[3:] else ""
    return f"; they differ in {', '.join(shown)}{more}"


def _difference(theirs: ModelInfo, ours: ModelInfo, names: tuple[str, ...]) -> str | None:
    for name in names:
        if (its := getattr(theirs, name)) != (own := getattr(ours, name)):
            return f"its model has {name} = {its!r:.500}, but the hub's has {own!r:.500}"
    return None
