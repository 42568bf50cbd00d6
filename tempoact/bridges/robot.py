"""What a bridge knows of one robot, and what stands between a chunk and that robot."""

import asyncio
import logging
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tempoact.arrays import find_nonfinite
from tempoact.bridges.options import Options
from tempoact.errors import Error
from tempoact.kernels.actions import Guard
from tempoact.kernels.lerobot.options import FINGERPRINT_PREFIX
from tempoact.sdk.aio import AsyncSession, declared_actions
from tempoact.sdk.results import Chunk

_log = logging.getLogger("tempoact.bridges")

_MAX_SENDERS = 64
_RESETS = {
    "rebuilt": "the policy's state was rebuilt, and is not exactly what it was",
    "reopen": "the policy's state was lost, and has begun afresh",
    "snapshot": "the policy's state has gone back to an earlier one",
}


@dataclass
class Robot:
    options: Options
    sessions: list[AsyncSession] = field(default_factory=list)  # one for each environment
    init: dict[str, Any] = field(default_factory=dict)  # from its last reset
    has_lost_init: bool = False
    notice: Error | None = None  # what has befallen its state, until it has been told
    guard: Guard | None = None  # for all its episodes, since its joints stay the same
    terms: Any = None  # what its protocol has agreed with it
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    expires_at: float = 0.0
    senders: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_MAX_SENDERS))
    is_shared: bool = False
    _has_timed_out: set[str] = field(default_factory=set)  # the ids of those sessions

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
        self._has_timed_out.clear()
        await asyncio.gather(*(session.close() for session in sessions))

    async def step(self, session: AsyncSession, observation: dict[str, Any]) -> Chunk:
        """Call `tell` afterwards, also if this raises."""
        try:
            chunk = await session.step(observation)
        except Error as error:
            if session.close_reason and session in self.sessions:
                self.notice = error
            elif error.code == "timeout":
                self._has_timed_out.add(session.id)
            raise
        if session.id in self._has_timed_out:
            self._has_timed_out.discard(session.id)
            chunk.reset = await _missed_reset(session) or chunk.reset
        # A LeRobot policy keeps nothing that its robot does not send again.
        is_stateless = self.options.stateless or chunk.version.startswith(FINGERPRINT_PREFIX)
        if chunk.reset and chunk.index and not is_stateless:
            text = "so this request gets no action, and the next goes on from there"
            self.notice = Error("lost", f"{_RESETS[chunk.reset]}, {text}")
        return chunk

    def tell(self, *, is_listening: bool) -> None:
        """Raise any notice. A robot that has stopped waiting gets it again at its next request."""
        if notice := self.notice:
            self.notice = None if is_listening else notice
            raise Error(*notice.args)

    def check(self, output: Mapping[str, Any], action_key: str | None) -> None:
        """The actions are what is under that key, or else all of the output's own arrays."""
        assert self.guard is not None
        if fault := find_nonfinite(output, "the model's output"):
            raise Error("model_error", fault)
        actions = {name: each for name, each in output.items() if isinstance(each, np.ndarray)}
        if action_key and action_key in output:
            actions = {name: each for name, each in actions.items() if name in self.guard.names}
            actions |= _arrays_in(output[action_key], action_key)
        # The numbers of a lone action must not pass for the steps of a chunk.
        self.guard.check({name: np.atleast_2d(x) for name, x in actions.items() if x.ndim})

    def make_guard(self) -> None:
        """From what the model of its first session declares."""
        try:
            self.guard = self.guard or Guard(
                declared_actions(self.sessions[0]), self.options.bounds
            )
        except ValueError as error:
            raise Error("bad_config", f"the bridge does not fit the model: {error}") from None


def with_reset(chunk: Chunk) -> dict[str, Any]:
    """Its output, which also tells of a recovery that was no error."""
    return {"reset": chunk.reset, **chunk.data} if chunk.reset else chunk.data


async def _missed_reset(session: AsyncSession) -> Any:
    """Of the chunks that answered steps for which the bridge had stopped waiting."""
    reset = None
    while not session.close_reason:
        try:
            async for chunk in session.chunks(timeout=0):
                reset = chunk.reset or reset
        except Error as error:  # others are those of the same steps
            if error.code == "timeout":
                break
    return reset


def _arrays_in(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _arrays_in(each, f"{name}.{key}")
        return
    with suppress(ValueError):
        yield name, np.atleast_1d(value)
        return
    raise Error("model_error", f"the model's {name!r} has rows of different lengths")
