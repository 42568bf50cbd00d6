"""The page's bridge, as its JavaScript client uses it, but with no browser."""

import json
from collections.abc import Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tempoact.bench.scripting import name_of, served
from tempoact.bench.speed.wide.models import Still
from tempoact.bench.speed.wide.timing import Case, timed
from tempoact.errors import Error, require

_PICTURES = {"64×64": (64, 64), "1280×720": (720, 1280)}
_PATIENCE_S = 60.0


def fetch(address: str, path: str) -> None:
    link = HTTPConnection(urlsplit(address).netloc, timeout=_PATIENCE_S)
    link.request("GET", path)
    with link.getresponse() as response:
        if response.status != 200 or not response.read():
            raise Error("bad_message", f"{path} was answered with the status {response.status}")
    link.close()


class _Tab:
    """Opens a world, and waits for the first chunk that a key makes."""

    def __init__(self, address: str) -> None:
        dial = require("websockets.sync.client", "server").connect
        self._link = dial(f"ws://{urlsplit(address).netloc}/play", max_size=None, proxy=None)
        self._link.__enter__()
        self._send("hello")
        self._until("welcome")
        self._send("open", seed=0)
        while self._until("world")["state"] != "live":
            pass
        self._send("input", id=1, value={"keys": "W"})
        self._until("chunk")

    def save(self) -> None:
        self._send("save")
        self._until("reply")

    def close(self) -> None:
        self._link.close()

    def _send(self, kind: str, **fields: Any) -> None:
        self._link.send(json.dumps({"type": kind, **fields}))

    def _until(self, kind: str) -> dict[str, Any]:
        while True:
            data = self._link.recv(_PATIENCE_S)
            is_text = isinstance(data, str)
            message: dict[str, Any] = json.loads(
                data if is_text else data[4 : 4 + int.from_bytes(data[:4], "big")]
            )
            if "code" in message:
                raise Error(message["code"], message["message"])
            if message["type"] == kind:
                return message


def measure(seconds: float, folder: Path) -> Iterator[Case]:
    for size, (height, width) in _PICTURES.items():
        config: dict[str, Any] = {"model_options": {"height": height, "width": width}}
        config |= {"web": {"bind": "127.0.0.1:0"}, "store": str(folder / "store")}
        with served(model=name_of(Still), max_sessions=1024, **config) as (runtime, _):
            address = runtime.addresses["web"]
            yield "load the page", size, "page", timed(partial(fetch, address, "/"), seconds)
            yield "open, to a first picture", size, "page", timed(partial(_Tab, address), seconds)
            tab = _Tab(address)
            yield "save", size, "page", timed(tab.save, seconds)
            tab.close()
