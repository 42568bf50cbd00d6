"""What the robot bridges' tables have in common."""

import hmac
import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from unicodedata import normalize

from tempoact.actors.messages.client import Priority
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.actions import Guard
from tempoact.transport.address import check_exposure, split_host_port
from tempoact.transport.wire.payload import pack
from tempoact.validation import PositiveFloat, PositiveInt, parse_table


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every robot bridge's table takes these keys. See docs/integrations.md."""

    bind: str
    """The bridge's `HOST:PORT`. Port 0 is any free one. An address other than loopback needs
    `insecure`."""
    model: str = ""
    """Which of the hub's models the bridge serves. The default is the first."""
    token: str | None = field(default=None, repr=False)
    """The secret that robots must give, as GR00T's `api_token` or openpi's `api_key`. LeRobot's
    client cannot give one."""
    init: dict[Any, Any] = field(default_factory=dict)
    """The `init` for the model's `open`."""
    priority: Priority = "normal"
    """The priority of the robots' sessions."""
    allow_nonfinite: list[str] = field(default_factory=list)
    """The keys or paths of an observation that may hold NaN and infinity. LeRobot's bridge does not
    take this."""
    bounds: Any = None
    """The limits `[low, high]` of the output `actions`. Each is one number, or one for each column.
    For several outputs, give a table of limits by name."""
    stateless: bool = False
    """Whether the policy keeps nothing between requests, so that a recovery is no error to the
    robot."""
    expire_s: PositiveFloat = 300.0
    """How long a session lasts without a request."""
    timeout_s: PositiveFloat = 60.0
    """The longest wait for a step, and for a session to open, which includes the model's
    loading."""
    max_connections: PositiveInt = 256
    """The most robots that are connected at once."""

    def __post_init__(self) -> None:
        try:
            pack(self.init)
        except Error as error:
            raise ValueError(f"in 'init', {error.message}") from None
        if self.token == "":
            raise ValueError("'token' is empty; leave it out to let anyone in")
        check_secret("token", self.token)

    def host_and_port(self, scheme: str, config: Config, where: str) -> tuple[str, int]:
        """Where to listen. An IPv6 host keeps its brackets, and port 0 is any free one."""
        host, port = split_host_port(self.bind.removeprefix(f"{scheme}://"), f"{where}: 'bind'")
        remedy = f"the protocol of {where} is plain text, token included; allow that with insecure"
        check_exposure(self.bind, protected=config.insecure, remedy=remedy)
        return "127.0.0.1" if host == "localhost" else host, port

    def admits(self, token: object) -> bool:
        if self.token is None:
            return True
        return isinstance(token, str) and hmac.compare_digest(_bytes(token), _bytes(self.token))


_Table = TypeVar("_Table", bound=Options)


def parse_options(kind: type[_Table], values: dict[str, Any], config: Config, where: str) -> _Table:
    """Its `model` is then the name of one of the hub's pools."""
    bounds = values.get("bounds")  # which may be infinite, unlike a table's numbers
    options, names = parse_table(kind, values | {"bounds": None}, where), list(config.pools())
    try:
        Guard(bounds=bounds)
    except ValueError as error:
        raise Error("bad_config", f"{where}: {error}") from None
    if (name := normalize("NFC", options.model) or names[0]) not in names:
        text = f"no model {name!r:.80}; there are: {', '.join(names):.1500}"
        raise Error("bad_config", f"{where}: {text}")
    return replace(options, model=name, bounds=bounds)


def check_secret(key: str, secret: str | None) -> None:
    """The manual's examples are public, and stay easy to guess when they are edited a little."""
    if re.search(r"replace.me|and.me.with", secret or "", re.IGNORECASE):
        command = 'python -c "import secrets; print(secrets.token_urlsafe())"'
        raise ValueError(f"'{key}' is an example from the manual; make your own with {command}")


def _bytes(token: str) -> bytes:
    return normalize("NFC", token).encode(errors="surrogatepass")
