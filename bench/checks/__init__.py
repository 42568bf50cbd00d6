"""Checks that are too long for the tests, or need a GPU. Each is a program."""
