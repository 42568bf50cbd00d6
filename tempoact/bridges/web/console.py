"""The server's view: its status several times a second, and an operator's commands."""

import asyncio
import math
import time
from functools import partial
from typing import Any

from msgspec import Struct

from tempoact.bridges.tasks import Tasks
from tempoact.bridges.web import wire
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.simulated_players import SimulatedPlayers
from tempoact.bridges.web.wire import Page
from tempoact.errors import Error

_PERIOD_S = 1 / 6
_MAX_COMMANDS = 16  # under way at once; one more is refused
_MOST_PREVIEWS, _PREVIEWS_S = 16, 0.01  # for one status. They share a thread with the players
_WORKER_FIELDS = ("id", "model", "incarnation", "device", "state", "busy_s", "batch_sizes")
_SESSION_FIELDS = ("id", "model", "worker", "epoch", "state", "next_index")
# Only for operators, since a label is often a person's name.
_PRIVATE_FIELDS = ("pid", "failure", "label", "may_move_to")


class Seen(Struct, frozen=True):
    """The page has shown the last status."""


class Simulate(Struct, frozen=True):
    change: int  # add this many simulated players, or remove them if negative
    model: str | None = None


class Migrate(Struct, frozen=True):
    session: str
    worker: str


class Drain(Struct, frozen=True):
    worker: str
    undo: bool = False


class _Viewer:
    def __init__(self, page: Page, operator: bool) -> None:
        self.page = page
        self.operator = operator
        self.has_seen = asyncio.Event()
        self.commands = 0  # that have arrived, so that the page can tell if one was lost
        self.previews = 0  # that it has had, so that sessions take turns

    def view(self, record: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
        shown = fields + _PRIVATE_FIELDS * self.operator
        return {key: record[key] for key in shown if key in record}


class Console:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._simulated = {name: SimulatedPlayers(context, name) for name in context.pools}
        self._commands = Tasks()
        self._asking = asyncio.Lock()
        self._status: dict[str, Any] = {}
        self._status_at = -math.inf

    async def serve(self, page: Page, *, operator: bool) -> None:
        await page.send("welcome", operator=operator, isolation=self._context.config.isolation)
        viewer = _Viewer(page, operator)
        await wire.race(self._receive_commands(viewer), self._send_status(viewer))

    async def _send_status(self, viewer: _Viewer) -> None:
        """One at a time, or they would queue in a slow page's browser, where we cannot see it."""
        while True:
            status = await self._fresh_status()
            previews = self._next_previews(viewer) if viewer.operator else {}
            viewer.has_seen.clear()
            await viewer.page.send(
                "status",
                time_s=self._status_at,
                counters=status["counters"],
                commands=viewer.commands,
                started_at=status["started_at"],
                models=[self._describe_model(*each) for each in status["models"].items()],
                workers=[viewer.view(each, _WORKER_FIELDS) for each in status["workers"]],
                sessions=[
                    viewer.view(each, _SESSION_FIELDS) | self._describe_screen(each["id"], previews)
                    for each in status["sessions"]
                ],
            )
            await asyncio.sleep(_PERIOD_S)
            await viewer.has_seen.wait()

    def _next_previews(self, viewer: _Viewer) -> dict[str, str | None]:
        screens, until = list(self._context.screens.items()), time.monotonic() + _PREVIEWS_S
        previews: dict[str, str | None] = {}
        for _ in screens[:_MOST_PREVIEWS]:
            session_id, screen = screens[viewer.previews % len(screens)]
            previews[session_id] = screen.preview()
            viewer.previews += 1
            if time.monotonic() > until:
                break
        return previews

    async def _fresh_status(self) -> dict[str, Any]:
        """However many pages watch, the hub is asked once a period."""
        async with self._asking:
            if time.monotonic() >= self._status_at + _PERIOD_S:
                self._status = await self._context.hub.status()
                self._status_at = time.monotonic()
            return self._status

    def _describe_model(self, name: str, pool: dict[str, Any]) -> dict[str, Any]:
        config, simulated = self._context.pools[name], self._simulated[name]
        return {
            "id": name,
            "name": name if self._context.config.models else config.model,
            "policy": config.policy,
            "capacity": pool["capacity"],
            "queue_limit": config.admission_queue,
            "simulated": len(simulated),
            "waiting": min(simulated.waiting, config.max_sessions),
        }

    def _describe_screen(self, session_id: str, previews: dict[str, str | None]) -> dict[str, Any]:
        screen = self._context.screens.get(session_id)
        return {
            "player": screen.player if screen else "client",
            "preview": previews.get(session_id),
        }

    async def _receive_commands(self, viewer: _Viewer) -> None:
        page = viewer.page
        while True:
            command = await page.receive(Seen, Simulate, Migrate, Drain)
            if isinstance(command, Seen):
                viewer.has_seen.set()
                continue
            viewer.commands += 1
            if not viewer.operator:
                await page.send_error("refused", Error("forbidden", "only operators may do that"))
            elif len(self._commands) >= _MAX_COMMANDS:
                await page.send_error("refused", Error("busy", "earlier commands are under way"))
            else:
                # Not in turn, or a drain that waits for room could never be undone.
                self._commands.spawn(self._run_command(page, command))

    async def _run_command(self, page: Page, command: object) -> None:
        hub = self._context.hub
        try:
            match command:
                case Simulate(change, model) if change > 0:
                    self._players_of(model).add(change, partial(page.send_error, "refused"))
                case Simulate(change, model):
                    await self._players_of(model).remove(-change)
                case Migrate(session, worker):
                    await hub.migrate(session, worker)
                case Drain(worker, undo):
                    await hub.drain(worker, undo=undo)
        except Error as error:
            await page.send_error("refused", error)

    def _players_of(self, model: str | None) -> SimulatedPlayers:
        name = next(iter(self._simulated)) if model is None else model
        if name not in self._simulated:
            raise Error("unknown_model", f"no model {name!r:.80}")
        return self._simulated[name]
