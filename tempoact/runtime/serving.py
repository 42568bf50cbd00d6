"""`serve`, and the Runtime that it returns."""

import atexit
import dataclasses
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn
from unicodedata import normalize

from tempoact.actors.hub.gateway import STATUS_COST
from tempoact.actors.settings import first_workers
from tempoact.config import BRIDGES, Config, load_config, parse_config
from tempoact.errors import Error, explaining_descriptors, require
from tempoact.kernels.model import Model
from tempoact.runtime.hub import Hub
from tempoact.runtime.hub_process import HubProcess
from tempoact.runtime.importing import (
    build_model,
    find_model_class,
    importable_name,
    name_model,
    stop_if_importing,
)
from tempoact.runtime.supervisor import LocalWorkers
from tempoact.sdk.blocking import connect
from tempoact.sdk.connection import SHORTCUTS
from tempoact.transport.address import host_towards
from tempoact.transport.sockets import Context
from tempoact.transport.threads import start_thread

_READY_POLL_S = 0.01

_Given = Model | type[Model] | None  # a model that the caller passed as an object, not by name
_Models = _Given | Mapping[str, _Given]  # with `models`, by the pool's name


def serve(config: str | os.PathLike[str] | None = None, **overrides: Any) -> "Runtime":
    """Start a server, and return its `Runtime` once the workers are ready.

    `config` is a TOML file or a built-in config's name, and the keywords override its keys. See
    docs/reference/configuration.md. `model` may also be a `Model`'s class, or an instance that the
    workers share, if they are threads. So may the `model` in each table of `models`.
    """
    stop_if_importing()
    given: _Models = name_model(overrides)
    if isinstance(tables := overrides.get("models"), Mapping) and tables:
        overrides["models"], given = dict(tables), {}
        for name, table in tables.items():
            if isinstance(table, Mapping):
                overrides["models"][name] = own_table = dict(table)
                given[normalize("NFC", str(name))] = name_model(own_table)
    return start(load_config(config, overrides), given)


def start(
    config: Config, model: _Models = None, listening: Callable[[str], object] = lambda _: None
) -> "Runtime":
    """Return a server whose workers are ready. `listening` is told its address before they are."""
    runtime = Runtime(config, model)
    try:
        listening(runtime.address)
        runtime._wait_until_ready()
    except BaseException:
        runtime.close()
        raise
    return runtime


def watch(runtime: "Runtime") -> NoReturn:
    """Wait for as long as the server runs."""
    while runtime._is_alive():
        time.sleep(0.2)
    raise Error("lost", "the hub has died")


class Runtime:
    """A running server. Closing it ends its sessions, threads and processes."""

    addresses: dict[str, str]
    """Where it listens, by name. It has `"hub"`, and also `"metrics"`, `"probes"`, `"web"`,
    `"groot"`, `"lerobot"` and `"openpi"` if they are configured."""

    def __init__(self, config: Config, model: _Models = None) -> None:
        self._config = config
        self._first_workers = sum(map(first_workers, config.pools().values()))
        models = model if isinstance(model, Mapping) else dict.fromkeys(config.pools(), model)
        self._hub_process: HubProcess | None = None
        self._closing = threading.Lock()
        self._bridge_checks: list[Callable[[], None]] = []
        with explaining_descriptors("start a server"), ExitStack() as cleanup:
            if config.isolation == "thread":
                self._start_threads(cleanup, models)
            else:
                self._start_processes(cleanup, models)
            self._start_bridges(cleanup)
            self._cleanup = cleanup.pop_all()
        self._pid = os.getpid()
        atexit.register(self.close)

    @property
    def address(self) -> str:
        """The hub's address, which `connect` takes."""
        return self.addresses["hub"]

    def close(self) -> None:
        """Stop the server, as leaving its `with` block does."""
        if os.getpid() == self._pid:  # a forked copy of the host does not own the server
            with self._closing:
                self._cleanup.close()
            atexit.unregister(self.close)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _hub_pid(self) -> int:
        return self._hub_process.pid if self._hub_process else os.getpid()

    def _start_threads(self, cleanup: ExitStack, models: Mapping[str, _Given]) -> None:
        make_models: dict[str, Callable[[], Model]] = {}
        for name, pool in self._config.pools().items():
            if pool.workers or pool.max_workers:
                # Here, because the caller may be in the middle of importing the model's module.
                given = models.get(name)
                factory = find_model_class(pool.model) if given is None else given
                make_models[name] = partial(build_model, pool, factory)
        self._private_address = f"inproc://tempoact-{secrets.token_hex(8)}"
        hub = Hub(self._config, self._private_address)
        after_hub = cleanup.enter_context(ExitStack())
        hub.context.hold()  # or the hub's end would wait for the workers' sockets
        after_hub.callback(hub.context.release)
        thread = start_thread("hub", hub.run)
        cleanup.callback(thread.join)
        cleanup.callback(hub.stop)
        self.addresses, self._is_alive = hub.addresses, thread.is_alive
        self._supervise(cleanup, after_hub, self._config, hub.context, make_models)
        self._offer_shortcut(cleanup, hub.context)

    def _start_processes(self, cleanup: ExitStack, models: Mapping[str, _Given]) -> None:
        config = _with_importable_models(self._config, models)
        if config.bind.startswith("inproc://"):
            raise Error("bad_config", "'bind' can be inproc:// only with isolation = \"thread\"")
        try:
            if json.loads(json.dumps(plain := dataclasses.asdict(config))) != plain:
                raise TypeError("it has NaN, or a key that is not text")
        except TypeError as error:
            raise Error("bad_config", f"'model_options' must be plain data: {error}") from None
        config = parse_config(plain)
        after_hub = cleanup.enter_context(ExitStack())
        hub = self._hub_process = HubProcess(config)
        cleanup.callback(hub.close)
        self.addresses, self._private_address = dict(hub.addresses), hub.private_address
        self._is_alive = hub.is_alive
        self._supervise(cleanup, after_hub, config, None, {})
        self._offer_shortcut(cleanup, None)

    def _supervise(
        self,
        cleanup: ExitStack,
        after_hub: ExitStack,
        config: Config,
        context: Context | None,
        make_models: Mapping[str, Callable[[], Model]],
    ) -> None:
        """The workers stop after the hub has ended their sessions, which it would else recover."""
        if any(pool.workers or pool.max_workers for pool in config.pools().values()):
            link_host = config.link_host or host_towards(self.address)
            workers = LocalWorkers(
                config, self._private_address, link_host, context or Context(), make_models
            )
            after_hub.callback(workers.close)
            cleanup.callback(workers.stop_supervising)

    def _offer_shortcut(self, cleanup: ExitStack, context: Context | None) -> None:
        addresses = {self._private_address}
        # A key must be checked even here. A hub with no workers of its own may be restarted, and
        # its clients must then find the next.
        unguarded = self._config.keys is None and self._first_workers > 0
        if unguarded or self.address.startswith("inproc://"):
            addresses.add(self.address)
        for address in addresses:
            SHORTCUTS[address] = (context, self._private_address)
            cleanup.callback(SHORTCUTS.pop, address, None)

    def _start_bridges(self, cleanup: ExitStack) -> None:
        """A bridge is a client like any other, which speaks another protocol on its far side."""
        for name in BRIDGES:
            if (options := getattr(self._config, name)) is not None:
                module = require(f"tempoact.bridges.{name}", "server")
                bridge = module.start(options, self._private_address, self._config)
                cleanup.callback(bridge.close)
                self._bridge_checks.append(bridge.check)
                self.addresses[name] = bridge.address

    def _wait_until_ready(self) -> None:
        with connect(self._private_address) as client:
            while True:
                time.sleep(max(_READY_POLL_S, 2 * STATUS_COST / self._config.max_messages_per_s))
                status = client.status()
                if status["error"]:
                    raise Error(status["error"]["code"], status["error"]["message"])
                ready = sum(worker["state"] == "ready" for worker in status["workers"])
                if ready >= self._first_workers:
                    break
        for check in self._bridge_checks:
            check()


def _with_importable_models(config: Config, models: Mapping[str, _Given]) -> Config:
    pools = config.pools().items()
    names = {name: importable_name(pool.model, models.get(name)) for name, pool in pools}
    if not config.models:
        return dataclasses.replace(config, model=names.popitem()[1])
    tables = {name: table | {"model": names[name]} for name, table in config.models.items()}
    return dataclasses.replace(config, models=tables)
