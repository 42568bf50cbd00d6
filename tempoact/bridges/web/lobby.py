"""What all visits share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

from tempoact.bridges.web.access import Options
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.seating import Seating
from tempoact.bridges.web.shelf import Shelf

Result = TypeVar("Result")


@dataclass(frozen=True)
class Lobby:
    """Each executor has one task for each connection at most."""

    context: Context
    options: Options
    seating: Seating
    shelf: Shelf
    file_worker: Executor
    transcoder: Executor

    async def work(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self.file_worker.submit(function, *arguments))
