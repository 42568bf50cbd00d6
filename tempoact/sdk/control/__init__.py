"""Control loops for robots."""
