"""Vectors: sessions that each hold many states of the model, and step them all with one input."""
