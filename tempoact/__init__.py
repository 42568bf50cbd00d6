"""Serve many stateful, real-time model sessions from few devices.

The names exported here are the whole public interface; every submodule is private.
"""

from typing import TYPE_CHECKING, Any

from tempoact.errors import Error
from tempoact.errors import require as _require
from tempoact.kernels.model import Final, Form, Model, Pause
from tempoact.version import __version__ as __version__

if TYPE_CHECKING:
    from tempoact.kernels.controls import Controls
    from tempoact.kernels.device.graphs import GraphRunner as GraphRunner
    from tempoact.kernels.wrap import wrap
    from tempoact.runtime.checking import check
    from tempoact.runtime.serving import Runtime, serve
    from tempoact.sdk.aio import AsyncClient, AsyncSession, connect_async
    from tempoact.sdk.blocking import Client, Session, connect
    from tempoact.sdk.control.controller import Tick
    from tempoact.sdk.control.loop import AsyncControlLoop, ControlLoop
    from tempoact.sdk.mp4 import write_mp4
    from tempoact.sdk.recording.reading import Recording, read_recording
    from tempoact.sdk.results import Chunk, Frame, Timing
    from tempoact.sdk.vectors import AsyncVector, Vector, VectorChunk
    from tempoact.transport.wire.video import Video

# GraphRunner is left out, so that `import *` works without torch.
__all__ = [
    "AsyncClient",
    "AsyncControlLoop",
    "AsyncSession",
    "AsyncVector",
    "Chunk",
    "Client",
    "ControlLoop",
    "Controls",
    "Error",
    "Final",
    "Form",
    "Frame",
    "Model",
    "Pause",
    "Recording",
    "Runtime",
    "Session",
    "Tick",
    "Timing",
    "Vector",
    "VectorChunk",
    "Video",
    "check",
    "connect",
    "connect_async",
    "read_recording",
    "serve",
    "wrap",
    "write_mp4",
]

# Imported on first use: a model needs no ZeroMQ, and a client no torch.
_HOMES = {
    "kernels.controls": ("Controls",),
    "kernels.device.graphs": ("GraphRunner",),
    "kernels.wrap": ("wrap",),
    "runtime.checking": ("check",),
    "runtime.serving": ("Runtime", "serve"),
    "sdk.aio": ("AsyncClient", "AsyncSession", "connect_async"),
    "sdk.blocking": ("Client", "Session", "connect"),
    "sdk.control.controller": ("Tick",),
    "sdk.control.loop": ("AsyncControlLoop", "ControlLoop"),
    "sdk.mp4": ("write_mp4",),
    "sdk.recording.reading": ("Recording", "read_recording"),
    "sdk.results": ("Chunk", "Frame", "Timing"),
    "sdk.vectors": ("AsyncVector", "Vector", "VectorChunk"),
    "transport.wire.video": ("Video",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(_require(f"tempoact.{home}", "server"), name)
            return globals()[name]
    raise AttributeError(f"module 'tempoact' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "GraphRunner", "__version__"]
