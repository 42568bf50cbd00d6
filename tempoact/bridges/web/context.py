"""What all of a bridge's pages share."""

from tempoact.bridges.web.previews import Screen
from tempoact.config import Config
from tempoact.sdk.aio import AsyncClient


class Context:
    def __init__(self, hub: AsyncClient, config: Config) -> None:
        self.hub = hub  # for the operators' view. Players have connections of their own
        self.config = config
        self.pools = config.pools()  # the first is for those who name no model
        self.screens: dict[str, Screen] = {}  # by session id
