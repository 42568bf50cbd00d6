"""The client: an actor without I/O, and the blocking and asyncio faces that drive it."""
