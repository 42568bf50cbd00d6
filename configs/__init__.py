"""Built-in configs and the files that they name."""
