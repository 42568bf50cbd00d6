"""Virtual time, processes that can crash or freeze, and the network between them."""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from tempoact.actors.messages import local, store
from tempoact.actors.node import Dialler, Listener
from tempoact.transport.wire import codec
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Message, Packet, Unreadable

Event = Callable[[], object]
# A decoded state may be on the device, and the store has a format of its own.
_UNSENDABLE = (local.Staged, store.Ask, store.Answer)


class Crash(BaseException):
    """Raised by a simulated model to kill its worker, or to stop its thread for good."""

    def __init__(self, *, hangs: bool = False) -> None:
        self.hangs = hangs


@dataclass
class Network:
    delay_s: float = 0.0002
    jitter_s: float = 0.0  # the mean of an exponential extra delay
    loss: float = 0.0


class Echo:
    """What a worker's heartbeat does: it greets the hub, and then sends back whatever comes."""

    def __init__(self, greeting: Packet) -> None:
        self.outgoing = [(b"", greeting)]
        self.tick_phase_s = 0.0
        self.transcode: Callable[[Message], Message] | None = None

    def receive(self, route: bytes, key: str | None, packet: Packet, now: float) -> None:
        self.outgoing.append((b"", packet))

    def advance(self, now: float) -> float:
        return math.inf


Machine = TypeVar("Machine", Listener, Dialler, Echo)


class World:
    """Everything that happens follows from the seed."""

    def __init__(self, seed: int, *, encode: bool = False) -> None:
        self.now = 0.0
        self.random = random.Random(seed)
        self.network = Network()
        self.encode = encode
        self.hubs: dict[int, Process[Listener]] = {}  # by address
        self.processes: dict[bytes, Process[Any]] = {}
        self.cut: set[bytes] = set()  # processes whose packets are lost, both ways
        # Called with the sender of each message of these types, whether or not it arrives.
        self.taps: dict[type, Callable[[Process[Any], Any], None]] = {}
        self._events: list[tuple[float, int, Event]] = []
        self._order = count()
        self._last_arrival: dict[tuple[bytes, bytes], float] = {}

    @property
    def last_event_at(self) -> float:
        return max(self._events)[0] if self._events else self.now

    def at(self, time: float, event: Event) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def run(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            time, _, event = heapq.heappop(events)
            self.now = max(self.now, time)
            event()
        self.now = until

    def run_until(
        self, condition: Callable[[], object], within_s: float, every_s: float = 0.01
    ) -> bool:
        deadline = self.now + within_s
        while not condition() and self.now < deadline:
            self.run(self.now + every_s)
        return bool(condition())

    def process_of(self, pid: int) -> "Process[Any]":
        return list(self.processes.values())[pid]

    def new_token(self) -> bytes:
        return self.random.randbytes(LINK_TOKEN_BYTES)

    def transmit(self, source: "Process[Any]", route: bytes, packet: Packet) -> None:
        """Like TCP under ZeroMQ, this delays and loses packets but never reorders them."""
        if tap := self.taps.get(type(packet.message)):
            tap(source, packet.message)
        target = self.processes.get(route) if route else self.hubs.get(source.address)
        network = self.network
        if target is None or source.name in self.cut or target.name in self.cut:
            return
        if network.loss and self.random.random() < network.loss:
            return
        extra_s = self.random.expovariate(1 / network.jitter_s) if network.jitter_s else 0
        path = (source.name, target.name)
        arrival = max(self.now + network.delay_s + extra_s, self._last_arrival.get(path, 0))
        self._last_arrival[path] = arrival
        if self.encode:
            packet = replace(packet, message=transcode(packet.message))
        target.later(arrival, lambda: target.node.receive(source.name, None, packet, self.now))


class Process(Generic[Machine]):
    """A node, and the turns that it takes."""

    def __init__(self, world: World, name: str, its_node: Machine) -> None:
        self.world = world
        self.name = f"{name}/{len(world.processes)}".encode()
        self.node: Machine = its_node
        self.alive = True
        self.address = 0  # that it listens at, or dials
        self.after_turn: Callable[[], None] | None = None
        self.on_crash: Callable[[Crash], None] | None = None
        self._frozen: list[Event] | None = None
        self._wake_at = math.inf
        world.processes[self.name] = self
        its_node.tick_phase_s = 5 * len(world.processes) % 16 / 64  # exact, so no tick repeats
        if world.encode:
            its_node.transcode = transcode
        self.later(world.now, lambda: None)

    @property
    def is_reachable(self) -> bool:
        return self.alive and self._frozen is None and self.name not in self.world.cut

    def later(self, time: float, event: Event) -> None:
        """Run `event` in this process, and then give the node a turn."""
        self.world.at(time, lambda: self._happen(event))

    def freeze(self, duration_s: float) -> None:
        """As SIGSTOP and SIGCONT would."""
        if self._frozen is None:
            self._frozen = []
            self.world.at(self.world.now + duration_s, self._thaw)

    def _wake(self) -> None:
        if self._wake_at <= self.world.now:  # or else an earlier turn has put it off
            self._happen(lambda: None)

    def _thaw(self) -> None:
        missed, self._frozen = self._frozen or [], None
        for event in missed:
            self._happen(event)

    def _happen(self, event: Event) -> None:
        if self._frozen is not None:
            self._frozen.append(event)
        elif self.alive:
            event()
            try:
                if self.alive:
                    self._turn()
            except Crash as crash:
                assert self.on_crash is not None
                self.on_crash(crash)

    def _turn(self) -> None:
        world, its_node = self.world, self.node
        wake_at = its_node.advance(world.now)
        if its_node.outgoing:
            outgoing, its_node.outgoing = its_node.outgoing, []
            for route, packet in outgoing:
                world.transmit(self, route, packet)
        if wake_at < self._wake_at or self._wake_at <= world.now:
            self._wake_at = wake_at
            world.at(wake_at, self._wake)
        if self.after_turn:
            self.after_turn()


def transcode(message: Message) -> Message:
    if isinstance(message, _UNSENDABLE) or getattr(message, "work", None) == "restore":
        return message
    copy = codec.transcode(message)
    assert not isinstance(copy, Unreadable), copy
    return copy
