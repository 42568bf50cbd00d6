"""The hub's records of sessions and workers, and the only code that changes a session's state."""
