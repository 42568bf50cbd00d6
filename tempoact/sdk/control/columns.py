"""What an action's columns are, when both a loop and its model may declare them."""

from tempoact.kernels.actions import Columns, Declared, columns_of, spans, width_of

_ANY_WIDTH = 12  # which columns of any one kind can fill


def merge_columns(own: Declared, models: Declared, key: str | None) -> Declared:
    """The loop's word counts, unless it would spoil what the model says is not linear.

    `key` is the one output that the loop plays, if it has one. A ValueError says what is wrong.
    """
    if own and key and not columns_of(own, key):
        raise ValueError(f"actions names {list(own)}, but action_key is {key!r}")
    merged = {}
    for name in [key] if key else own.keys() | models.keys():
        ours, theirs = columns_of(own, name), columns_of(models, name)
        if ours and theirs and (width := _agreed_width(ours, theirs)) is not None:
            merged[name] = [(kind, count or width) for kind, count in ours]
        elif ours and theirs:
            raise ValueError(f"actions is {ours}, but the model declares {theirs}: leave it out")
        elif ours or theirs:
            merged[name] = ours or theirs
    return merged


def _agreed_width(ours: Columns, theirs: Columns) -> int | None:
    """0 if both fit any, and None if they disagree. To hold a column is always safe."""
    width = width_of(ours) or width_of(theirs)
    if width_of(theirs) not in (0, width):
        return None
    mine, models = (list(spans(each, width or _ANY_WIDTH)) for each in (ours, theirs))
    for kind, span in models:
        for other, its in mine:
            overlaps = its.start < span.stop and span.start < its.stop
            is_same = kind == other and (kind == "angle" or span == its)
            if overlaps and not (kind == "linear" or other == "discrete" or is_same):
                return None
    return width
