"""Callers' arguments, in the plain types that the client works with."""

import math
from typing import Any

from tempoact.errors import Error


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's. A float32 would round the clock that it is added to."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def whole(value: Any) -> Any:
    """A whole number as an int, however it is written. The caller refuses anything else."""
    value = plain(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def seconds(timeout: Any) -> float:
    timeout = plain(timeout)
    if not isinstance(timeout, int | float) or math.isnan(timeout):
        raise Error("bad_input", f"timeout must be a number of seconds, not {timeout!r:.60}")
    return timeout
