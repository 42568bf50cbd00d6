"""The sessions that a bridge keeps for robots whose protocol has none."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

import numpy as np

from tempoact.bridges.dialects import name_of
from tempoact.bridges.options import Options
from tempoact.config import Config
from tempoact.errors import Code, Error
from tempoact.sdk.aio import AsyncClient, AsyncSession
from tempoact.sdk.connection import Connection
from tempoact.sdk.results import Chunk

_log = logging.getLogger("tempoact.bridges")

_READY_FOR_S = 1.0
_MAX_ID_CHARACTERS = 128


@dataclass
class _Robot:
    sessions: list[AsyncSession] = field(default_factory=list)  # one for each environment
    init: dict[str, Any] = field(default_factory=dict)  # from its last reset
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    used_at: float = 0.0

    async def end_episode(self) -> None:
        sessions, self.sessions = self.sessions, []
        await asyncio.gather(*(session.close() for session in sessions))


class RobotSessions:
    """A robot's key is its connection or its session_id. Its requests are served one at a time."""

    def __init__(self, hub: Connection, options: Options, config: Config) -> None:
        """Create it on the event loop. Its expiry task ends with that loop."""
        self._client = AsyncClient(hub)
        self._options = options
        pool = config.pools()[options.model]
        self._max_robots = pool.max_sessions + pool.admission_queue
        self._robots: dict[Hashable, _Robot] = {}
        self._ready_until = 0.0
        self._expiry = asyncio.create_task(self._expire_forever())

    async def step(self, key: Hashable, observations: Sequence[dict[str, Any]]) -> list[Chunk]:
        """Step one session for each observation. If their number changes, so does the episode."""
        for each in observations:
            _check_finite(each, "bad_input", "the observation's", self._options.allow_nonfinite)
        async with self._locked(key) as robot:
            if len(robot.sessions) != len(observations):
                await self._begin_episode(robot, len(observations))
            steps = map(AsyncSession.step, robot.sessions, observations)
            results = await asyncio.gather(*steps, return_exceptions=True)
            chunks = [result for result in results if isinstance(result, Chunk)]
            if any(s.close_reason for s in robot.sessions) or any(c.final for c in chunks):
                await robot.end_episode()
        _raise_first_error(results)
        for chunk in chunks:
            _check_finite(chunk.data, "model_error", "the model's output")
        return chunks

    async def reset(self, key: Hashable, init: dict[str, Any] | None = None) -> None:
        """End the robot's episode. Without an `init` for the next, it is forgotten."""
        if init or key in self._robots:
            async with self._locked(key) as robot:
                robot.init = init or {}
                await robot.end_episode()

    async def can_serve(self) -> bool:
        # Remembered, or health probes could use up the message allowance that the robots share.
        if time.monotonic() >= self._ready_until:
            try:
                if (await self._client.status())["models"][self._options.model]["state"] != "ready":
                    return False
            except Error:
                return False
            self._ready_until = time.monotonic() + _READY_FOR_S
        return True

    async def _expire_forever(self) -> None:
        expire_s = self._options.expire_s
        while True:
            await asyncio.sleep(expire_s / 10)
            for key, robot in list(self._robots.items()):
                if not robot.callers and time.monotonic() - robot.used_at > expire_s:
                    _log.info("a robot's session expired after %g s without a request", expire_s)
                    await self.reset(key)

    @asynccontextmanager
    async def _locked(self, key: Hashable) -> AsyncIterator[_Robot]:
        if key not in self._robots and len(self._robots) >= self._max_robots:
            raise Error("at_capacity", f"the bridge serves {self._max_robots} robots already")
        robot = self._robots.setdefault(key, _Robot())
        robot.callers += 1
        try:
            async with robot.lock:
                yield robot
        finally:
            robot.callers -= 1
            robot.used_at = time.monotonic()
            if not (robot.callers or robot.sessions or robot.init):
                del self._robots[key]

    async def _begin_episode(self, robot: _Robot, environments: int) -> None:
        await robot.end_episode()
        init = self._options.init | robot.init or None
        model, priority = self._options.model, self._options.priority
        opening = (
            self._client.open(init, model=model, seed=seed, priority=priority)
            for seed in range(environments)
        )
        results = await asyncio.gather(*opening, return_exceptions=True)
        robot.sessions = [result for result in results if isinstance(result, AsyncSession)]
        if len(robot.sessions) < environments:
            await robot.end_episode()
            _raise_first_error(results)


def checked_id(session_id: object) -> str:
    if not isinstance(session_id, str) or not 0 < len(session_id) <= _MAX_ID_CHARACTERS:
        raise Error("bad_input", f"session_id must be text of 1 to {_MAX_ID_CHARACTERS} characters")
    return normalize("NFC", session_id)


def _raise_first_error(results: Sequence[object]) -> None:
    for result in results:
        if isinstance(result, BaseException):
            raise result


def _check_finite(
    value: Any, code: Code, whose: str, exempt: Collection[str] = (), path: tuple[Any, ...] = ()
) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in exempt:
                _check_finite(item, code, whose, exempt, (*path, key))
    elif isinstance(value, float | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "fc" and not np.isfinite(array).all():
            raise Error(code, f"{whose} {name_of(path)} holds NaN or infinity")
