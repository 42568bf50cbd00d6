"""The release. The package, the wheel and the hub's check of its workers all read it here."""

__version__ = "0.3.0"
