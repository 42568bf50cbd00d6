"""The I/O thread's half of a control loop: it keeps a session, and polls that session's feed."""

import math
from collections.abc import Callable

from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.buffer import ActionBuffer
from tempoact.sdk.control.feed import Feed
from tempoact.sdk.control.hook import Hook
from tempoact.sdk.control.plan import ActionPlanner
from tempoact.sdk.control.reopening import Reopener, is_final
from tempoact.sdk.remote import Action, RemoteSession
from tempoact.sdk.results import Reset

_LINK_DOWN_SILENCE_S = 0.75  # the hub's beats are a quarter of a second apart
_LONGEST_SLEEP_S = 0.02


class Uplink:
    """A tick may call `explain`, which only reads. All else belongs in the client actor's turn."""

    def __init__(
        self,
        actor: ClientActor,
        remote: RemoteSession,
        buffer: ActionBuffer,
        planner: ActionPlanner,
        silent_s: Callable[[], float],
        wake_tick: Action | None,
    ) -> None:
        options = buffer.options
        self.on_reopen: Callable[[RemoteSession], object] = lambda _: None
        self.is_closing = False  # its owner's thread sets this before it closes `remote`
        self.hook = Hook(options.on_chunk, buffer.errors) if options.on_chunk else None
        self.silent_s = silent_s
        self._actor = actor
        self._buffer = buffer
        self._planner = planner
        self._wake_tick = wake_tick
        self._reopener = Reopener(actor) if options.reopen else None
        self._attach(remote, None)
        self.poll()

    def explain(self) -> Error:
        """Why the loop is not connected. Raise if its owner has ended it."""
        closed, reopener = self.remote.closed, self._reopener
        if reopener and (self.is_closing or self._actor.stopped):
            raise Error("closed", "the loop is closed")
        if closed and closed.reason == "closed":
            raise Error(closed.code, closed.message)
        if reopener and (failure := reopener.failure or self.feed.misfit):
            return Error(failure.code, f"reopening failed: {failure.message}")
        if closed:
            return Error(closed.code, closed.message)
        return Error("disconnected", "the server does not answer")

    def check_open(self) -> None:
        if self._has_ended:
            self.remote.check_open()

    def restart(self) -> None:
        """Ask for a new chunk, from the next observation."""
        self.feed.restart()
        self._actor.call_at(self._actor.now, self.poll)

    def poll(self) -> None:
        actor = self._actor
        if self._has_ended:
            self._finish()
            return
        if self._reopener:
            actor.waiters.add(self.poll)  # which tell of the client's end
            if remote := self._reopener.poll(old := self.remote):
                self.feed.idle()
                self._attach(remote, "reopen")
                self.on_reopen(remote)
                actor.close(old)
                old.waiters.wake()
        remote, wait_s = self.remote, _LONGEST_SLEEP_S
        is_heard = remote.attached and self.silent_s() < _LINK_DOWN_SILENCE_S
        self._buffer.connected = is_heard and not self.feed.misfit
        if remote.closed:
            self.feed.idle()
        else:
            wait_s = min(wait_s, self.feed.poll())
            remote.waiters.add(self.poll)
        actor.call_at(actor.now + wait_s, self.poll)
        if self._wake_tick and self._buffer.is_answered():
            self._wake_tick()

    @property
    def _has_ended(self) -> bool:
        closed = self.remote.closed
        if self._reopener:
            return is_final(closed) or self.is_closing or self._actor.stopped
        return closed is not None

    def _attach(self, remote: RemoteSession, reset: Reset | None) -> None:
        hook = self.hook.add if self.hook else lambda _: None
        self.feed = Feed(self._actor, remote, self._buffer, self._planner, hook, reset)
        remote.playback = self.feed
        self.remote = remote

    def _finish(self) -> None:
        self.feed.idle()
        self._buffer.connected, self._buffer.copy_at = False, math.inf
        if self._wake_tick:
            self._wake_tick()
        if self._reopener:
            self._reopener.cancel()
            self._actor.close(self.remote)
            self.remote.waiters.wake()
        if self.hook:
            self.hook.finish(wait=False)
