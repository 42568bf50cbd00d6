"""The part of the client actor that sends a control loop's observations to the server.

It runs on the client's I/O thread and fetches each observation by a timer. For a tick to send it,
or even to wake this thread, would take a system call, which gives up the GIL in mid-tick.
"""

import math
from typing import Any

from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.control.observations import thaw
from tempoact.sdk.control.plan import ActionBuffer, Moment
from tempoact.sdk.remote import RemoteSession
from tempoact.transport.wire.payload import pack

_SERVER_RESERVE_CHUNKS = 0.25  # the most by which a server brings a deadline forward
_LEAST_SEND_GAP_S = 0.002
_REPLACING_GAP_DELAYS = 0.25
_TICK_JITTER_S = 0.0005
_LONGEST_SLEEP_S = 0.02


class Feed:
    def __init__(self, actor: ClientActor, remote: RemoteSession, buffer: ActionBuffer) -> None:
        self._actor = actor
        self._remote = remote
        self._buffer = buffer
        self._unsent: tuple[Moment, dict[str, Any]] | None = None  # the newest good observation
        self._offered_id: int | None = None  # of an observation that the server may still hold
        self._ticked_at = self._sent_at = self._wanted_at = -math.inf
        actor.call_at(actor.now, self._poll)

    def restart(self) -> None:
        """Forget all that was observed, and want a new chunk however many actions are left."""
        self._wanted_at, self._unsent = self._actor.now, None
        self._buffer.observed.clear()
        self._remote.errors.clear()
        self._withdraw()
        self._actor.call_at(self._actor.now, self._poll)

    def _poll(self) -> None:
        if self._remote.closed:
            return
        now, buffer = self._actor.now, self._buffer
        self._collect()
        urgent = buffer.episode.plan.observed_at < self._wanted_at
        if not urgent and (wait_s := self._quiet_s(now)) > 0:
            self._withdraw()
        else:
            if self._unsent and now >= self._next_send_at():
                self._send(*self._unsent)
            if self._offered_id and (urgent or not buffer.prefetch):
                self._remote.report(hungry=True)  # whatever credit the server knows of is void
            wait_s = max(self._until_next_poll_s(now), self._next_send_at() - now)
        self._remote.waiters.add(self._poll)
        self._actor.call_at(now + min(wait_s, _LONGEST_SLEEP_S), self._poll)

    def _collect(self) -> None:
        """Check every observation, also those that a newer one replaces."""
        observed = self._buffer.observed
        for _ in range(len(observed)):
            episode, step, self._ticked_at, frozen = observed.popleft()
            try:
                self._unsent = Moment(episode, step, self._ticked_at), thaw(frozen)
            except Error as error:
                self._refuse(step, error)

    def _send(self, moment: Moment, observation: dict[str, Any]) -> None:
        remote, buffer = self._remote, self._buffer
        self._unsent, self._sent_at = None, self._actor.now
        if self._offered_id and not remote.is_sent(self._offered_id):
            self._withdraw()  # the worker may be gone, and the next must not get a stale input
        delay = math.ceil(buffer.delay_s / buffer.period_s)
        control = {"episode": moment.episode.number, "step": moment.step, "delay": delay}
        try:
            value = pack({**observation, "control": control}, borrow_read_only=True)
            self._offered_id = remote.submit("once", value)
        except Error as error:
            self._refuse(moment.step, error)
        else:
            buffer.expect(self._offered_id, moment)

    def _refuse(self, step: int, error: Error) -> None:
        self._remote.errors.append(Error(error.code, f"at step {step}, {error.message}"))
        self._remote.waiters.wake()

    def _withdraw(self) -> None:
        """An observation that arrived during a step would be stale by the next one."""
        if self._offered_id:
            self._offered_id = None
            self._remote.submit("pause")

    def _quiet_s(self, now: float) -> float:
        """How long until the server could want an observation."""
        buffer = self._buffer
        if not buffer.prefetch:
            return buffer.left_s(now)
        return buffer.credit_s(now) - _SERVER_RESERVE_CHUNKS * buffer.chunk_s - buffer.delay_s

    def _next_send_at(self) -> float:
        """Replace an observation less often as answers get slower.

        Else a busy server would get more of them for being late, and so grow later still.
        """
        gap_s = _REPLACING_GAP_DELAYS * self._buffer.delay_s if self._offered_id else 0.0
        return self._sent_at + max(_LEAST_SEND_GAP_S, gap_s)

    def _until_next_poll_s(self, now: float) -> float:
        """Poll just after the next tick is due, and less often the longer it stays away."""
        wait_s = self._ticked_at + self._buffer.period_s + _TICK_JITTER_S - now
        return wait_s if wait_s > 0 else _TICK_JITTER_S - wait_s / 4
