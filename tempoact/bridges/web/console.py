"""The server's view: its status several times a second, and an operator's commands."""

import asyncio
import math
import time
from typing import Any

from tempoact.bridges.web import wire
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.simulated_players import SimulatedPlayers
from tempoact.bridges.web.wire import Page
from tempoact.errors import Error

_PERIOD_S = 1 / 6
_MAX_COMMANDS = 16  # under way at once; one more is refused
_WORKER_FIELDS = ("id", "device", "state", "max_batch", "busy_s", "batch_sizes", "deadline_misses")
_SESSION_FIELDS = ("id", "worker", "epoch", "state", "next_index")


class Console:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._simulated = SimulatedPlayers(context)
        self._commands: set[asyncio.Task[None]] = set()
        self._asking = asyncio.Lock()
        self._status: dict[str, Any] = {}
        self._status_at = -math.inf

    async def serve(self, page: Page, *, operator: bool) -> None:
        config = self._context.config
        await page.send(
            "welcome",
            operator=operator,
            model=config.model,
            policy=config.policy,
            isolation=config.isolation,
            max_sessions=config.max_sessions,
        )
        await wire.race(self._receive_commands(page, operator), self._send_status(page, operator))

    async def _send_status(self, page: Page, operator: bool) -> None:
        """A page that reads slowly gets fewer of them: nothing queues."""
        while True:
            status = await self._fresh_status()
            worker_fields = (*_WORKER_FIELDS, "pid") if operator else _WORKER_FIELDS
            await page.send(
                "status",
                time_s=self._status_at,
                counters=status["counters"],
                simulated=len(self._simulated),
                workers=[{key: each[key] for key in worker_fields} for each in status["workers"]],
                sessions=[self._describe(each, operator) for each in status["sessions"]],
            )
            await asyncio.sleep(_PERIOD_S)

    async def _fresh_status(self) -> dict[str, Any]:
        """However many pages watch, the hub is asked once a period."""
        async with self._asking:
            if time.monotonic() >= self._status_at + _PERIOD_S:
                self._status = await self._context.hub.status()
                self._status_at = time.monotonic()
            return self._status

    def _describe(self, session: dict[str, Any], operator: bool) -> dict[str, Any]:
        screen = self._context.screens.get(session["id"])
        return {key: session[key] for key in _SESSION_FIELDS} | {
            "player": screen.player if screen else "client",
            "preview": screen.preview() if screen and operator else None,
        }

    async def _receive_commands(self, page: Page, operator: bool) -> None:
        while True:
            command = await page.receive(wire.Simulate, wire.Migrate, wire.Drain)
            if not operator:
                await page.send_error("refused", Error("forbidden", "only operators may do that"))
            elif len(self._commands) >= _MAX_COMMANDS:
                await page.send_error("refused", Error("busy", "earlier commands are under way"))
            else:
                # Not in turn, or a drain that waits for room could never be undone.
                task = asyncio.create_task(self._run_command(page, command))
                self._commands.add(task)
                task.add_done_callback(self._commands.discard)

    async def _run_command(self, page: Page, command: object) -> None:
        hub = self._context.hub
        try:
            match command:
                case wire.Simulate(change) if change > 0:
                    await self._simulated.add(change)
                case wire.Simulate(change):
                    await self._simulated.remove(-change)
                case wire.Migrate(session, worker):
                    await hub.migrate(session, worker)
                case wire.Drain(worker, undo):
                    await hub.drain(worker, undo=undo)
        except Error as error:
            await page.send_error("refused", error)
