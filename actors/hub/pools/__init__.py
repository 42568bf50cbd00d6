"""The pools, and the parts that serve all of them: workers that join, and a hub's restart."""
