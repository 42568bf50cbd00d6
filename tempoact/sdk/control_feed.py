"""The actor that carries a control loop's observations to the server.

It runs on the client's I/O thread and fetches each observation by a timer. For a tick to send it,
or even to wake this thread, would take a system call, which gives up the GIL in mid-tick.
"""

import math
from typing import Any

from tempoact.actors.actor import Actor, Outbox, Retire, Wake
from tempoact.errors import Error
from tempoact.sdk.control_plan import ActionBuffer, Moment
from tempoact.sdk.remote import RemoteSession
from tempoact.transport.codec import Message
from tempoact.transport.payload import pack

_SERVER_RESERVE_CHUNKS = 0.25  # the most by which a server brings a deadline forward
_LEAST_SEND_GAP_S = 0.002
_TICK_JITTER_S = 0.0005
_IDLE_POLL_S = 0.02


class Feed(Actor):
    def __init__(self, out: Outbox, remote: RemoteSession, buffer: ActionBuffer) -> None:
        self.out = out  # the client's own, to which the session also writes
        self.address = f"feed {remote.id}"
        self._remote = remote
        self._buffer = buffer
        self._sent: Moment | None = None
        self._sent_at = -math.inf
        self._wanted_at = -math.inf
        self._offered_id: int | None = None  # of an observation that the server may still hold

    def start_afresh(self, now: float) -> None:
        """Ask for a chunk made from a new observation, however many actions are left."""
        self._wanted_at = now
        self._withdraw()
        self._wake()

    def receive(self, message: Message, sender: str) -> None:
        if self._remote.closed:
            self.out.effects.append(Retire())
            return
        self._remote.watchers.add(self._wake)
        now = self.out.now
        if not self._is_urgent and (quiet_s := self._quiet_s(now)) > 0:
            self._withdraw()
            self.out.wake_at(now + quiet_s)
            return
        newest = self._buffer.newest
        if newest and newest[0] is not self._sent and now >= self._sent_at + _LEAST_SEND_GAP_S:
            self._send(*newest)
        if self._offered_id and (self._is_urgent or not self._buffer.prefetch):
            self._remote.report(hungry=True)  # whatever credit the server knows of is void
        self.out.wake_at(max(self._next_look_at(now), self._sent_at + _LEAST_SEND_GAP_S))

    def _wake(self) -> None:
        self.out.send(self.address, Wake())

    def _send(self, moment: Moment, observation: dict[str, Any]) -> None:
        remote, buffer = self._remote, self._buffer
        self._sent, self._sent_at = moment, self.out.now
        if self._offered_id and not remote.is_sent(self._offered_id):
            self._withdraw()  # the worker may be gone, and its successor should not get old news
        delay = math.ceil(buffer.delay_s / buffer.period_s - 1e-9)
        control = {"episode": moment.episode.number, "step": moment.step, "delay": delay}
        try:
            value = pack({**observation, "control": control})
            self._offered_id = remote.submit("once", value)
        except Error as error:
            remote.errors.append(error)
            return
        buffer.expect(self._offered_id, moment)

    @property
    def _is_urgent(self) -> bool:
        return self._buffer.episode.plan.observed_at < self._wanted_at

    def _quiet_s(self, now: float) -> float:
        """How long until the server could want an observation."""
        buffer = self._buffer
        if not buffer.prefetch:
            return buffer.left_s(now)
        return buffer.credit_s(now) - _SERVER_RESERVE_CHUNKS * buffer.chunk_s - buffer.delay_s

    def _withdraw(self) -> None:
        """An observation that arrived during a step would be stale by the next one."""
        if self._offered_id:
            self._offered_id = None
            self._remote.submit("pause")

    def _next_look_at(self, now: float) -> float:
        """Just after the next tick is due, and then less often the longer it stays away."""
        ticked_at = self._sent.at if self._sent else -math.inf
        due_at = ticked_at + self._buffer.period_s + _TICK_JITTER_S
        wait_s = due_at - now if due_at > now else _TICK_JITTER_S + (now - due_at) / 4
        return now + min(wait_s, _IDLE_POLL_S)
