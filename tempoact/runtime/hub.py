"""The hub's driver: its socket and its loop."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tempoact.actors.actor import DIRECTOR, DRIVER, GATEWAY, OBSERVER, STORE, Actor, Wake
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.gateway import Gateway
from tempoact.actors.messages import client, cluster, kinds_in, local
from tempoact.actors.node import Handlers, Listener
from tempoact.config import Config
from tempoact.runtime.observer import Observer
from tempoact.runtime.pools import pool_specs
from tempoact.runtime.store_thread import StoreThread
from tempoact.store.databases import Location
from tempoact.transport import allow_list, curve, descriptors
from tempoact.transport.address import check_exposure, is_loopback, with_scheme
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.wire.codec import Codec, Message
from tempoact.transport.wire.link import next_tick

_log = logging.getLogger("tempoact.hub")
_PARKING_S = 10.0
_LEAST_FRAME_LIMIT_BYTES = 4 * 2**20  # a snapshot's pieces must pass


class _Pulse(Actor):
    def receive(self, message: Message, sender: str) -> None:
        self.out.send(DRIVER, Wake())
        self.out.wake_at(next_tick(self.out.now))


class Hub:
    on_pulse: Callable[[], object] | None = None  # called on the loop, at every tick

    def __init__(self, config: Config, private_address: str, private_fd: int | None = None) -> None:
        """The private address is the way in for this server's own parts, which need no key."""
        remedy = "set keys (see tempoact keygen), or allow anyone in plain text with insecure"
        protected = config.keys is not None or config.insecure
        check_exposure(with_scheme(config.bind), protected=protected, remedy=remedy)
        keys = curve.read_keys(Path(config.keys, "hub.key")) if config.keys else None
        self._roles = curve.read_allow_list(Path(config.keys)) if config.keys else {}
        self._config = config
        self._has_parked = False
        self.context = Context()

        with ExitStack() as cleanup:
            self.context.hold()
            cleanup.callback(self.context.release)
            observer = Observer(config)
            store = StoreThread(location := Location(config.store), self._take_answer)
            cleanup.callback(store.close)
            handlers: Handlers = {DRIVER: self._obey, OBSERVER: observer.see, STORE: store.ask}
            self._node = Listener(self._begin(_now_ms()), GATEWAY, handlers)

            socket = Socket(self.context, listens=True)
            codec = Codec(kinds_in(client, cluster))
            self._loop = Loop(socket, codec, self._node, answers_junk=True)
            cleanup.callback(self._loop.close)
            for source, on_readable in socket.screen(self._roles).items():
                self._loop.watch(source, on_readable)
            # Twice the limit, so that most oversized messages get an answer, not a hang-up.
            frame_bytes = max(2 * config.max_message_bytes, _LEAST_FRAME_LIMIT_BYTES)
            address = socket.bind(config.bind, frame_bytes, keys)
            socket.bind_privately(private_address, private_fd)

            if config.keys:
                keys_folder = Path(config.keys).absolute()
                cleanup.enter_context(allow_list.following(keys_folder, self._roles, self._allow))
            cleanup.callback(observer.close)
            self.addresses = {"hub": address} | observer.start(self._read_status)
            self._cleanup = cleanup.pop_all()
        _log.info("the store is at %s", location)

    def run(self) -> None:
        """Serve until `stop`."""
        with self._cleanup:
            self._loop.run()
            with self._loop:
                self._node.tell(DIRECTOR, local.Shutdown())
            deadline = time.monotonic() + _PARKING_S  # only last snapshots are lost after that
            self._loop.run(until=lambda: self._has_parked or time.monotonic() >= deadline)

    def stop(self) -> None:
        self._loop.stop()

    def _allow(self, roles: dict[str, curve.Role]) -> None:
        with self._loop:
            self._roles.clear()
            self._roles.update(roles)
            self._node.tell(GATEWAY, local.RolesChanged())

    def _read_status(self) -> dict[str, Any]:
        with self._loop:
            return self._director.status()

    def _take_answer(self, answer: Message) -> None:
        with self._loop:
            self._node.tell(DIRECTOR, answer, STORE)

    def _begin(self, term: int) -> dict[str, Actor]:
        self._director = Director(pool_specs(self._config), term)
        # Beyond loopback, `insecure` was needed to start without keys, and it lets anyone in.
        is_open = not is_loopback(with_scheme(self._config.bind))
        gateway = Gateway(self._config, self._roles, descriptors.have_spare, is_open=is_open)
        return {GATEWAY: gateway, DIRECTOR: self._director, "pulse": _Pulse()}

    def _obey(self, message: Message) -> None:
        if isinstance(message, local.StartOver):
            _log.warning("a worker has served a later hub, so this one starts over")
            self._node.start_over(self._begin(max(message.term, _now_ms())))
        elif isinstance(message, local.Shutdown):
            self._has_parked = True
            self._loop.stop()
        elif isinstance(message, Wake) and self.on_pulse:
            self.on_pulse()


def _now_ms() -> int:
    return time.time_ns() // 10**6
