"""The hub in a process of its own, which is started again at the same addresses if it dies."""

import json
import logging
import math
import os
import secrets
import signal
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlsplit

from tempoact.actors.supervisor import Backoff
from tempoact.config import Config
from tempoact.errors import Error, describe
from tempoact.runtime import children
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.hub")
_GRACE_S = 15.0


class HubProcess:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._stopping = threading.Event()
        self._spawning = threading.Lock()
        self._failing_since = math.inf
        with ExitStack() as cleanup:
            # Its name is in no folder, which could be full or be cleaned. This process holds it
            # between two hubs, so that nobody else can take the name.
            name = f"tempoact-{secrets.token_hex(16)}"
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.bind(f"\0{name}")
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self.private_address = f"ipc://@{name}"
            self._logs = cleanup.enter_context(ExitStack())
            self.addresses = self._spawn()
            self._cleanup = cleanup.pop_all()
        ports: dict[str, Any] = {
            key: urlsplit(self.addresses[name]).netloc
            for key, name in (("probe_bind", "probes"), ("metrics_bind", "metrics"))
            if name in self.addresses
        }
        self._config = replace(config, bind=self.addresses["hub"], **ports)
        self._keeper = start_thread("hub", self._keep_alive)

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_alive(self) -> bool:
        """False once no hub could be started for so long that the sessions are gone."""
        return time.monotonic() < self._failing_since + self._config.lease_s

    def close(self) -> None:
        with self._cleanup:
            with self._spawning:
                self._stopping.set()
            children.stop(self._process, _GRACE_S, signal.SIGINT)
            self._keeper.join()

    def _keep_alive(self) -> None:
        backoff, cause = Backoff(), ""
        while True:
            started_at = time.monotonic()
            status = self._process.wait()
            if self._stopping.is_set():
                return
            text = cause or children.describe_exit(status)
            _log.error("restarting the hub: %s", text, extra={"event": "hub_failed"})
            delay_s = backoff.next_s(time.monotonic() - started_at)
            self._stopping.wait(min(delay_s, self._config.lease_s / 10))  # so that sessions last
            try:
                self._spawn()
                cause, self._failing_since = "", math.inf
            except (Error, OSError) as error:
                cause = describe(error, "start_failed").message
                self._failing_since = min(self._failing_since, time.monotonic())
                if cause.startswith("'dispatch_log'"):  # a full disk must not cost the sessions
                    self._config = replace(self._config, dispatch_log=None)
                    cause += "; the next hub keeps no such log"

    def _spawn(self) -> dict[str, str]:
        self._logs.close()
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb") as answers:
            with os.fdopen(writer, "wb"), self._spawning:
                if self._stopping.is_set():
                    raise Error("closed", "the server is stopping")
                fds = {"answer_fd": writer, "private_fd": self._listener.fileno()}
                arguments = {"config": asdict(self._config), "private": self.private_address, **fds}
                self._process = children.spawn(
                    "hub", arguments, self._logs, pass_fds=[*fds.values()]
                )
            try:
                answer = json.loads(answers.read() or b"{}")
                if "addresses" not in answer:
                    why = f"the hub did not start: {children.describe_exit(self._process.wait())}"
                    raise Error(*answer.get("error", ("start_failed", why)))
            except BaseException:
                children.stop(self._process, 0)
                raise
        return dict(answer["addresses"])
