"""Child processes, which never outlive their parent."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from tempoact.kernels.device.backends import usable_cores
from tempoact.runtime import log_relay
from tempoact.transport.threads import start_thread

_PR_SET_PDEATHSIG = 1
_PARENT_POLL_S = 0.5
_STORE_SECRETS = ("TEMPOACT_STORE", "PGPASSWORD")
# Have glibc reuse freed chunks of video: faulting in new pages costs about as much as a copy.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20)}

# A fresh interpreter that imports only what it needs: no fork, and no rerun of the main script.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path);"  # or a user's types.py would hide Python's
    "import json; text = sys.stdin.read() or sys.exit();"  # its parent has just been killed
    "given = json.loads(text); sys.path[:] = given['path'];"
    "sys.argv = given['argv'];"  # a model's script may parse them before it serves
    "from tempoact.runtime.child_main import main; main(given)"
)


def working_folder() -> str:
    """Where a server's children all start, so that its relative paths keep their meaning."""
    with suppress(OSError):  # it has been removed
        return str(Path.cwd())
    return ""


def spawn(
    role: str,
    folder: str,
    arguments: Mapping[str, Any],
    cleanup: ExitStack,
    *,
    pass_fds: Sequence[int] = (),
    environment: Mapping[str, str] = {},
) -> subprocess.Popen[bytes]:
    """Its log is heard until `cleanup`. `environment` only fills in what the user has not set."""
    logs = cleanup.enter_context(log_relay.for_children())
    path = [os.path.normpath(Path(folder, entry)) for entry in sys.path]
    inherited = {k: v for k, v in os.environ.items() if role == "hub" or k not in _STORE_SECRETS}
    child = subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, f"tempoact-{role}"],
        stdin=subprocess.PIPE,
        pass_fds=[*pass_fds, logs["log_fd"]],
        cwd=folder if os.access(folder, os.X_OK) else None,
        env={**_MALLOC, **environment, **inherited},
        start_new_session=True,  # Ctrl-C goes to the parent alone, which stops it cleanly
    )
    assert child.stdin is not None
    with child.stdin:
        ours = {"role": role, "path": path, "argv": sys.argv, "parent": os.getpid()}
        child.stdin.write(json.dumps({**arguments, **logs, **ours}).encode())
    return child


def stop(child: subprocess.Popen[bytes], grace_s: float) -> None:
    child.terminate()
    await_exit(child, grace_s)


def await_exit(child: subprocess.Popen[bytes], grace_s: float) -> None:
    try:
        child.wait(grace_s)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    return f"its process was ended by a signal ({signal.strsignal(-status)})"


def exit_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which a model stuck in native code would block."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # its reader may have gone
            stream.flush()
    os._exit(status)


def follow_parent(parent_pid: int, on_orphaned: Callable[[], object]) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_S)
        on_orphaned()

    start_thread("parent", watch)


def die_with_parent_thread() -> None:
    """On Linux, have the kernel do it: that also ends a process that is stopped or stuck.

    It fires when the spawning *thread* ends, so that thread must wait for the child.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def thread_limits(workers: int) -> dict[str, str]:
    """Divide the cores among the workers, whose thread pools would otherwise fight over them.

    One core is left to the hub: a pool that loses a core spins while it waits for that thread.
    """
    threads = str(max(1, (usable_cores() - 1) // max(1, workers)))
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
