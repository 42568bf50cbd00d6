"""What is wrong with a model's methods and examples before any session is played."""

import inspect
from collections.abc import Iterator

from tempoact.checks.spelling import find_misspellings
from tempoact.errors import describe
from tempoact.kernels.model import Model
from tempoact.transport.wire.payload import Payload, unpack


def find_bad_declarations(model: Model, examples: Payload) -> Iterator[str]:
    yield from find_misspellings(model)
    yield from find_bad_signatures(model)
    own = [x for x in ("record", "redo") if getattr(type(model), x) is not getattr(Model, x)]
    if len(own) == 1:
        missing = "redo" if own == ["record"] else "record"
        yield f"it has `{own[0]}` but no `{missing}`, so no records are kept. Write both or neither"
    for position, value in enumerate(unpack(examples)["example_inputs"]):
        try:
            model.check_input(value)
        except Exception as error:
            cause = describe(error, "bad_input").message
            yield f"`check_input` refuses example_inputs[{position}] ({cause}). Make them agree"
            break


def find_bad_signatures(model: Model) -> Iterator[str]:
    for name, method in vars(Model).items():
        if name.startswith("_") or not inspect.isfunction(method):
            continue
        given = list(inspect.signature(method).parameters)
        try:
            signature = inspect.signature(getattr(model, name), follow_wrapped=False)
        except (TypeError, ValueError):  # it is no method, which loading reports, or is compiled
            continue
        try:
            signature.bind(*given[1:])
        except TypeError:
            yield f"its `{name}` cannot take its arguments. Write `def {name}({', '.join(given)})`"
