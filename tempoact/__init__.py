"""Serve many stateful, real-time model sessions from few devices.

The names exported here are the whole public interface; every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from tempoact.errors import Error
from tempoact.errors import require as _require
from tempoact.kernels.model import Final, Model

if TYPE_CHECKING:
    from tempoact.kernels.graphs import GraphRunner as GraphRunner
    from tempoact.runtime.serving import Runtime, serve
    from tempoact.sdk.aio import AsyncClient, AsyncSession, connect_async
    from tempoact.sdk.blocking import Client, Session, connect
    from tempoact.sdk.results import Chunk, Frame, Timing

# GraphRunner is left out, so that `import *` works without torch.
__all__ = [
    "AsyncClient",
    "AsyncSession",
    "Chunk",
    "Client",
    "Error",
    "Final",
    "Frame",
    "Model",
    "Runtime",
    "Session",
    "Timing",
    "connect",
    "connect_async",
    "serve",
]

# Imported on first use: a model needs no ZeroMQ, and a client no torch.
_HOMES = {
    "kernels.graphs": ("GraphRunner",),
    "runtime.serving": ("Runtime", "serve"),
    "sdk.aio": ("AsyncClient", "AsyncSession", "connect_async"),
    "sdk.blocking": ("Client", "Session", "connect"),
    "sdk.results": ("Chunk", "Frame", "Timing"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_require(f"tempoact.{home}", "server"), name)
            return globals()[name]
    raise AttributeError(f"module 'tempoact' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "GraphRunner"]
