"""What travels between nodes: packets, payloads, and the links that keep them in order."""
