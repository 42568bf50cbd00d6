"""Starting and stopping a host's workers, as threads or as processes."""

import dataclasses
import json
import logging
import os
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from tempoact.actors.messages.local import WorkerExited
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.model import Model
from tempoact.runtime import children, teardown
from tempoact.runtime.worker import Worker, WorkerSpec
from tempoact.transport.sockets import Context
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.worker")
_GRACE_S = 3.0
_PIPE_BYTES = 2**16
_JOIN_TIMEOUT_S = 5.0  # a worker's thread may be stuck in the model

_Spawned = Future[subprocess.Popen[bytes] | None]


class Launcher:
    """Each worker has a thread here that ends when it does, and then reports the cause.

    That report may overtake the worker's last message, so it repeats what the worker said.
    """

    def __init__(self, config: Config, on_exit: Callable[[WorkerExited], None]) -> None:
        self._config = config
        self._on_exit = on_exit
        self._watchers: list[threading.Thread] = []

    def _watch(self, spec: WorkerSpec, until_exit: Callable[[ExitStack], Error | str]) -> None:
        def watch() -> None:
            with ExitStack() as cleanup:  # after the report, which recovery waits for
                cause = until_exit(cleanup)
                why = (cause.message, cause.code) if isinstance(cause, Error) else (cause,)
                self._on_exit(WorkerExited(spec.id, spec.incarnation, *why))

        self._watchers = [thread for thread in self._watchers if thread.is_alive()]
        self._watchers.append(start_thread("worker", watch))

    def _join(self) -> None:
        deadline = time.monotonic() + _JOIN_TIMEOUT_S
        for thread in self._watchers:
            thread.join(max(0.0, deadline - time.monotonic()))


class ThreadLauncher(Launcher):
    def __init__(
        self,
        config: Config,
        on_exit: Callable[[WorkerExited], None],
        context: Context,
        make_model: Callable[[], Model] | None,
    ) -> None:
        super().__init__(config, on_exit)
        self._context = context
        self._make_model = make_model
        self._workers: dict[str, Worker] = {}

    def start(self, spec: WorkerSpec) -> None:
        # Between threads, pieces travel without a copy, so a tensor channel would gain nothing.
        spec = dataclasses.replace(spec, link_host=None)
        try:
            worker = Worker(self._config, spec, self._context, make_model=self._make_model)
        except Error as error:  # such as too many open files, which must not end the supervisor
            failure = error
            self._watch(spec, lambda _: failure)
            return
        self._workers[spec.id] = worker

        def serve(_: ExitStack) -> Error | str:
            try:
                worker.run()
            except Exception as error:
                _log.error("worker %s failed", spec.id, exc_info=error)
                return repr(error)
            return worker.failure or "it stopped"

        self._watch(spec, serve)

    def stop(self, worker_id: str) -> None:
        if worker := self._workers.pop(worker_id, None):
            worker.stop()

    def close(self) -> None:
        for worker_id in list(self._workers):
            self.stop(worker_id)
        self._join()


class ProcessLauncher(Launcher):
    def __init__(self, config: Config, on_exit: Callable[[WorkerExited], None]) -> None:
        super().__init__(config, on_exit)
        self._processes: dict[str, _Spawned] = {}
        self._folder = children.working_folder()

    def start(self, spec: WorkerSpec) -> None:
        config = self._config
        arguments = {"config": dataclasses.asdict(config), "spec": dataclasses.asdict(spec)}
        limits = children.thread_limits(config.max_workers or config.workers)
        spawned = self._processes[spec.id] = Future()

        def serve(cleanup: ExitStack) -> Error | str:
            # Spawned here, because the kernel ends the child with the thread that started it.
            try:
                # It is read without waiting, since the model's own children could hold it open.
                answers, fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                for end in (answers, fd):
                    cleanup.callback(os.close, end)
                process = children.spawn(
                    "worker",
                    self._folder,
                    arguments | {"answer_fd": fd},
                    cleanup,
                    pass_fds=[fd],
                    environment=limits,
                )
                cleanup.callback(children.stop, process, 0)
                cleanup.enter_context(teardown.ending_group(process.pid))
            except OSError as error:
                spawned.set_result(None)
                return f"its process could not be started: {error}"
            spawned.set_result(process)
            status = process.wait()
            try:
                return Error(*json.loads(os.read(answers, _PIPE_BYTES)))
            except (BlockingIOError, ValueError):
                return children.describe_exit(status)

        self._watch(spec, serve)

    def stop(self, worker_id: str) -> None:
        if spawned := self._processes.pop(worker_id, None):
            spawned.add_done_callback(_kill)

    def close(self) -> None:
        running = [process for each in self._processes.values() if (process := each.result())]
        for process in running:
            process.terminate()
        for process in running:
            children.stop(process, _GRACE_S)
        self._join()


def _kill(spawned: _Spawned) -> None:
    if process := spawned.result():
        process.kill()  # it is fenced, and may be stopped or stuck
