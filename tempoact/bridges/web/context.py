"""What all of a bridge's pages share."""

from typing import Any, NamedTuple

from tempoact.bridges.web.pictures import Screen
from tempoact.config import Config
from tempoact.sdk.aio import AsyncClient
from tempoact.sdk.connection import Connection


class About(NamedTuple):
    init_fields: list[str]
    example_init: Any
    example_inputs: list[Any]


class Context:
    def __init__(self, connection: Connection, config: Config) -> None:
        self.connection = connection
        self.hub = AsyncClient(connection)
        self.config = config
        self.screens: dict[str, Screen] = {}  # by session id

    async def describe_model(self) -> About:
        """Raises "loading" until a worker has loaded the model."""
        about = await self.hub.describe()
        return About(*(about[name] for name in About._fields))
