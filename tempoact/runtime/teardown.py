"""Ends a model's child processes, however their parent exits."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# SIGTERM comes first, which lets multiprocessing's tracker free shared memory.
_GRACE_POLLS, _POLL_S = 10, 0.05
_END_GROUP = f"""
trap '' HUP INT TERM; read _
kill -s TERM -- "-$1" || exit
for _ in {"_ " * _GRACE_POLLS}; do sleep {_POLL_S}; kill -s 0 -- "-$1" || exit; done
kill -s KILL -- "-$1"
"""


@contextmanager
def ending_group(leader_pid: int) -> Iterator[None]:
    """End a process group when the block ends, or when this process does, even by SIGKILL.

    A shell waits for a line on a pipe, or for its end. A forked child may hold the pipe open.
    """
    pid = os.getpid()
    with subprocess.Popen(
        ["/bin/sh", "-c", _END_GROUP, "tempoact-cleanup", str(leader_pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            if os.getpid() == pid:  # a forked child would end its parent's group
                shell.communicate(b"\n")


@contextmanager
def ending_descendants() -> Iterator[None]:
    """End the processes that the block starts.

    This is for a process whose group may have others in it, such as the rest of a pipeline.
    """
    earlier = _descendants(set())
    try:
        yield
    finally:
        alive = list(_descendants(earlier))
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in alive:
                with suppress(psutil.Error):
                    process.send_signal(number)
            _, alive = psutil.wait_procs(alive, _GRACE_POLLS * _POLL_S)


def _descendants(spared: set[psutil.Process]) -> set[psutil.Process]:
    """Those that are in our group, and do not come from a spared one."""
    found = set()
    with suppress(psutil.Error):
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError, psutil.Error):  # it has ended
                line = [process, *process.parents()]
                if os.getpgid(process.pid) == os.getpgrp() and spared.isdisjoint(line):
                    found.add(process)
    return found
