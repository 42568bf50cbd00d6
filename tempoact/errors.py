"""The one exception type, and the stable codes that tell its causes apart."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Literal, get_args

_MAX_MESSAGE_CHARACTERS = 2000

Code = Literal[
    # There is no room for another session or client.
    "at_capacity",
    # A file of weights is missing, or does not fit the model.
    "bad_checkpoint",
    # A config, an address, a key file or a model's name is wrong.
    "bad_config",
    # An input, an `init` or an argument was refused.
    "bad_input",
    # A log is damaged, too new or of another kind.
    "bad_log",
    # A message breaks the wire protocol.
    "bad_message",
    # A profile is damaged, too new or of another kind.
    "bad_profile",
    # A recording cannot be written or read, or has lost rows.
    "bad_recording",
    # A snapshot cannot be read, written or restored, or a stored session is damaged.
    "bad_snapshot",
    # A trace is damaged, too new or of another kind.
    "bad_trace",
    # Too many such requests are under way. Try again.
    "busy",
    # The session, the client or the server has closed.
    "closed",
    # The link to the server failed. A request may or may not have taken effect.
    "disconnected",
    # The key's role does not allow this. Without keys, only the server's own user may do it.
    "forbidden",
    # A move or a drain was abandoned.
    "handoff_failed",
    # No worker is ready, or none became ready within the timeout. Try again.
    "loading",
    # The session could not be rebuilt.
    "lost",
    # An optional dependency is not installed. The message names the extra that has it.
    "missing_extra",
    # The model raised an exception, or returned an invalid result.
    "model_error",
    # The client is over `max_messages_per_s`.
    "rate_limited",
    # The server could not listen, a worker could not load, or too many files are open.
    "start_failed",
    # The store of named sessions is slow, locked, full or away.
    "store_failed",
    # No answer came in time.
    "timeout",
    # A value is over a limit. See docs/reference/limits.md#messages.
    "too_large",
    # The server has no model of that name, or lacks the version that a stored session needs.
    "unknown_model",
    # The id or the name does not exist, or the session is another client's.
    "unknown_session",
    # The other side does not know this message.
    "unknown_type",
    # No worker has that id.
    "unknown_worker",
    # The other side does not know this version of the protocol, or lacks this feature.
    "unsupported_version",
]


class Error(Exception):
    """Every failure raises this."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        """The kind of failure, which is stable across releases. See docs/reference/errors.md."""
        self.message = message
        """The cause in words, which may change between releases."""

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


@contextmanager
def explaining_descriptors(purpose: str) -> Iterator[None]:
    """Turn the system's or ZeroMQ's "Too many open files" into an Error that names the cure."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
            raise
        cure = "close unused clients, or raise the limit on file descriptors (ulimit -n)"
        raise Error("start_failed", f"too many open files to {purpose}: {cure}") from None


@contextmanager
def explaining_os_errors(code: Code, purpose: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(code, f"cannot {purpose}: {error.strerror}") from error


def require(module: str, extra: str) -> ModuleType:
    """Import a module that needs an optional dependency, or say which extra provides it."""
    try:
        with explaining_descriptors(f"import {module}"):
            return import_module(module)
    except ModuleNotFoundError as error:
        raise Error(
            "missing_extra",
            f"{error.name} is not installed; install tempoact with its '{extra}' extra",
        ) from error


def describe(error: BaseException, code: Code) -> Error:
    """Turn an exception from a user's code into an Error that fits in a message."""
    if isinstance(error, Error) and error.code in get_args(Code):
        code, text = error.code, error.message
    else:
        text = f"{type(error).__name__}: {error}"
    return Error(code, text[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode())
