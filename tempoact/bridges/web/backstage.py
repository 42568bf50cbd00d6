"""What all of a bridge's pages share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tempoact.actors.messages import client
from tempoact.bridges.web.pictures import Screen
from tempoact.config import Config
from tempoact.sdk import operations
from tempoact.sdk.aio import AsyncClient


class About(NamedTuple):
    init_fields: list[str]
    example_init: Any
    example_inputs: list[Any]


@dataclass
class Backstage:
    hub: AsyncClient
    config: Config
    screens: dict[str, Screen] = field(default_factory=dict)  # by session id

    async def describe_model(self) -> About:
        """Raises "loading" until a worker has loaded the model."""
        about = await self.hub._run(operations.ask(self.hub._actor, client.Describe), None)
        return About(*(about[name] for name in About._fields))
