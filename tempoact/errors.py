"""The one exception type, and the stable codes that tell its causes apart."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Literal, get_args

_MAX_MESSAGE_CHARACTERS = 2000

Code = Literal[
    "at_capacity",
    "bad_checkpoint",
    "bad_config",
    "bad_input",
    "bad_log",
    "bad_message",
    "bad_profile",
    "bad_recording",
    "bad_snapshot",
    "bad_trace",
    "busy",
    "closed",
    "disconnected",
    "forbidden",
    "handoff_failed",
    "loading",
    "lost",
    "missing_extra",
    "model_error",
    "rate_limited",
    "start_failed",
    "store_failed",
    "timeout",
    "too_large",
    "unknown_model",
    "unknown_session",
    "unknown_type",
    "unknown_worker",
    "unsupported_version",
]


class Error(Exception):
    """A failure whose `code` is stable across releases and whose text names the cause."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        self.message = message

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
