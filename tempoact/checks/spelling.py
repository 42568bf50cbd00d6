"""Names that were probably meant to be one of `Model`'s, and that nothing reads."""

from collections.abc import Iterator
from difflib import get_close_matches

from tempoact.kernels.contents import functions_of, names_in
from tempoact.kernels.model import Model

_LIKENESS = 0.8


def find_misspellings(model: Model) -> Iterator[str]:
    classes = [each for each in type(model).__mro__ if each not in Model.__mro__]
    own = {name: value for each in (*classes, model) for name, value in vars(each).items()}
    members = (member for each in classes for member in vars(each).values())
    functions = (each for member in members for each in functions_of(member))
    read = {name for each in functions for name in names_in(each.__code__, "LOAD_")}
    for name, value in own.items():
        if name.startswith("_") or name in read or hasattr(Model, name):
            continue
        unset = (each for each in vars(Model) if each not in own and not each.startswith("_"))
        alike = [each for each in unset if callable(vars(Model)[each]) == callable(value)]
        for meant in get_close_matches(name, alike, 1, _LIKENESS):
            yield f"nothing reads its `{name}`. If you meant `{meant}`, rename it"
