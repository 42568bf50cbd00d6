"""Devices, the arena of preallocated states, and CUDA Graphs."""
