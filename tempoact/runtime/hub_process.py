"""The hub in a process of its own, which is started again at the same addresses if it fails.

On a channel between the two processes, the hub tells its addresses and then that its loop runs.
The end of the channel is its order to stop.
"""

import json
import logging
import math
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import urlsplit

from tempoact.actors.supervisor import Backoff
from tempoact.config import Config
from tempoact.errors import Error, describe
from tempoact.runtime import children, teardown
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.link import TICK_S

_log = logging.getLogger("tempoact.hub")
_GRACE_S = 15.0
_START_S = 120.0
_LEAST_SILENCE_S = 2.0  # a busy host may hold a process back for less
_MESSAGE_BYTES = 2**18


class HubProcess:
    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, children.working_folder()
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
            self._of_this_hub = cleanup.enter_context(ExitStack())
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
                with suppress(OSError):  # no hub could be started
                    self._channel.shutdown(socket.SHUT_WR)
            children.await_exit(self._process, _GRACE_S)
            self._keeper.join()

    def _keep_alive(self) -> None:
        backoff, cause = Backoff(), ""
        while True:
            started_at = time.monotonic()
            text = cause or self._await_failure()
            if self._stopping.is_set():
                return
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

    def _await_failure(self) -> str:
        """Return the cause, once the hub has exited or has been killed for its silence."""
        limit_s = max(self._config.lease_s / 2, _LEAST_SILENCE_S)  # the rest is for the next hub
        try:
            while self._hear(limit_s):
                pass
        except Error as silence:
            if not self._stopping.is_set():  # or else `close` gives it longer
                children.stop(self._process, 0)
            return silence.message
        return children.describe_exit(self._process.wait())

    def _hear(self, limit_s: float) -> bytes:
        """Return the hub's next message, or nothing if it is exiting.

        Silence is counted in ticks, so that a pause of the whole host is not a hang.
        """
        for _ in range(math.ceil(limit_s / TICK_S)):
            with suppress(TimeoutError):
                return self._channel.recv(_MESSAGE_BYTES)
        raise Error("start_failed", f"the hub was stopped or stuck for {limit_s:g} s")

    def _spawn(self) -> dict[str, str]:
        with self._spawning:
            if self._stopping.is_set():
                raise Error("closed", "the server is stopping")
            self._of_this_hub.close()
            self._channel, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._of_this_hub.enter_context(self._channel).settimeout(TICK_S)
            with its_end:
                its_end.settimeout(None)  # whatever default the program has set
                fds = {"channel_fd": its_end.fileno(), "private_fd": self._listener.fileno()}
                arguments = {"config": asdict(self._config), "private": self.private_address, **fds}
                self._process = children.spawn(
                    "hub", self._folder, arguments, self._of_this_hub, pass_fds=[*fds.values()]
                )
        try:
            self._of_this_hub.enter_context(teardown.ending_group(self._process.pid))
            answer = json.loads(self._hear(_START_S) or b"{}")
            if "addresses" not in answer:
                why = f"the hub did not start: {children.describe_exit(self._process.wait())}"
                raise Error(*answer.get("error", ("start_failed", why)))
        except BaseException:
            children.stop(self._process, 0)
            raise
        return dict(answer["addresses"])
