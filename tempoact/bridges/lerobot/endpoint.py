"""The Zenoh side: it brings messages from Zenoh's threads to the event loop, and answers back."""

import asyncio
import logging
import socket
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import zenoh
from lerobot.remote_inference.protocol import deployment_prefix, instance_prefix
from lerobot.transport import (
    Envelope,
    ErrorCode,
    ProtocolError,
    ZenohConfig,
    decode_message,
    encode_message,
)
from lerobot.transport.protocol.codec import CodecLimits, peek_envelope

from tempoact.bridges.lerobot.contract import TABLE, LeRobotOptions
from tempoact.bridges.lerobot.robots import Robots
from tempoact.bridges.tasks import Tasks
from tempoact.config import Config
from tempoact.errors import Error, explaining_os_errors
from tempoact.sdk.aio import AsyncClient
from tempoact.transport.address import family_of

_log = logging.getLogger("tempoact.bridges")

_MOST_UNREAD = 16  # messages that wait for the event loop
_UNREAD_TIMEOUT_S = 5.0
_MAX_QUERY_BYTES = 2**16
_SPARE_DECODED_BYTES = 2**20  # for the rest of a chunk, which a robot sends back
_TOPICS = {"obs": "act", "language/request": "language/result"}  # and where the answers go

_Handler = Callable[[Any], Coroutine[Any, Any, None]]


class Endpoint:
    _robots: Robots

    def __init__(self, host: str, port: int, options: LeRobotOptions, config: Config) -> None:
        self._options = options
        self._room = threading.Semaphore(_MOST_UNREAD)
        self._tasks = Tasks()
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self.address = f"tcp/{host}:{_claim_port(host, port)}"
        # LeRobot's settings turn off scouting by multicast and by gossip, and shared memory.
        settings = ZenohConfig(listen_endpoints=[self.address]).build()
        limits = {
            "transport/unicast/max_sessions": options.max_connections,
            # Twice the limit, so that most oversized requests get an answer, not a hang-up.
            "transport/link/rx/max_message_size": 2 * config.max_message_bytes,
        }
        for key, limit in limits.items():
            settings.insert_json5(key, str(limit))
        try:
            self._zenoh = zenoh.open(settings)
        except zenoh.ZError as error:
            raise Error("start_failed", f"cannot listen on {self.address}: {error}") from None

    def close(self) -> None:
        self._zenoh.close()

    def check(self) -> None:
        """Fail now if every robot would be refused."""
        loop = self._loop.result(self._options.timeout_s)
        try:
            asyncio.run_coroutine_threadsafe(self._robots.contract(), loop).result()
        except Error as error:
            if error.code != "loading":  # its workers will join later
                raise

    @asynccontextmanager
    async def serving(self, hub: AsyncClient) -> AsyncIterator[None]:
        self._robots = Robots(hub, self._options)
        self._loop.set_result(asyncio.get_running_loop())
        deployment = self._options.deployment
        self._prefix = instance_prefix(deployment, self._robots.instance_id)
        robots = f"{self._prefix}/sessions/*"
        with ExitStack() as declared:
            keep, liveliness = declared.enter_context, self._zenoh.liveliness()
            callback = self._callback(self._on_presence)
            keep(liveliness.declare_subscriber(f"{robots}/alive", callback))
            for topic in _TOPICS:
                callback = self._callback(partial(self._on_data, topic))
                keep(self._zenoh.declare_subscriber(f"{robots}/{topic}", callback))
            keep(liveliness.declare_token(f"{self._prefix}/alive"))
            describe = f"{deployment_prefix(deployment)}/describe"
            for key in (f"{robots}/control", f"{self._prefix}/open", describe):
                callback = self._callback(self._on_query)
                keep(self._zenoh.declare_queryable(key, callback, complete=True))
            yield

    def _callback(self, handler: _Handler) -> Any:
        """While the loop is behind, Zenoh's thread waits, which pushes back on the robots."""
        loop = self._loop.result()

        async def read(message: Any) -> None:
            self._room.release()
            await handler(message)

        def receive(message: Any) -> None:
            if not self._room.acquire(timeout=_UNREAD_TIMEOUT_S):
                _log.warning("%s dropped a message after %g s", TABLE, _UNREAD_TIMEOUT_S)
                return
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: self._tasks.spawn(read(message)))

        return zenoh.handlers.Callback(receive, indirect=False)

    async def _on_presence(self, sample: Any) -> None:
        session_id = str(sample.key_expr).split("/")[-2]
        if sample.kind == zenoh.SampleKind.PUT:
            self._robots.arrive(session_id)
        else:  # for good: a client that has lost sight of its server never goes on
            await self._robots.sessions.end(session_id)

    async def _on_query(self, query: Any) -> None:
        with query:
            fits = query.payload is not None and len(query.payload) <= _MAX_QUERY_BYTES
            try:
                request = self._decode(query.payload.to_bytes() if fits else b"")
            except ProtocolError as error:
                query.reply_err(f"{error}; a query has up to {_MAX_QUERY_BYTES} bytes")
            else:
                query.reply(query.key_expr, await self._answer(request))

    async def _on_data(self, topic: str, sample: Any) -> None:
        payload = sample.payload.to_bytes()
        try:
            reply = await self._answer(self._decode(payload))
        except ProtocolError as error:
            _log.warning("%s cannot read a robot's message: %s", TABLE, error)
            try:
                reply = encode_message(peek_envelope(payload).error(error.code, str(error)))
            except ProtocolError:  # without the request's id, the robot would ignore an answer
                return
        key = str(sample.key_expr).removesuffix(topic) + _TOPICS[topic]
        # A robot that does not read must not hold up the others.
        self._zenoh.put(key, reply, congestion_control=zenoh.CongestionControl.DROP)

    def _decode(self, payload: bytes) -> Envelope:
        """A JPEG of 1 kB can claim 48 MB. Twice, so that most wrong shapes are refused by name."""
        most_bytes = 2 * self._robots.observation_bytes + _SPARE_DECODED_BYTES
        return decode_message(payload, CodecLimits(max_decoded_bytes=most_bytes))

    async def _answer(self, request: Envelope) -> bytes:
        if len(self._tasks) > 4 * self._options.max_connections + _MOST_UNREAD:
            reply = request.error(ErrorCode.BUSY, "the bridge has too many requests in flight")
        else:
            reply = await self._robots.answer(request)
        encoded: bytes = encode_message(reply)
        return encoded


def _claim_port(host: str, port: int) -> int:
    """Zenoh does not tell which port it took, and so is given one that has just been free."""
    with (
        explaining_os_errors("start_failed", f"listen on {host}:{port}"),
        socket.create_server((host.strip("[]"), port), family=family_of(host)) as holder,
    ):
        return int(holder.getsockname()[1])
