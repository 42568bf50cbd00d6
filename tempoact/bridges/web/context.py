"""What all of a bridge's pages share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from tempoact.bridges.web.access import Options
from tempoact.bridges.web.previews import Screen
from tempoact.config import Config
from tempoact.sdk.aio import AsyncClient

Result = TypeVar("Result")


@dataclass
class Context:
    hub: AsyncClient  # for the operators' view. Players have connections of their own
    config: Config
    options: Options
    file_worker: Executor  # like the transcoder, it has one task for each connection at most
    transcoder: Executor

    def __post_init__(self) -> None:
        self.pools = self.config.pools()  # the first is for those who name no model
        self.screens: dict[str, Screen] = {}  # by session id

    async def work(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self.file_worker.submit(function, *arguments))
