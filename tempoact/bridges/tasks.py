"""The event loop refers to its tasks only weakly, so whoever starts one must keep it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Tasks(set[asyncio.Task[Any]]):
    """Those that have not ended."""

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        self._keep(task := asyncio.create_task(work))
        return task

    def add_current(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._keep(task)

    def _keep(self, task: asyncio.Task[Any]) -> None:
        self.add(task)
        task.add_done_callback(self.discard)
