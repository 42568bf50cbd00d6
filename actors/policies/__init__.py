"""Policies: pure functions that say what runs next on a device, and where a session lives."""
