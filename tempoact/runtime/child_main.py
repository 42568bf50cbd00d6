"""Where the hub's process and the workers' processes start."""

import json
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from tempoact.config import Config, parse_config
from tempoact.errors import Error, explaining_descriptors
from tempoact.runtime import children, log_relay
from tempoact.runtime.hub import Hub
from tempoact.runtime.joined import LEAVING_GRACE_S, Joined
from tempoact.runtime.worker import Worker, WorkerSpec
from tempoact.transport.sockets import Context
from tempoact.transport.threads import start_thread

_SIGNAL_DELAY_S = 2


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
        ending = worker.failure or Error("closed", "it was asked to stop")
        os.write(arguments["answer_fd"], json.dumps(ending.args).encode())

    Joined(LEAVING_GRACE_S, is_local=True).worker = worker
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
    # A copy, so that the channel ends only with this process.
    channel = socket.socket(fileno=os.dup(arguments["channel_fd"]))

    def tell_parent(news: dict[str, Any]) -> None:
        with suppress(OSError):  # it is paused, or has gone
            channel.send(json.dumps(news).encode(), socket.MSG_DONTWAIT)

    try:
        with explaining_descriptors("start the hub"):
            hub = Hub(config, arguments["private"], arguments["private_fd"])
    except Error as error:
        tell_parent({"error": error.args})
        return

    def stop() -> None:
        signal.alarm(0)
        hub.stop()

    def await_order() -> None:
        with suppress(OSError):
            channel.recv(1)
        stop()

    # Only its parent ends sessions. A signal for the whole server leaves time for that, and after
    # one for the hub alone, the next hub takes them over.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signal.alarm(_SIGNAL_DELAY_S))
    start_thread("parent", await_order)
    children.follow_parent(arguments["parent"], stop)  # whose forks may keep the channel open
    tell_parent({"addresses": hub.addresses})
    hub.on_pulse = lambda: tell_parent({})
    hub.run()
