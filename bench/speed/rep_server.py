"""The baseline for fleets: a ZeroMQ REP socket that answers one robot at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

import msgpack
import numpy as np
import zmq

from tempoact.bench.scripting import function_process, read_line


def serve(factory: str, options: dict[str, Any]) -> None:
    """Say where it listens, and then answer until it is killed."""
    policy = resolve_name(factory)(**options)
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        print(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
        while True:
            request = msgpack.unpackb(socket.recv())
            batch = {key: np.frombuffer(each, "f4")[None] for key, each in request.items()}
            socket.send(policy(batch).tobytes())


class RequestingRobot:
    """Its tick never blocks, and asks again when `prefetch` actions are left."""

    def __init__(
        self, socket: "zmq.Socket[bytes]", horizon: int, prefetch: int, *, waits: bool
    ) -> None:
        self._socket = socket
        self._horizon = horizon
        self._prefetch = prefetch
        self._waits = waits
        self._step = self._covered_until = 0
        self._asked_at: int | None = None

    def starves(self, observation: dict[str, np.ndarray]) -> bool:
        """Tick once."""
        if self._asked_at is not None and self._socket.poll(0):
            self._socket.recv()
            self._covered_until, self._asked_at = self._asked_at + self._horizon, None
        if self._asked_at is None and self._covered_until - self._step <= self._prefetch:
            request = {key: each.tobytes() for key, each in observation.items()}
            self._socket.send(msgpack.packb(request))
            self._asked_at = self._step
        starved = self._step >= self._covered_until
        self._step += not (starved and self._waits)
        return starved


@contextmanager
def requesting_robots(
    factory: str, options: dict[str, Any], horizons: Sequence[int], early: float, *, waits: bool
) -> Iterator[list[RequestingRobot]]:
    """Start a server, with robots that ask again when the share `early` of a horizon is left."""
    with ExitStack() as stack:
        address = read_line(stack.enter_context(function_process(serve, factory, options)))
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(context.destroy, linger=0)
        robots = []
        for horizon in horizons:
            socket = context.socket(zmq.REQ)
            socket.connect(address)
            robots.append(RequestingRobot(socket, horizon, round(early * horizon), waits=waits))
        yield robots
