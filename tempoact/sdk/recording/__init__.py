"""Recordings of control loops and of sessions, as MCAP files. See docs/recording.md."""
