"""The sessions that a bridge keeps for its robots."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unicodedata import normalize

from tempoact.arrays import find_nonfinite
from tempoact.bridges.options import Options
from tempoact.bridges.robot import Robot
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient, AsyncSession
from tempoact.sdk.results import Chunk
from tempoact.transport.wire.payload import pack

_log = logging.getLogger("tempoact.bridges")

_READY_FOR_S = 1.0
_MAX_ID_CHARACTERS = 128
_MOST_ABSENT = 4096
_MAX_KEPT_INIT_BYTES = 16 * 1024


class RobotSessions:
    """A robot's key is its connection, or an id that it or its protocol gives."""

    def __init__(self, hub: AsyncClient, options: Options, max_robots: int) -> None:
        """Create it on the event loop. Its expiry task ends with that loop."""
        self._client = hub
        self._options = options
        self._max_robots = max_robots
        self._robots: dict[Hashable, Robot] = {}
        self._absent: dict[Hashable, Robot] = {}  # they have no sessions, and take no place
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
        self,
        key: Hashable,
        observations: Sequence[dict[str, Any]],
        sender: Hashable,
        is_listening: Callable[[], bool],
        action_key: str | None = None,
    ) -> list[Chunk]:
        """Step one session for each observation. If their number changes, so does the episode."""
        for each in observations:
            if fault := find_nonfinite(each, "observation", self._options.allow_nonfinite):
                raise Error("bad_input", f"{fault}, and is not in allow_nonfinite")
        with self._held(key) as robot:
            robot.note_sender(sender)
            async with robot.lock:
                if robot.has_lost_init:
                    raise Error("lost", "the session has expired: reset it with its options again")
                robot.tell(is_listening=is_listening())
                if len(robot.sessions) != len(observations):
                    await self._begin_episode(robot, len(observations), self._options.timeout_s)
                steps = map(robot.step, robot.sessions, observations)
                results = await asyncio.gather(*steps, return_exceptions=True)
                chunks = [result for result in results if isinstance(result, Chunk)]
                if any(s.close_reason for s in robot.sessions) or any(c.final for c in chunks):
                    await robot.end_episode()
                robot.tell(is_listening=is_listening())
                _raise_first_error(results)
                for chunk in chunks:
                    robot.check(chunk.data, action_key)
        return chunks

    async def reset(self, key: Hashable, init: dict[str, Any] | None = None) -> None:
        """End the robot's episode. The next begins from this `init`."""
        await self._end_episode(key, init or {}, forget=False)

    async def forget(self, key: Hashable) -> None:
        """End the episode of a robot that has left."""
        self._absent.pop(key, None)
        await self._end_episode(key, {}, forget=True)

    def rename(self, key: Hashable, new_key: Hashable) -> None:
        """For a robot that gives its id late. An id that is known keeps what it has."""
        if new_key not in self._robots and new_key not in self._absent:
            for robots in (self._robots, self._absent):
                if key in robots:
                    robots[new_key] = robots.pop(key)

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

    async def _end_episode(self, key: Hashable, init: dict[str, Any], *, forget: bool) -> None:
        if not (init or key in self._robots):  # which must work on a full bridge too
            if robot := self._absent.get(key):
                robot.init, robot.has_lost_init, robot.notice = {}, False, None
            return
        pack(init)  # so that it is this request that fails
        with self._held(key) as robot:
            async with robot.lock:
                robot.init, robot.has_lost_init, robot.notice = init, False, None
                robot.guard = None if forget else robot.guard
                await robot.end_episode()

    async def _expire_forever(self) -> None:
        while True:
            await asyncio.sleep(self._options.expire_s / 10)
            now, ending = time.monotonic(), []
            for key, robot in list(self._robots.items()):
                if not robot.callers and now > robot.expires_at:
                    ending += self._expire(key, robot)
            await asyncio.gather(*(session.close() for session in ending))

    def _expire(self, key: Hashable, robot: Robot) -> list[AsyncSession]:
        """Return its sessions. Nothing waits here, so no request finds the robot half expired."""
        sessions, robot.sessions = robot.sessions, []
        if sessions:
            text = f"expired after {self._options.expire_s:g} s without a sign of life"
            _log.info("a robot's session %s", text)
            robot.notice = Error("lost", f"the session {text}, so the next request begins afresh")
        if pack(robot.init).nbytes > _MAX_KEPT_INIT_BYTES:
            robot.init, robot.has_lost_init = {}, True
        self._set_aside(key)
        return sessions

    def _set_aside(self, key: Hashable) -> None:
        robot = self._robots.pop(key)
        robot.senders.clear()
        is_known = robot.guard or robot.notice or robot.init or robot.has_lost_init
        if (
            is_known and robot.terms is None
        ):  # a robot that asks for its session never returns to it
            self._absent[key] = robot
        if len(self._absent) > _MOST_ABSENT:
            # First those that lose nothing by it, but their guard.
            harmless = (
                k for k, x in self._absent.items() if not (x.notice or x.init or x.has_lost_init)
            )
            del self._absent[next(harmless, next(iter(self._absent)))]

    @contextmanager
    def _held(self, key: Hashable) -> Iterator[Robot]:
        if key not in self._robots:
            if len(self._robots) >= self._max_robots:
                raise Error("at_capacity", f"the bridge serves {self._max_robots} robots already")
            self._robots[key] = self._absent.pop(key, Robot(self._options))
        robot = self._robots[key]
        robot.callers += 1
        try:
            yield robot
        finally:
            robot.callers -= 1
            robot.expires_at = time.monotonic() + self._options.expire_s
            if not (robot.callers or robot.sessions or robot.init):
                self._set_aside(key)

    async def _begin_episode(self, robot: Robot, environments: int, timeout_s: float) -> None:
        await robot.end_episode()
        init = self._options.init | robot.init or None
        model, priority = self._options.model, self._options.priority
        opening = partial(
            self._client.open, init, model=model, priority=priority, timeout=timeout_s
        )
        openings = (opening(seed=seed) for seed in range(environments))
        results = await asyncio.gather(*openings, return_exceptions=True)
        robot.sessions = [result for result in results if isinstance(result, AsyncSession)]
        try:
            _raise_first_error(results)
            robot.make_guard()
        except Exception:
            await robot.end_episode()
            raise


def most_robots(options: Options, config: Config) -> int:
    """Where an id can outlast its connection, only the hub's admission bounds them."""
    pool = config.pools()[options.model]
    return pool.max_sessions + pool.admission_queue


def checked_id(session_id: object) -> str:
    if not isinstance(session_id, str) or not 0 < len(session_id) <= _MAX_ID_CHARACTERS:
        raise Error("bad_input", f"session_id must be text of 1 to {_MAX_ID_CHARACTERS} characters")
    return normalize("NFC", session_id)


def _raise_first_error(results: Sequence[object]) -> None:
    for result in results:
        if isinstance(result, BaseException):
            raise result
