"""Policies saved by LeRobot. Only `policy` and `chunking` import it."""
