"""Chaos runs with vectors."""
