"""The web page: a player and a live view of the server, behind a WebSocket. See docs/web.md."""

from tempoact.bridges.web.server import start

__all__ = ["start"]
