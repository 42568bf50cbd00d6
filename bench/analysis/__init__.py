"""Metrics and reports, computed from a run's logs."""
