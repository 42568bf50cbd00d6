"""The benchmark: a load generator that acts out traces, baselines, analysis, and other checks."""

# `python -m tempoact.bench.NAME` is public, so Python looks for NAME in these folders too.
__path__ += [f"{__path__[0]}/{name}" for name in ("checks", "checks/gpu", "speed", "traces")]
