"""Models that get in a supervisor's way."""

import signal
import threading

from durable_models import Ledger


class NeverLoaded(Ledger):
    def load(self, device):
        threading.Event().wait()


class TakesSignals(Ledger):
    def __init__(self, takes):
        self._takes = takes

    def load(self, device):
        if self._takes == "handler":
            signal.signal(signal.SIGTERM, lambda *_: None)
        else:
            signal.set_wakeup_fd(-1)  # as asyncio does when its loop closes
