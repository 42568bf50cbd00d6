"""The benchmark: a load generator that acts out traces, baselines, analysis, and other checks."""
