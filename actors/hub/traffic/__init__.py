"""The hot path of inputs and chunks, and what is reported of it."""
