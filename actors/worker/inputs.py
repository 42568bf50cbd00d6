"""An input as the model sees it, and the model's verdict on it."""

from collections.abc import Callable, Sequence

from tempoact.errors import Error, describe
from tempoact.kernels.model import Model, Tree, without_autograd
from tempoact.transport.wire.cameras import Decoder
from tempoact.transport.wire.payload import Payload, unpack

CheckInput = Callable[[Payload, Sequence[Payload]], None]  # an input, and the events beside it


def read_input(value: Payload, events: Sequence[Payload]) -> Tree:
    given = unpack(value, Decoder())
    if not events:
        return given
    given = {} if given is None else given
    if type(given) is not dict or type(own := given.get("events", [])) is not list:
        raise Error("bad_input", 'events need an input that is a dict, with room for "events"')
    return given | {"events": own + [unpack(event) for event in events]}


def check_required(init: Tree, model: Model) -> None:
    for name in model.required_init_fields or ():
        if not isinstance(init, dict) or init.get(name) is None:
            cure = f'give it in init, as in client.open({{"{name}": ...}})'
            raise Error("bad_input", f'this model cannot start without "{name}": {cure}')


def input_checker(model: Model) -> CheckInput:
    def check(value: Payload, events: Sequence[Payload]) -> None:
        try:
            with without_autograd():
                model.check_input(read_input(value, events))
        except Exception as error:
            raise describe(error, "bad_input") from None

    return check if type(model).check_input is not Model.check_input else lambda *_: None
