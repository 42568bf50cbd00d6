"""From a model's output to a chunk's payload."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from tempoact.arrays import with_plain_arrays
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Final
from tempoact.transport.wire import jpeg
from tempoact.transport.wire.payload import Payload, pack, unpack


class Output(NamedTuple):
    items: int
    final: bool
    slow: bool  # `finish` waits for the device or compresses
    finish: Callable[[], tuple[Payload | None, list[str]]]  # the data, and its JPEG keys


def read_output(
    output: Any,
    form: Literal["raw", "jpeg", "discard"],
    device: Device,
    chunk_items: int,
    max_bytes: int,
) -> Output:
    """Check an output and take it out of the model's hands, which may then reuse its buffers."""
    if not isinstance(output, dict):
        raise Error("model_error", f"an output must be a dict, not a {type(output).__name__}")
    final, output = isinstance(output, Final), with_plain_arrays(output)
    items = _count_items(output, chunk_items)
    if form == "discard":
        return Output(items, final, False, lambda: (None, []))
    output, wait_for_copies = device.start_host_copies(output)
    try:
        payload = pack(output, borrow_read_only=True)
    except Error as error:
        raise Error("model_error", f"the output cannot be sent: {error.message}") from None
    if payload.nbytes > max_bytes:
        raise Error("too_large", f"the output has {payload.nbytes} bytes; the limit is {max_bytes}")

    def finish() -> tuple[Payload, list[str]]:
        if wait_for_copies:
            wait_for_copies()
        if form == "raw":
            return payload, []
        compressed, keys = jpeg.compress(unpack(payload))
        return pack(compressed, borrow_read_only=True), keys

    return Output(items, final, form == "jpeg" or wait_for_copies is not None, finish)


def _count_items(output: dict[str, Any], chunk_items: int) -> int:
    lengths = {
        key: len(value)
        for key, value in output.items()
        if hasattr(type(value), "ndim") and value.ndim
    }
    if len(set(lengths.values())) > 1:
        raise Error("model_error", f"an output's arrays differ in their first axis: {lengths}")
    return next(iter(lengths.values()), chunk_items)
