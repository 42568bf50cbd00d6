"""The codec, bounded mailboxes and the ZeroMQ loop. Nothing here knows an actor."""
