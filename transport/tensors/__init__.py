"""Tensor channels, which carry a state straight from one worker to another."""
