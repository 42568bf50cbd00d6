"""What all of a bridge's pages share."""

from tempoact.bridges.web.previews import Screen
from tempoact.config import Config
from tempoact.sdk.aio import AsyncClient
from tempoact.sdk.connection import Connection


class Context:
    def __init__(self, connection: Connection, config: Config) -> None:
        self.connection = connection
        self.hub = AsyncClient(connection)
        self.config = config
        self.pools = config.pools()  # the first is for those who name no model
        self.screens: dict[str, Screen] = {}  # by session id
