"""Every message, by who exchanges it: `client` and `cluster` on the wire, `local` in a node."""

from types import ModuleType

from tempoact.transport.wire.codec import Message


def kinds_in(*modules: ModuleType) -> list[type[Message]]:
    return [
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type)
        and issubclass(kind, Message)
        and kind.__module__ == module.__name__
    ]
