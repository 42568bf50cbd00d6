"""The sessions that a bridge keeps for its robots."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from tempoact.arrays import find_nonfinite
from tempoact.bridges.options import Options
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient, AsyncSession
from tempoact.sdk.results import Chunk

_log = logging.getLogger("tempoact.bridges")

_READY_FOR_S = 1.0
_MAX_ID_CHARACTERS = 128
_MAX_SENDERS = 64


@dataclass
class Robot:
    sessions: list[AsyncSession] = field(default_factory=list)  # one for each environment
    init: dict[str, Any] = field(default_factory=dict)  # from its last reset
    terms: Any = None  # what its protocol has agreed with it
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    expires_at: float = 0.0
    senders: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_MAX_SENDERS))
    is_shared: bool = False

    def note_sender(self, sender: Hashable) -> None:
        """A robot that reconnects never returns to an earlier connection, so that is another."""
        if sender not in self.senders:
            self.senders.append(sender)
        elif sender != self.senders[-1] and not self.is_shared:
            self.is_shared = True
            _log.warning(
                "several robots take turns in one session, and so share its state: give each "
                "a session_id of its own, and no broker"
            )

    async def end_episode(self) -> None:
        sessions, self.sessions = self.sessions, []
        await asyncio.gather(*(session.close() for session in sessions))


class RobotSessions:
    """A robot's key is its connection, or an id that it or its protocol gives."""

    def __init__(self, hub: AsyncClient, options: Options, max_robots: int) -> None:
        """Create it on the event loop. Its expiry task ends with that loop."""
        self._client = hub
        self._options = options
        self._max_robots = max_robots
        self._robots: dict[Hashable, Robot] = {}
        self._ready_until = 0.0
        self._expiry = asyncio.create_task(self._expire_forever())

    def get(self, key: Hashable) -> Robot | None:
        robot = self._robots.get(key)
        return robot if robot and robot.sessions else None

    async def open(self, key: Hashable, timeout_s: float) -> Robot:
        """For a protocol in which a robot asks for its session."""
        with self._held(key) as robot:
            await self._begin_episode(robot, 1, timeout_s)
        return robot

    async def end(self, key: Hashable) -> None:
        """Unlike `reset`, this does not wait for the robot's requests."""
        if self.get(key):
            with self._held(key) as robot:
                await robot.end_episode()

    async def step(
        self, key: Hashable, observations: Sequence[dict[str, Any]], sender: Hashable
    ) -> list[Chunk]:
        """Step one session for each observation. If their number changes, so does the episode."""
        for each in observations:
            if fault := find_nonfinite(each, "observation", self._options.allow_nonfinite):
                raise Error("bad_input", f"{fault}, and is not in allow_nonfinite")
        with self._held(key) as robot:
            robot.note_sender(sender)
            async with robot.lock:
                if len(robot.sessions) != len(observations):
                    await self._begin_episode(robot, len(observations), self._options.timeout_s)
                steps = map(AsyncSession.step, robot.sessions, observations)
                results = await asyncio.gather(*steps, return_exceptions=True)
                chunks = [result for result in results if isinstance(result, Chunk)]
                if any(s.close_reason for s in robot.sessions) or any(c.final for c in chunks):
                    await robot.end_episode()
        _raise_first_error(results)
        for chunk in chunks:
            check_output(chunk.data)
        return chunks

    async def reset(self, key: Hashable, init: dict[str, Any] | None = None) -> None:
        """End the robot's episode. Without an `init` for the next, it is forgotten."""
        if init or key in self._robots:
            with self._held(key) as robot:
                async with robot.lock:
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
                if not robot.callers and time.monotonic() > robot.expires_at:
                    _log.info(
                        "a robot's session expired after %g s without a sign of life", expire_s
                    )
                    await self.reset(key)

    @contextmanager
    def _held(self, key: Hashable) -> Iterator[Robot]:
        if key not in self._robots and len(self._robots) >= self._max_robots:
            raise Error("at_capacity", f"the bridge serves {self._max_robots} robots already")
        robot = self._robots.setdefault(key, Robot())
        robot.callers += 1
        try:
            yield robot
        finally:
            robot.callers -= 1
            robot.expires_at = time.monotonic() + self._options.expire_s
            if not (robot.callers or robot.sessions or robot.init):
                del self._robots[key]

    async def _begin_episode(self, robot: Robot, environments: int, timeout_s: float) -> None:
        await robot.end_episode()
        init = self._options.init | robot.init or None
        model, priority = self._options.model, self._options.priority
        opening = (
            self._client.open(init, model=model, seed=seed, priority=priority, timeout=timeout_s)
            for seed in range(environments)
        )
        results = await asyncio.gather(*opening, return_exceptions=True)
        robot.sessions = [result for result in results if isinstance(result, AsyncSession)]
        if len(robot.sessions) < environments:
            await robot.end_episode()
            _raise_first_error(results)


def most_robots(options: Options, config: Config) -> int:
    """Where an id can outlast its connection, only the hub's admission bounds them."""
    pool = config.pools()[options.model]
    return pool.max_sessions + pool.admission_queue


def check_output(output: dict[str, Any]) -> None:
    if fault := find_nonfinite(output, "the model's output"):
        raise Error("model_error", fault)


def checked_id(session_id: object) -> str:
    if not isinstance(session_id, str) or not 0 < len(session_id) <= _MAX_ID_CHARACTERS:
        raise Error("bad_input", f"session_id must be text of 1 to {_MAX_ID_CHARACTERS} characters")
    return normalize("NFC", session_id)


def _raise_first_error(results: Sequence[object]) -> None:
    for result in results:
        if isinstance(result, BaseException):
            raise result
