"""A running hub follows its allow-list, so that deleting a key's file revokes the key."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tempoact.errors import Error
from tempoact.transport.curve import Role, read_allow_list
from tempoact.transport.threads import start_thread

_log = logging.getLogger("tempoact.hub")
_PERIOD_S = 1.0
_KEYS_PER_S = 500  # the most that it reads, on average


@contextmanager
def following(
    folder: Path, allowed: dict[str, Role], on_change: Callable[[dict[str, Role]], None]
) -> Iterator[None]:
    """A change counts once it has been read twice, since a deployment may be copying the files."""
    stopping = threading.Event()

    def read() -> dict[str, Role] | str:
        try:
            return read_allow_list(folder) if (folder / "allowed").is_dir() else "it has gone"
        except (Error, OSError) as error:
            return str(error)

    def follow() -> None:
        known: dict[str, Role] | str = dict(allowed)
        last = known
        while not stopping.wait(_PERIOD_S + len(allowed) / _KEYS_PER_S):
            before, last = last, read()
            if last == before != known:
                if isinstance(known := last, str):
                    _log.warning("the allow-list in %s stays as it was: %s", folder, known)
                else:
                    on_change(known)
                    _log.info("the allow-list now has %d keys", len(known))

    thread = start_thread("keys", follow)
    try:
        yield
    finally:
        stopping.set()
        thread.join()
