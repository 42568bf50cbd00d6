"""Named sessions: opening them from the store, and keeping it in step with them."""
