"""Other servers beside ours. Each `serve_*.py` runs as a script, in the peers' environment."""
