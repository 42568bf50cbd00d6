"""Named sessions under random SIGKILLs of every process that they depend on."""
