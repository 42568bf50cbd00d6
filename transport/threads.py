"""Our threads, which never keep their process alive."""

from collections.abc import Callable
from threading import Thread


def start_thread(name: str, target: Callable[..., object], *args: object) -> Thread:
    thread = Thread(target=target, args=args, name=f"tempoact-{name}", daemon=True)
    thread.start()
    return thread
