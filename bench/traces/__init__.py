"""Workloads: their formats, their generator, and the shipped ones."""
