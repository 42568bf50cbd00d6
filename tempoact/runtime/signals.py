"""Signal handlers for a process that is ours. A model's forked children do not inherit them."""

import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Collection
from types import FrameType

from tempoact.transport.threads import start_thread

_FROM_HANDLER = 0x80  # above every signal's number


def handle(numbers: Collection[int], handler: Callable[[int, FrameType | None], object]) -> None:
    before = {number: signal.signal(number, handler) for number in numbers}
    forking = threading.local()

    # Python forgets a signal that reaches the child before its handlers are put back.
    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def put_back() -> None:
        signal.set_wakeup_fd(-1)
        for number, earlier in before.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, earlier)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=put_back)


def watch(numbers: Collection[int], on_signal: Callable[[int], None]) -> None:
    """Call `on_signal` once for each signal, on a thread of its own.

    The wakeup descriptor tells of one while the main thread is in native code, or after a script
    has set its own handler. Our handler tells of one after asyncio has taken that descriptor.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    handle(numbers, lambda number, _: os.write(writer, bytes([number | _FROM_HANDLER])))

    def listen() -> None:
        heard = Counter[int]()
        while True:
            [byte] = os.read(reader, 1)
            heard[byte] += 1
            number = byte & ~_FROM_HANDLER
            if number in numbers and heard[byte] > heard[byte ^ _FROM_HANDLER]:
                on_signal(number)

    start_thread("signals", listen)
