"""Policies saved by LeRobot. `model` and `options` can be imported without it."""
