"""The Model base class and the built-in models. Nothing here knows a socket."""
