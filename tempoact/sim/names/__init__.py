"""Chaos runs with named sessions, a faulty store and several hubs."""
