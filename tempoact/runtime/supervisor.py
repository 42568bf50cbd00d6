"""The supervisor's driver: a loop in the serving process, and the workers that it launches."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from tempoact.actors.actor import DRIVER, SUPERVISOR
from tempoact.actors.messages import client, cluster, kinds_in, local
from tempoact.actors.node import Dialler
from tempoact.actors.supervisor import Supervisor
from tempoact.config import Config
from tempoact.kernels.model import Model
from tempoact.runtime.launchers import ProcessLauncher, ThreadLauncher
from tempoact.runtime.pools import local_worker_configs
from tempoact.runtime.worker import WorkerSpec
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec, Message


class LocalWorkers:
    def __init__(
        self,
        config: Config,
        hub: str,
        link_host: str,
        context: Context,
        make_models: Mapping[str, Callable[[], Model]],
    ) -> None:
        """`hub` is its private address. With threads, `context` must be the hub's."""
        self._hub, self._link_host = hub, link_host
        self._devices = {name: pool.device for name, pool in config.pools().items()}
        self._ranks: dict[str, dict[str, int]] = {}  # by device and id
        has_threads = config.isolation == "thread"
        self._launchers = {
            name: ThreadLauncher(pool, self._tell, context, make_models.get(name))
            if has_threads
            else ProcessLauncher(pool, self._tell)
            for name, pool in local_worker_configs(config).items()
        }
        self._node = Dialler(
            {SUPERVISOR: Supervisor(config.pools(), has_threads=has_threads)},
            SUPERVISOR,
            {DRIVER: self._obey},
            lambda: secrets.token_bytes(LINK_TOKEN_BYTES),
        )
        socket = Socket(context, listens=False)
        socket.connect(hub)
        self._loop = Loop(socket, Codec(kinds_in(client, cluster)), self._node, answers_junk=False)
        self._thread = start_thread("supervisor", self._loop.run)

    def stop_supervising(self) -> None:
        """From now on, a worker that exits is neither reported nor replaced."""
        self._loop.stop()
        self._thread.join()
        self._loop.close(linger=False)

    def close(self) -> None:
        with ExitStack() as cleanup:
            for launcher in self._launchers.values():
                cleanup.callback(launcher.close)

    def _tell(self, message: Message) -> None:
        with self._loop:
            self._node.tell(SUPERVISOR, message)

    def _obey(self, message: Message) -> None:
        if isinstance(message, local.StartWorker):
            name, pool = message.worker, message.pool
            ranks = self._ranks.setdefault(self._devices[pool], {})
            rank = ranks.setdefault(name, len(ranks))
            spec = WorkerSpec(name, self._hub, message.incarnation, rank, self._link_host, pool)
            self._launchers[pool].start(spec)
        elif isinstance(message, local.StopWorker):
            for launcher in self._launchers.values():
                launcher.stop(message.worker)
