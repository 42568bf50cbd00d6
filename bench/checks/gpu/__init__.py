"""The steps of `make gpu-check` and of the full-size check, and what runs them."""
