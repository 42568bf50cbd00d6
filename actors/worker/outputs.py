"""From a model's output and record to payloads."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tempoact.actors.messages import client, local
from tempoact.arrays import with_plain_arrays
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device, Wait
from tempoact.kernels.model import Final, Pause, Withheld
from tempoact.transport.wire import h264, jpeg
from tempoact.transport.wire.payload import Payload, pack, unpack
from tempoact.transport.wire.video import DEFAULT_QUALITY


class Output(Struct):
    items: int
    final: bool
    data: Payload
    record: Payload | None = None
    copies: tuple[Wait, ...] = ()  # from the device, which must end before either is read
    paused: bool = False
    withheld: Error | None = None


def read_output(output: Any, device: Device, chunk_items: int, max_bytes: int) -> Output:
    """Check an output and take it out of the model's hands, which may then reuse its buffers."""
    if not isinstance(output, dict):
        raise Error("model_error", f"an output must be a dict, not a {type(output).__name__}")
    final, paused = isinstance(output, Final), isinstance(output, Pause)
    withheld = output.error if isinstance(output, Withheld) else None
    output = with_plain_arrays(output)
    items = _count_items(output, chunk_items)
    data, copies = _take(output, "the output", device, max_bytes)
    return Output(items, final, data, None, copies, paused, withheld)


def with_record(output: Output, record: Any, device: Device, max_bytes: int) -> Output:
    packed, copies = _take(record, "the record", device, max_bytes)
    return replace(output, record=packed, copies=output.copies + copies)


class Compressor:
    """Compresses one session's video. The session holds it, and the outputs' thread runs it."""

    def __init__(self, spec: client.Open, rate: float) -> None:
        self._quality = spec.quality or DEFAULT_QUALITY
        self._encoder = h264.Encoder(rate, self._quality) if spec.encoding == "h264" else None

    def compress(self, stepped: local.Stepped, *, key: bool) -> None:
        assert stepped.data is not None
        data = unpack(stepped.data)
        if self._encoder:
            data, stepped.h264, key = self._encoder.compress(data, key=key)
            stepped.delta = not key
        else:
            data, stepped.jpeg = jpeg.compress(data, self._quality)
        stepped.data = pack(data, borrow_read_only=True)


def check_encoding(encoding: str) -> None:
    if encoding == "h264" and not h264.is_available():
        cure = "install tempoact there with its 'video' extra"
        raise Error("missing_extra", f"the server's worker has no av that can do H.264; {cure}")


def _take(
    value: Any, name: str, device: Device, max_bytes: int
) -> tuple[Payload, tuple[Wait, ...]]:
    taken, wait = device.start_host_copies(value) if isinstance(value, dict) else (value, None)
    arriving = [each for key, each in taken.items() if each is not value[key]] if wait else []
    try:
        payload = pack(taken, owned=arriving)
    except Error as error:
        raise Error("model_error", f"{name} cannot be sent: {error.message}") from None
    if payload.nbytes > max_bytes:
        raise Error("too_large", f"{name} has {payload.nbytes} bytes; the limit is {max_bytes}")
    return payload, (wait,) if wait else ()


def _count_items(output: dict[str, Any], chunk_items: int) -> int:
    lengths = {
        key: len(value)
        for key, value in output.items()
        if hasattr(type(value), "ndim") and value.ndim
    }
    if len(set(lengths.values())) > 1:
        raise Error("model_error", f"an output's arrays differ in their first axis: {lengths}")
    return next(iter(lengths.values()), chunk_items)
