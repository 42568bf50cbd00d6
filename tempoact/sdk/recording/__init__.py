"""Recordings of control loops and of sessions, as MCAP files. See docs/reference/formats.md."""
