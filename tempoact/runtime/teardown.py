"""Removes a process's temporary folder and ends a model's child processes, however it exits."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

# SIGTERM comes first, which lets multiprocessing's tracker free shared memory.
_GRACE_POLLS, _POLL_S = 10, 0.05
_END_GROUP = f"""
kill -s TERM -- "-$1" || exit
for _ in {"_ " * _GRACE_POLLS}; do sleep {_POLL_S}; kill -s 0 -- "-$1" || exit; done
kill -s KILL -- "-$1"
"""


def ending_group(leader_pid: int) -> AbstractContextManager[None]:
    return _run_on_exit(_END_GROUP, str(leader_pid))


@contextmanager
def _run_on_exit(script: str, argument: str) -> Iterator[None]:
    """Run a script when the block ends, or when this process does, even by SIGKILL.

    A shell waits for the end of a pipe that only this process holds.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", f"trap '' HUP INT TERM; read _; {script}", "tempoact-cleanup", argument],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield


@contextmanager
def ending_descendants() -> Iterator[None]:
    """End the processes that the block starts.

    This is for a process whose group may have others in it, such as the rest of a pipeline.
    """
    earlier = _group_parents().keys() - {os.getpid()}
    try:
        yield
    finally:
        parents, family = _group_parents(), {os.getpid()}
        while more := {pid for pid in parents if parents[pid] in family} - family - earlier:
            family |= more
        _end(family - {os.getpid()})


def _end(pids: set[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, number)
        for _ in range(_GRACE_POLLS):
            if not (pids := pids & _group_parents().keys()):
                return
            time.sleep(_POLL_S)


def _group_parents() -> dict[int, int]:
    """The parent of each running process in our group. Only Linux can tell."""
    parents = {}
    with suppress(OSError):
        for path in Path("/proc").iterdir():
            with suppress(OSError, ValueError):  # it has ended, or is no process
                pid = int(path.name)
                state, parent, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
                if int(group) == os.getpgrp() and state != b"Z":
                    parents[pid] = int(parent)
    return parents
