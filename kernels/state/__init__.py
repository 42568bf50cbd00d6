"""A state as plain data: its skeleton, its leaves, and the snapshot that holds both."""
