"""Where the hub's process and the workers' processes start."""

import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import orjson

from tempoact.config import Config, parse_config
from tempoact.errors import Error, explaining_descriptors
from tempoact.runtime import children, log_relay, signals
from tempoact.runtime.hub import Hub
from tempoact.runtime.worker import Worker, WorkerSpec
from tempoact.transport.sockets import Context
from tempoact.transport.threads import start_thread


def main(arguments: dict[str, Any]) -> NoReturn:
    source = arguments["spec"]["id"] if "spec" in arguments else arguments["role"]
    with (
        socket.socket(fileno=arguments["log_fd"]) as end,
        log_relay.sending(end, source, arguments["log_level"]),
    ):
        _run(arguments)


def _run(arguments: dict[str, Any]) -> NoReturn:
    config = parse_config(arguments["config"])
    if arguments["role"] == "hub":
        _run_hub(config, arguments)
        sys.exit()
    children.die_with_parent_thread()
    children.follow_parent(arguments["parent"], lambda: os._exit(1))
    worker = Worker(config, WorkerSpec(**arguments["spec"]), Context())

    def report() -> None:
        if worker.failure:
            os.write(arguments["answer_fd"], orjson.dumps(worker.failure.args))

    # The hub is ending it, or the whole server is being stopped, so there is nowhere to drain to.
    signals.watch([signal.SIGTERM], lambda _: worker.stop())
    run_worker(worker, report)


def run_worker(worker: Worker, before_exit: Callable[[], object]) -> NoReturn:
    """The model gets the main thread, which its script may need, as for `signal.signal`."""

    def serve() -> None:
        status = 1
        try:
            worker.serve()
            before_exit()
            status = 1 if worker.failure else 0
        except Exception:
            traceback.print_exc()
        finally:
            children.exit_now(status)

    start_thread("worker", serve)
    try:
        worker.execute()
    finally:
        while True:  # until the other thread ends the process
            with suppress(BaseException):  # from a script's own signal handler
                signal.pause()


def _run_hub(config: Config, arguments: dict[str, Any]) -> None:
    # Each client takes a descriptor, and the usual soft limit is only 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # an unlimited one may be refused
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with os.fdopen(arguments["answer_fd"], "wb") as answer:
        try:
            with explaining_descriptors("start the hub"):
                hub = Hub(config)
        except Error as error:
            answer.write(orjson.dumps({"error": error.args}))
            return
        signal.signal(signal.SIGTERM, lambda *_: hub.stop())
        children.follow_parent(arguments["parent"], hub.stop)
        answer.write(orjson.dumps({"addresses": hub.addresses, "private": hub.private_address}))
    hub.run()
