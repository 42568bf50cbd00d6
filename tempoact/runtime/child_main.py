"""Where the hub's process and the workers' processes start."""

import os
import signal
import sys
from typing import Any, NoReturn

import orjson

from tempoact.config import Config, parse_config
from tempoact.errors import Error
from tempoact.runtime import children
from tempoact.runtime.hub import Hub
from tempoact.runtime.worker import Seat, Worker
from tempoact.transport.sockets import Context


def main(order: dict[str, Any]) -> NoReturn:
    config = parse_config(order["config"])
    if order["role"] == "hub":
        _be_hub(config, order)
        sys.exit()
    children.die_with_parent_thread()
    children.follow_parent(order["parent"], lambda: os._exit(1))
    worker = Worker(config, Seat(**order["seat"]), Context())
    signal.signal(signal.SIGTERM, lambda *_: worker.stop())
    worker.run()
    if worker.failure:
        os.write(order["answer_fd"], orjson.dumps(worker.failure.args))
    children.exit_now(1 if worker.failure else 0)


def _be_hub(config: Config, order: dict[str, Any]) -> None:
    with os.fdopen(order["answer_fd"], "wb") as answer:
        try:
            hub = Hub(config)
        except Error as error:
            answer.write(orjson.dumps({"error": error.args}))
            return
        signal.signal(signal.SIGTERM, lambda *_: hub.stop())
        children.follow_parent(order["parent"], hub.stop)
        answer.write(orjson.dumps({"addresses": hub.addresses, "private": hub.private_address}))
    hub.run()
