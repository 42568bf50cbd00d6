"""Benchmarks of speed and scale. Each is a program."""
