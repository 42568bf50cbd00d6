"""What a supervisor sees of a worker's process: its probes, and how it takes signals."""

import logging
import signal

from tempoact.runtime import children, signals
from tempoact.runtime.worker import Worker

LEAVING_GRACE_S = 25.0  # Kubernetes and Slurm kill a process 30 s after SIGTERM, by default

_log = logging.getLogger("tempoact.worker")


class Joined:
    """It answers from the command's start, since there is a `worker` only once a hub has."""

    def __init__(self, grace_s: float, *, is_local: bool = False) -> None:
        self.worker: Worker | None = None
        self._grace_s = grace_s
        self._is_local = is_local  # its SIGINT is the whole server's, which first parks sessions
        self._is_leaving = False
        signals.watch((signal.SIGINT, signal.SIGTERM), self._take_signal)

    def find_obstacle(self) -> str | None:
        return self.worker.find_obstacle() if self.worker else "it is waiting for the hub"

    def _take_signal(self, number: int) -> None:
        if self.worker is None:
            children.exit_now(0)
        elif (number == signal.SIGTERM or self._is_local) and not self._is_leaving:
            _log.info("leaving within %g s; a second signal stops it at once", self._grace_s)
            self._is_leaving = True
            self.worker.leave(self._grace_s)
        else:
            _log.info("stopping at once")
            self.worker.stop()
