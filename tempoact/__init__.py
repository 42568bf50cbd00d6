"""Serve many stateful, real-time model sessions from few devices.

The names exported here are the whole public interface; every submodule is private.
"""

from tempoact.errors import Error
from tempoact.kernels.model import Final, Model

__all__ = ["Error", "Final", "Model"]
