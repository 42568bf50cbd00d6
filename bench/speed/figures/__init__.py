"""The tables of docs/benchmarks.md, and the command that measures them."""
