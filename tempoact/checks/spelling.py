"""Names that were probably meant to be one of `Model`'s, and that nothing reads."""

from collections.abc import Iterator
from difflib import SequenceMatcher, get_close_matches

from tempoact.kernels.contents import functions_of, names_in
from tempoact.kernels.model import Model

_LIKENESS = 0.85  # of a name with several words
_SYNONYMS = {
    "chunk_items": ("chunksize", "chunklen", "chunklength", "chunkframes", "itemsperchunk"),
    "example_inputs": ("examples", "example"),
    "rate": ("fps", "framerate"),
    "steps_in_place": ("inplace",),
}


def find_misspellings(model: Model | type[Model]) -> Iterator[str]:
    kind = model if isinstance(model, type) else type(model)
    classes = [each for each in kind.__mro__ if each not in Model.__mro__]
    own = {name: value for each in (*classes, model) for name, value in vars(each).items()}
    members = (member for each in classes for member in vars(each).values())
    functions = (each for member in members for each in functions_of(member))
    read = {name for each in functions for name in names_in(each.__code__, "LOAD_")}
    # Loading has put the defaults of some on the instance.
    given = {
        x for x, value in own.items() if not (value is None or (type(value) is list and not value))
    }
    unset = [each for each in vars(Model) if not (each.startswith("_") or each in given)]
    for name, value in own.items():
        if name.startswith("_") or name in read or hasattr(Model, name):
            continue
        alike = (each for each in unset if callable(vars(Model)[each]) == callable(value))
        for meant in get_close_matches(name, [x for x in alike if _is_slip(name, x)], 1, 0):
            yield f"nothing reads its `{name}`. If you meant `{meant}`, rename it"


def _is_slip(name: str, meant: str) -> bool:
    typed, right = (each.replace("_", "").lower() for each in (name, meant))
    if typed in (right, *_SYNONYMS.get(meant, ())):
        return True
    if "_" in meant:
        return SequenceMatcher(None, typed, right).ratio() >= _LIKENESS
    # A short word with another letter is mostly another word, as `report` and `reload` are.
    slips = {f"{right}s"}
    for at in range(1, len(right)):
        before, letter, after = right[:at], right[at], right[at + 1 :]
        slips |= {before + after, before + 2 * letter + after}
        slips.add(before + after[:1] + letter + after[1:])
    return typed in slips
