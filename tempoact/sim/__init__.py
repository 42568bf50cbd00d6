"""The third driver: the same actors under a virtual clock, on a network that can fail."""
