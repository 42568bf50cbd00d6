"""A long run of real processes with large messages and faults, which must leak nothing."""
