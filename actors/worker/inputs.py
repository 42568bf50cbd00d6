"""The model's verdict on an input."""

from collections.abc import Callable

from tempoact.errors import describe
from tempoact.kernels.model import Model
from tempoact.transport.wire.payload import Payload, unpack


def input_checker(model: Model) -> Callable[[Payload], None]:
    def check(value: Payload) -> None:
        try:
            model.check_input(unpack(value))
        except Exception as error:
            raise describe(error, "bad_input") from None

    return check if type(model).check_input is not Model.check_input else lambda _: None
