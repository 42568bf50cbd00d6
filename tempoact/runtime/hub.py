"""The hub's driver: its socket, its loop and its own workers."""

import secrets
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tempoact.actors.actor import DIRECTOR, DRIVER, GATEWAY, OBSERVER
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.gateway import Gateway
from tempoact.actors.messages import client, cluster, kinds_in, local
from tempoact.actors.node import Listener
from tempoact.config import Config
from tempoact.kernels.model import Model
from tempoact.runtime import teardown
from tempoact.runtime.launchers import ProcessLauncher, ThreadLauncher
from tempoact.runtime.observer import Observer
from tempoact.runtime.pools import own_worker_configs, pool_specs
from tempoact.runtime.worker import WorkerSpec
from tempoact.transport import curve, descriptors
from tempoact.transport.address import check_exposure, host_towards, with_scheme
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.wire.codec import Codec, Message

_LEAST_FRAME_LIMIT_BYTES = 4 * 2**20  # a snapshot's pieces must pass


class Hub:
    def __init__(self, config: Config, make_models: Mapping[str, Callable[[], Model]] = {}) -> None:
        remedy = "set keys (see tempoact keygen), or allow anyone in plain text with insecure"
        protected = config.keys is not None or config.insecure
        check_exposure(with_scheme(config.bind), protected=protected, remedy=remedy)
        keys = curve.read_keys(Path(config.keys, "hub.key")) if config.keys else None
        roles = curve.read_allow_list(Path(config.keys)) if config.keys else {}
        self._config = config
        self._ranks: dict[str, dict[str, int]] = {}  # of its own workers, by device and id
        self.context = Context()

        with ExitStack() as cleanup:
            self.context.hold()
            cleanup.callback(self.context.release)
            fence = config.isolation == "process"
            director = Director(pool_specs(config), fence_own_workers=fence)
            self._director = director
            observer = Observer(config)
            actors = {GATEWAY: Gateway(config, roles, descriptors.have_spare), DIRECTOR: director}
            self._node = Listener(actors, GATEWAY, {DRIVER: self._obey, OBSERVER: observer.see})

            self.private_address = self._make_private_address(cleanup)
            self._launchers = {
                name: ProcessLauncher(pool, self._tell_director)
                if config.isolation == "process"
                else ThreadLauncher(pool, self._tell_director, self.context, make_models.get(name))
                for name, pool in own_worker_configs(config).items()
            }
            # After the loop has closed, so that the director does not see its workers go.
            for launcher in self._launchers.values():
                cleanup.callback(launcher.close)

            socket = Socket(self.context, listens=True)
            codec = Codec(kinds_in(client, cluster))
            self._loop = Loop(socket, codec, self._node, answers_junk=True)
            cleanup.callback(self._loop.close)
            if keys:
                authenticator = curve.Authenticator(self.context.zmq, roles.__contains__)
                cleanup.callback(authenticator.socket.close)
                self._loop.watch(authenticator.socket, authenticator.answer)
            # Twice the limit, so that most oversized messages get an answer, not a hang-up.
            frame_bytes = max(2 * config.max_message_bytes, _LEAST_FRAME_LIMIT_BYTES)
            socket.bind(self.private_address, frame_bytes)
            self.address = socket.bind(config.bind, frame_bytes, keys)

            cleanup.callback(observer.close)
            self.addresses = {"hub": self.address} | observer.start(self._read_status)
            self._cleanup = cleanup.pop_all()

    def run(self) -> None:
        """Serve until `stop`."""
        with self._cleanup:
            self._loop.run()
            self._tell_director(local.Shutdown())

    def stop(self) -> None:
        self._loop.stop()

    def _make_private_address(self, cleanup: ExitStack) -> str:
        """The way in for this server's own parts, which need no key."""
        if self._config.isolation == "thread":
            return f"inproc://tempoact-{secrets.token_hex(8)}"
        # Only its owner can enter the folder. A socket's path holds 107 characters at most.
        parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tempoact-", dir=parent))
        cleanup.enter_context(teardown.removing_socket(Path(folder, "hub")))
        return f"ipc://{folder}/hub"

    def _read_status(self) -> dict[str, Any]:
        with self._loop:
            return self._director.status()

    def _tell_director(self, message: Message) -> None:
        with self._loop:
            self._node.tell(DIRECTOR, message)

    def _obey(self, message: Message) -> None:
        if isinstance(message, local.StartWorker):
            link_host = self._config.link_host or host_towards(self.address)
            ranks = self._ranks.setdefault(self._config.pools()[message.pool].device, {})
            rank = ranks.setdefault(message.worker, len(ranks))
            spec = WorkerSpec(
                message.worker, self.private_address, message.incarnation, rank, link_host
            )
            self._launchers[message.pool].start(spec)
        elif isinstance(message, local.StopWorker):
            for launcher in self._launchers.values():
                launcher.stop(message.worker)
