"""For chaos runs: a model whose every output can be predicted, and a user who checks each one."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tempoact.actors.actor import HUB, Wake
from tempoact.actors.messages import client
from tempoact.bench.sim.cluster import Crash, Spend
from tempoact.kernels.model import Final, Model, Tree
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession
from tempoact.transport.codec import Message
from tempoact.transport.payload import pack, unpack

_MODULUS = 2**61 - 1
# Inputs with special effects.
INVALID, RAISES, ENDS, KILLS = -1, -2, -3, -4


def advance(digest: int, value: int) -> int:
    return (digest * 1_000_003 + value) % _MODULUS


class HashChain(Model):
    """Its state is a digest of the seed and of every input, so that no slip goes unseen."""

    rate = 8
    chunk_items = 4

    def __init__(self, chance: random.Random, spend: Spend, mishap_rate: Callable[[], float]):
        self._chance = chance
        self._spend = spend
        self._mishap_rate = mishap_rate

    def open(self, init: Tree, seed: int) -> Tree:
        self._spend(0.005)
        return {"digest": np.array([seed]), "next": np.array([0])}

    def check_input(self, value: Tree) -> None:
        if value == INVALID:
            raise ValueError("invalid")

    def step(self, states: list[Tree], inputs: list[Tree]) -> Sequence[tuple[Tree, dict[str, Any]]]:
        hangs = self._chance.random() < self._mishap_rate()
        self._spend(1e6 if hangs else self._chance.uniform(0.01, 0.02) * (1 + len(states)))
        if KILLS in inputs:
            raise Crash
        results = []
        for state, value in zip(states, inputs, strict=True):
            if value == RAISES:
                raise RuntimeError("the model raised")
            state["next"][0] = digest = advance(int(state["digest"][0]), value)
            results.append((state, Final(digest=digest) if value == ENDS else {"digest": digest}))
        return results

    def commit(self, states: list[Tree]) -> None:
        self._spend(0.003)
        for state in states:
            state["digest"][0] = state["next"][0]
            if self._chance.random() < self._mishap_rate():
                state["digest"][0] = 0
                raise RuntimeError("the commit failed half way")


@dataclass(eq=False)
class Witness:
    """What the user knows of one session."""

    remote: RemoteSession
    digests: dict[int, int] | None  # the state before each chunk; None for a fork that is opening
    parent: "Witness | None" = None
    sent: dict[int, int] = field(default_factory=dict)  # inputs' values, by id
    steps: set[int] = field(default_factory=set)
    answered: set[int] = field(default_factory=set)
    last_applied: int = 0
    epoch: int = 0


class User(ClientActor):
    """Does things at random, and asserts the promises that a client can see."""

    def __init__(self, chance: random.Random, workers: Sequence[str], *, vicious: bool) -> None:
        super().__init__()
        self.witnesses: dict[str, Witness] = {}
        self.busy = True
        self.chunks = 0
        self._chance = chance
        self._workers = workers
        self._oddities = [INVALID, RAISES, ENDS, *[KILLS] * vicious]
        self._act_at = 0.0

    @property
    def live(self) -> list[Witness]:
        return [each for each in self.witnesses.values() if not each.remote.closed]

    def wake_at(self) -> float:
        return min(super().wake_at(), self._act_at)

    def submit(self, witness: Witness, mode: client.InputMode, value: int) -> None:
        if mode != "step" or witness.remote.can_queue_step:
            input_id = witness.remote.submit(mode, pack(value))
            witness.sent[input_id] = value
            if mode == "step":
                witness.steps.add(input_id)
                witness.remote.answers[input_id] = None

    def wind_down(self) -> None:
        """Put every worker back in service, and give each session a last step to answer."""
        for worker in self._workers:
            self._ask(client.Drain(0, worker, undo=True))
        for witness in self.live:
            self.submit(witness, "pause", 0)
            self.submit(witness, "step", 1)

    def close_all(self) -> None:
        for witness in self.live:
            self.close(witness.remote)

    def receive(self, message: Message, sender: str) -> None:
        witness = self.witnesses.get(getattr(message, "session", ""))
        if witness and witness.remote.id in self.sessions:
            self._check(witness, message)
        super().receive(message, sender)
        if isinstance(message, Wake):
            if self.out.now >= self._act_at:
                self._act_at = self.out.now + self._chance.expovariate(8)
                self._consume()
                if self.busy and self.limits:
                    self._act()
            self.out.wake_at(self.wake_at())

    def _check(self, witness: Witness, message: Message) -> None:
        if isinstance(message, client.Assigned):
            assert message.epoch > witness.epoch, "an epoch did not grow"
            witness.epoch = message.epoch
            if witness.digests is None and witness.parent and witness.parent.digests:
                index = message.next_index
                witness.digests = {index: witness.parent.digests[index]}
        elif isinstance(message, client.Refused):
            assert witness.sent[message.input_id] in (INVALID, RAISES), message
            witness.answered.add(message.input_id)
        elif isinstance(message, client.Chunk) and witness.digests is not None:
            assert message.epoch == witness.epoch, "a chunk came from another epoch"
            assert message.index == max(witness.digests), "a chunk was skipped or repeated"
            expected = advance(witness.digests[message.index], witness.sent[message.input_id])
            assert unpack(message.data)["digest"] == expected, (
                "an output is not what its inputs give"
            )
            assert message.input_id not in witness.answered & witness.steps, "a step applied twice"
            assert message.input_id >= witness.last_applied, "inputs applied out of order"
            witness.digests[message.index + 1] = expected
            witness.answered.add(message.input_id)
            witness.last_applied = message.input_id
            self.chunks += 1

    def _consume(self) -> None:
        for witness in self.live:
            remote = witness.remote
            assert self.limits is not None
            assert len(remote.playback) <= self.limits.buffer_chunks + 1, "the buffer overflowed"
            if not self.busy or self._chance.random() < 0.5:
                while remote.playback.due_at <= self.out.now:
                    remote.playback.take_frame(remote.playback.due_at)
                    remote.note_taken()

    def _act(self) -> None:
        chance, live = self._chance, self.live
        if len(live) < 4 and chance.random() < 0.3:
            self._open(chance.choice(live) if live and chance.random() < 0.3 else None)
        if not live:
            return
        witness, draw = chance.choice(live), chance.random()
        value = chance.choice(self._oddities) if chance.random() < 0.04 else chance.randrange(1000)
        if draw < 0.70:
            mode: client.InputMode = chance.choice(("step", "step", "hold", "hold", "once"))
            for _ in range(chance.choice((1, 1, 1, 12))):
                self.submit(witness, mode, value)
        elif draw < 0.80:
            self.submit(witness, "pause", 0)
        elif draw < 0.83:
            self.close(witness.remote)
        elif draw < 0.95:
            self._ask(client.Migrate(0, witness.remote.id, chance.choice(self._workers)))
        elif draw < 0.97 and witness.remote.assigned:
            self._ask(client.Save(0, witness.remote.id))
        else:
            self._ask(client.Drain(0, chance.choice(self._workers), undo=chance.random() < 0.7))

    def _ask(self, request: client.Request) -> None:
        number = next(self.request_numbers)
        self.replies[number] = None
        self.out.send(HUB, replace(request, request=number))

    def _open(self, parent: Witness | None) -> None:
        chance = self._chance
        spec = client.Open(
            chance.randbytes(4).hex(),
            chance.randbytes(16),
            pack(None),
            seed=chance.randrange(1000),
            delivery=chance.choice(("latest", "lossless")),
            priority=chance.choice(("high", "normal", "normal", "bulk")),
            parent=parent.remote.id if parent else None,
        )
        digests = None if parent else {0: spec.seed}
        self.witnesses[spec.session] = Witness(self.open(spec), digests, parent)
