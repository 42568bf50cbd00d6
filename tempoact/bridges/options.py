"""What the [groot] and [openpi] tables have in common."""

import hmac
import re
from dataclasses import dataclass, field
from typing import Any

from tempoact.actors.messages.client import Priority
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.transport.curve import check_exposure
from tempoact.transport.payload import pack


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/bridges.md explains each."""

    bind: str
    token: str | None = field(default=None, repr=False)
    init: dict[str, Any] = field(default_factory=dict)
    priority: Priority = "normal"
    expire_s: float = 300.0
    timeout_s: float = 60.0
    max_connections: int = 256

    def check(self, where: str) -> None:
        try:
            pack(self.init)
        except Error as error:
            raise Error("bad_config", f"{where}: in 'init', {error.message}") from None
        for key in ("expire_s", "timeout_s", "max_connections"):
            if (value := getattr(self, key)) <= 0:
                raise Error("bad_config", f"{where}: '{key}' must be positive, not {value}")
        if self.token == "":
            raise Error("bad_config", f"{where}: 'token' is empty; leave it out to let anyone in")

    def host_and_port(self, scheme: str, config: Config, where: str) -> tuple[str, int]:
        """Where to listen. An IPv6 host keeps its brackets, and port 0 is any free one."""
        match = re.fullmatch(rf"(?:{scheme}://)?([\w.*-]+|\[[\w:.%]+\]):(\d{{1,5}}|\*)", self.bind)
        if not match or (port := int(match[2].replace("*", "0"))) > 65535:
            raise Error("bad_config", f"{where}: 'bind' must be HOST:PORT, not {self.bind!r}")
        remedy = f"the protocol of {where} is plain text, token included; allow that with insecure"
        check_exposure(self.bind, protected=config.insecure, remedy=remedy)
        return {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(match[1], match[1]), port

    def admits(self, token: object) -> bool:
        if self.token is None:
            return True
        given = token.encode(errors="surrogatepass") if isinstance(token, str) else b""
        return hmac.compare_digest(given, self.token.encode())
