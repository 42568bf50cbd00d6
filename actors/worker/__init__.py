"""The actors of a worker: its host, sessions, batcher and executor."""
