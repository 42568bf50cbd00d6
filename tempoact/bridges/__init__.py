"""Other protocols on the front of a server. Each bridge is a client of its hub."""
