"""Traces, replay, the simulator, baselines, metrics and reports."""
