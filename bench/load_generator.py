"""The load generator: a client that acts out a trace, under a real or a virtual clock.

It knows nothing of workers, and tells the server nothing of the future.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tempoact.actors.messages import client
from tempoact.actors.node import LinkDown
from tempoact.bench.traces.events import Trace
from tempoact.errors import Error
from tempoact.logs import Row
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import Action, RemoteSession
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import pack

_INPUT_INTERVAL_S = (0.35, 0.65)


@dataclass(eq=False)
class _Player:
    name: str
    remote: RemoteSession
    chance: random.Random
    next_input: Action  # has a timer while the player is active
    decided: bool = False  # admitted or rejected
    gone: bool = False


class LoadGenerator(ClientActor):
    def __init__(self, trace: Trace, seed: int, *, adaptive: bool = False) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.names: dict[str, str] = {}  # the trace's name for each session id
        self.failures: list[Error] = []  # of sessions that the server ended or refused inputs of
        self.started_at = math.inf
        self._trace = trace
        self._adaptive = adaptive
        self._chance = random.Random(seed)
        self._next_event = 0
        self._players: dict[str, _Player] = {}  # by name

    @property
    def done(self) -> bool:
        return self._next_event == len(self._trace.events) and not self.sessions

    @property
    def idle_s(self) -> tuple[float, float]:
        """In the trace's time: from its last event until its next, or nothing if anyone plays."""
        events, upcoming = self._trace.events, self._next_event
        if any(each.next_input in self.timers for each in self._players.values()):
            return 0.0, 0.0
        since_s = events[upcoming - 1].t_s if upcoming else 0.0
        return since_s, events[upcoming].t_s if upcoming < len(events) else self._trace.duration_s

    def start(self, init: Any, inputs: Sequence[Any]) -> None:
        if not inputs:
            raise Error("bad_config", "the benchmark needs a model with example_inputs")
        self._init = pack(init)
        self._inputs = [pack(each) for each in inputs]
        self.started_at = self.now
        self._act()

    def receive(self, message: Message, sender: str) -> None:
        player = self._players.get(self.names.get(getattr(message, "session", ""), ""))
        if player:
            self._play(player)  # before a new chunk could push out one that has played by now
        super().receive(message, sender)
        if player:
            self._follow(player, message)
        elif isinstance(message, LinkDown):
            self.failures.append(Error("disconnected", message.cause))
            for each in self._players.values():
                self._leave(each)

    def _act(self) -> None:
        """Act out the events that are due."""
        while self._next_event < len(self._trace.events):
            t_s, name, kind = self._trace.events[self._next_event]
            if self.started_at + t_s > self.now:
                self.call_at(self.started_at + t_s, self._act)
                break
            self._next_event += 1
            if kind == "open":
                self._open(name)
            elif (player := self._players.get(name)) and not player.gone:
                self._apply(player, kind)

    def _open(self, name: str) -> None:
        session_id, token = self._chance.randbytes(8).hex(), self._chance.randbytes(16)
        seed = self._chance.getrandbits(31)
        spec = client.Open(session_id, token, self._init, seed, adaptive=self._adaptive)
        self.names[session_id] = name
        chance = random.Random(self._chance.getrandbits(64))
        player = _Player(name, self.open(spec), chance, lambda: self._send_input(player))
        self._players[name] = player
        self._log(player, "open")

    def _apply(self, player: _Player, kind: str) -> None:
        self.timers.pop(player.next_input, None)
        if kind == "activate":
            self._send_input(player)
        elif kind == "idle":
            player.remote.submit("pause")
            self._log(player, "pause")
        else:
            self._play(player)
            self._leave(player)
            self.close(player.remote)

    def _send_input(self, player: _Player) -> None:
        input_id = player.remote.submit("hold", player.chance.choice(self._inputs))
        self._log(player, "input", input=input_id)
        self.call_at(self.now + player.chance.uniform(*_INPUT_INTERVAL_S), player.next_input)

    def _play(self, player: _Player) -> None:
        """Log each frame at the time that it was due, so that our own timers add no stall."""
        playback = player.remote.playback
        while not player.gone and (due_at := playback.due_at) <= self.now:
            if playback.skip_empty():
                continue
            frame = playback.take_frame(due_at)
            t_s = due_at - self.started_at
            self.rows.append(
                {"t": t_s, "session": player.name, "event": "frame", "input": frame.input_id}
            )

    def _follow(self, player: _Player, message: Message) -> None:
        if isinstance(message, client.Refused):
            self.failures.append(Error(message.code, message.message))
        if not player.decided and isinstance(message, client.Assigned | client.Closed):
            # A session that left at once was admitted too, unless its Close found it waiting.
            refused = isinstance(message, client.Closed) and (
                message.reason == "refused" or player.remote.queued
            )
            player.decided = True
            self._log(player, "rejected" if refused else "admitted")
        if isinstance(message, client.Closed):
            if message.code not in ("at_capacity", "closed"):
                self.failures.append(Error(message.code, message.message))
            self._leave(player)
            del self._players[player.name]

    def _leave(self, player: _Player) -> None:
        if not player.gone:
            player.gone = True
            self.timers.pop(player.next_input, None)
            self._log(player, "close", dropped_chunks=player.remote.playback.dropped_chunks)

    def _log(self, player: _Player, event: str, **fields: int) -> None:
        t_s = self.now - self.started_at
        self.rows.append({"t": t_s, "session": player.name, "event": event, **fields})
