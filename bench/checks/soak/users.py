"""Clients that check every byte of every chunk."""

import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from tempoact.bench.checks.soak.model import INPUT_BYTES, OUTPUT_BYTES, STATE_BYTES, advance, noise
from tempoact.errors import Error
from tempoact.sdk.blocking import Client, Session, connect
from tempoact.sdk.results import Chunk

PATIENCE_S = 60.0
_MOVE_MAY_FAIL = ("handoff_failed", "unknown_worker")  # its target is killed now and then


class SoakFailure(Exception):
    pass


@dataclass
class Checked:
    """A session, and what its state must be."""

    session: Session
    seed: int
    digest: int
    next_index: int = 0
    sent: dict[int, int] = field(default_factory=dict)  # each streamed image's key, by input id

    @classmethod
    def open(cls, client: Client, seed: int) -> "Checked":
        return cls(client.open(seed=seed, delivery="lossless"), seed, seed)

    def step(self, key: int) -> Chunk:
        chunk = self.session.step(noise(key, INPUT_BYTES))
        self._check(chunk, key)
        return chunk

    def stream(self, key: int, chunks: int) -> None:
        """The session goes on streaming, so it can take no more steps."""
        self.sent[self.session.send(noise(key, INPUT_BYTES))] = key
        expected_index = self.next_index + chunks
        for chunk in islice(self.session.chunks(timeout=PATIENCE_S), chunks):
            self._check(chunk, self.sent[chunk.input_id])
        if self.next_index != expected_index:
            raise SoakFailure(f"session {self.session.id} ended: {self.session.close_reason}")

    def _check(self, chunk: Chunk, key: int) -> None:
        self.digest = advance(self.digest, noise(self.seed, STATE_BYTES), noise(key, INPUT_BYTES))
        right = np.array_equal(chunk.data["pixels"][0], noise(self.digest, OUTPUT_BYTES))
        if not right or chunk.index != self.next_index:
            raise SoakFailure(f"chunk {self.next_index} of session {self.session.id} is wrong")
        self.next_index += 1


def visit(address: str, chance: random.Random) -> Counter[str]:
    """Connect, step, move, fork, save, restore, stream and leave. Return what was checked."""
    with connect(address, timeout=PATIENCE_S) as client, tempfile.TemporaryDirectory() as folder:
        first = Checked.open(client, chance.getrandbits(32))
        for _ in range(steps := chance.randint(1, 8)):
            first.step(chance.getrandbits(32))
        try:
            client.migrate(first.session.id, chance.choice(client.status()["workers"])["id"])
        except Error as error:
            if error.code not in _MOVE_MAY_FAIL:
                raise
        first.session.save(path := Path(folder, "saved"))
        for copy in (first.session.fork(), client.restore(path)):
            replace(first, session=copy).step(chance.getrandbits(32))
            copy.close()
        for _ in range(3):
            first.stream(chance.getrandbits(32), chunks=2)
    return Counter(sessions=3, chunks=steps + 2 + 3 * 2)


def watch(address: str) -> None:
    """A viewer that never leaves. It prints that it is watching, and any failure."""
    try:
        viewer = Checked.open(connect(address, timeout=PATIENCE_S), random.getrandbits(32))
        viewer.stream(0, chunks=1)
        print("watching", flush=True)
        while True:
            viewer.stream(random.getrandbits(32), chunks=4)
    except (Error, SoakFailure) as error:
        print(error, flush=True)
