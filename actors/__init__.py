"""State machines without I/O: each takes a message and the time, and returns messages."""
