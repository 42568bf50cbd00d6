"""Keeps `python -m tempoact.bench.sim.chaos` working."""

from tempoact import sim

__path__ = sim.__path__
