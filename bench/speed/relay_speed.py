"""What the runtime adds to a round trip, beside the least that three processes could do.

The bare relay is a client, a forwarder and an echo on plain pyzmq and msgpack, over the same
transports as a server: IPC behind the middle process, and in front of it TCP, or IPC as for the
process that called `serve`. The WebSocket rival has no middle process. All are timed in turns.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgpack
import numpy as np
import zmq

from tempoact.bench.scripting import function_process, make_parser, read_line, write_json
from tempoact.bench.speed.free_models import FreeVideo
from tempoact.errors import require
from tempoact.runtime.serving import serve
from tempoact.sdk.blocking import connect

RoundTrip = Callable[[str], np.ndarray]

_TURNS = 10
_CALLS_PER_TURN = {"small": 300, "video": 8, "writable video": 8}


def _time_turn(round_trip: RoundTrip, want: str, calls: int) -> list[float]:
    assert round_trip(want).flat[-1] == 1
    times_s = []
    for _ in range(calls):
        started_at = time.perf_counter()
        round_trip(want)
        times_s.append(time.perf_counter() - started_at)
    return times_s


def _answer(model: FreeVideo, request: bytes) -> tuple[dict[str, Any], np.ndarray]:
    ((_, output),) = model.step([None], [msgpack.unpackb(request)])
    return {"dtype": output["data"].dtype.str, "shape": output["data"].shape}, output["data"]


def _echo(address: str) -> None:
    socket, model = zmq.Context().socket(zmq.DEALER), FreeVideo()
    socket.connect(address)
    print(flush=True)
    while True:
        route, request = socket.recv_multipart()
        header, array = _answer(model, request)
        socket.send_multipart([route, msgpack.packb(header), array.data], copy=False)


def _forward(address: str) -> None:
    context, poller = zmq.Context(), zmq.Poller()
    front, back = context.socket(zmq.ROUTER), context.socket(zmq.DEALER)
    back.bind(address)
    front.bind(f"{address}-front")
    print(f"tcp://127.0.0.1:{front.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
    for socket in (front, back):
        poller.register(socket, zmq.POLLIN)
    while True:
        for socket, _ in poller.poll():
            frames = socket.recv_multipart(copy=False)
            (back if socket is front else front).send_multipart(frames, copy=False)


def _serve_websocket() -> None:
    model = FreeVideo()

    def handle(connection: Any) -> None:
        for request in connection:
            header, array = _answer(model, request)
            connection.send(msgpack.packb(header | {"data": array.tobytes()}))

    listen = require("websockets.sync.server", "server").serve
    with listen(handle, "127.0.0.1", 0, compression=None, max_size=None) as server:
        print(f"ws://127.0.0.1:{server.socket.getsockname()[1]}", flush=True)
        server.serve_forever()


def _bare_relay(stack: ExitStack, *, tcp: bool) -> RoundTrip:
    back = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/relay"
    socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
    tcp_address = read_line(stack.enter_context(function_process(_forward, back)))
    socket.connect(tcp_address if tcp else f"{back}-front")
    read_line(stack.enter_context(function_process(_echo, back)))

    def round_trip(want: str) -> np.ndarray:
        socket.send(msgpack.packb({"want": want}))
        packed, data = socket.recv_multipart(copy=False)
        header = msgpack.unpackb(packed.bytes)
        return np.frombuffer(data.buffer, header["dtype"]).reshape(header["shape"])

    return round_trip


def _websocket(stack: ExitStack) -> RoundTrip:
    dial = require("websockets.sync.client", "server").connect
    address = read_line(stack.enter_context(function_process(_serve_websocket)))
    connection = stack.enter_context(dial(address, compression=None, max_size=None))

    def round_trip(want: str) -> np.ndarray:
        connection.send(msgpack.packb({"want": want}))
        reply = msgpack.unpackb(connection.recv())
        return np.frombuffer(reply["data"], reply["dtype"]).reshape(reply["shape"])

    return round_trip


def _tempoact(stack: ExitStack, *, tcp: bool) -> RoundTrip:
    runtime = stack.enter_context(serve(model=FreeVideo, isolation="process"))
    # By another name, the address is not recognised as this process's own server.
    address = runtime.address.replace("127.0.0.1", "localhost") if tcp else runtime.address
    session = stack.enter_context(connect(address)).open()

    def round_trip(want: str) -> np.ndarray:
        array: np.ndarray = session.step({"want": want}).data["data"]
        return array

    return round_trip


def measure() -> dict[str, dict[str, float]]:
    """The median seconds of each kind of round trip, for each rival."""
    with ExitStack() as stack:
        round_trips = {
            "relay, IPC": _bare_relay(stack, tcp=False),
            "tempoact, IPC": _tempoact(stack, tcp=False),
            "relay, TCP": _bare_relay(stack, tcp=True),
            "tempoact, TCP": _tempoact(stack, tcp=True),
            "WebSocket": _websocket(stack),
        }
        medians_s = {}
        for want, calls in _CALLS_PER_TURN.items():
            times_s: dict[str, list[float]] = {name: [] for name in round_trips}
            for _ in range(_TURNS):
                for name, round_trip in round_trips.items():
                    times_s[name] += _time_turn(round_trip, want, calls)
            medians_s[want] = {name: statistics.median(each) for name, each in times_s.items()}
    return medians_s


def main() -> None:
    options = make_parser(__doc__, "out").parse_args()
    medians_s = measure()
    print(f"{'median, ms':16}", *(f"{name:>14}" for name in medians_s["small"]))
    for want, row in medians_s.items():
        print(f"{want:16}", *(f"{1000 * median_s:14.3f}" for median_s in row.values()))
    small_s = medians_s["small"]
    for by in ("IPC", "TCP"):
        ratio = small_s[f"tempoact, {by}"] / small_s[f"relay, {by}"]
        print(f"small, {by}: {ratio:.2f} times the relay's time (target: 3 at most)")
    write_json(options.out / "relay.json", medians_s)


if __name__ == "__main__":
    main()
