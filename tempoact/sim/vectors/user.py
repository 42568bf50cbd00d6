"""A user of vectors and seeded forks, who knows what every row must come to."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tempoact.actors.messages import client
from tempoact.actors.worker.vectors.rows import reset_origin
from tempoact.errors import Error
from tempoact.sdk import arguments, operations, saves, vectors
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.operations import Operation, Undo, Wait
from tempoact.sdk.remote import RemoteSession
from tempoact.sim.hash_chain import (
    ENDS,
    FORMS,
    INVALID,
    TRIGGER_OF,
    advance,
)
from tempoact.sim.vectors.model import RESEED
from tempoact.transport.wire.payload import pack

if TYPE_CHECKING:
    from tempoact.sim.vectors.scenario import VectorScenario

WORKERS = ("w0", "w1", "w2")
FAILING = (INVALID, *(TRIGGER_OF[each, "raise"] for each in ("step", "batch_key", "commit")))
FATAL = TRIGGER_OF["step", "crash"]


@dataclass
class _Row:
    digest: int | None  # None once it has lost its state
    has_ended: bool = False
    resets: int = 0


@dataclass
class Played:
    """A vector, or a plain session as its one row."""

    remote: RemoteSession
    rows: list[_Row]
    seed: int
    last_value: int = 0  # of a plain session's inputs


class _WentBack(Exception):
    """As its model's recovery allows, and as the client was told."""


class VectorUser(ClientActor):
    def __init__(self, scenario: "VectorScenario") -> None:
        super().__init__()
        self.tasks = 0
        self._run = scenario
        self._chance = scenario.chance

    def start(self) -> None:
        self.tasks += 1
        self._drive(self._live())

    def _drive(self, task: Operation[None]) -> None:
        wait = next((each for each in task if not isinstance(each, Undo)), None)
        if wait is None:
            self.tasks -= 1
        elif wait.until < math.inf:
            self.call_at(wait.until, partial(self._drive, task))
        else:
            wait.waiters.add(partial(self._drive, task))

    def _sleep(self, duration_s: float) -> Operation[None]:
        yield Wait(self.waiters, self.now + duration_s)

    def _live(self) -> Operation[None]:
        chance = self._chance
        while self._run.is_busy:
            rows, seed = chance.choice((0, 1, 3, 3, 7)), chance.randrange(1000)
            spec = arguments.new_spec(rows=rows, seed=seed, name=self._new_name())
            if remote := (yield from self._attempt(operations.open_session(self, spec))):
                played = Played(remote, [_Row(seed + row) for row in range(rows or 1)], seed)
                try:
                    yield from self._play(played)
                except _WentBack:
                    self._run.counts["vectors that went back"] += 1
                except Error as error:
                    self._run.judge_end(played, error)
                yield from operations.close_session(self, played.remote)
            yield from self._sleep(0.1)

    def _new_name(self) -> str | None:
        return self._chance.randbytes(8).hex() if self._chance.random() < 0.4 else None

    def _attempt(self, operation: Operation[Any]) -> Operation[Any]:
        """An open or a request may fail, which must leave other sessions as they were."""
        mishaps = self._run.mishaps
        try:
            return (yield from operation)
        except Error as error:
            assert error.code not in ("bad_input", "bad_message", "bad_snapshot"), error
            is_models = error.code == "model_error" or "PlannedError" in error.message
            is_poisoned = "while running alone" in error.message  # which the witness has judged
            assert not is_models or is_poisoned or self._run.mishaps > mishaps, error
            return None

    def _play(self, played: Played) -> Operation[None]:
        acts = [self._fork, self._restore, self._reopen, self._migrate, self._rest]
        acts += [self._reset, self._copy] * 2 if played.remote.spec.rows else []
        while self._run.is_busy:
            if self._chance.random() < 0.5:
                yield from self._chance.choice(acts)(played)
            yield from self._step(played)

    # Inputs.

    def _step(self, played: Played) -> Operation[None]:
        chance, remote, rows = self._chance, played.remote, played.rows
        values = [chance.randrange(1, 1000) for _ in rows]
        if not remote.spec.rows:
            played.last_value = values[0]
            chunk = yield from operations.step(remote, pack({"value": values[0]}), None)
            self._check_reset(played, chunk.reset)
            self._check_row(rows[0], values[0], chunk.data["before"], chunk.data["digest"])
            return
        if chance.random() < 0.25:
            values[chance.randrange(len(rows))] = chance.choice(self._run.unusual_inputs)
        fails = [
            row.digest is None or (value in FAILING and not row.has_ended)
            for row, value in zip(rows, values, strict=True)
        ]
        is_unlucky = partial(self._run.is_unlucky, played)
        try:
            made = yield from vectors.step(self, remote, vectors.pack_step({"value": values}))
        except Error as error:
            if remote.closed or not error.message.startswith("every row failed"):
                raise
            is_fair = all(x or is_unlucky(v) for x, v in zip(fails, values, strict=True))
            assert is_fair or self._run.may_go_back, error
            return
        self._check_reset(played, made.reset)
        for at, (row, value) in enumerate(zip(rows, values, strict=True)):
            if failure := made.errors.get(at):
                assert fails[at] or is_unlucky(value), f"an innocent row failed: {failure}"
                self._note_failure(played, at, failure)
            elif row.has_ended:
                assert not made.items[at], "a row that had ended was stepped"
            else:
                assert not fails[at], "a bad row got no error"
                self._check_row(row, value, made.data["before"][at], made.data["digest"][at])
            assert made.final[at] == row.has_ended

    def _check_row(self, row: _Row, value: int, before: int, digest: int) -> None:
        assert before == row.digest, "a row has another state than it should"
        row.digest, row.has_ended = advance(int(before), [value], FORMS[0]), value == ENDS
        assert digest == row.digest
        self._run.counts["rows stepped"] += 1

    def _check_reset(self, played: Played, reset: str | None) -> None:
        if reset and self._run.may_go_back:
            raise _WentBack
        is_rebuilt = self._run.recovery == "rebuild" and not played.remote.spec.rows
        assert reset is None or is_rebuilt, f"an exact state came back as {reset}"

    def _note_failure(self, played: Played, at: int, failure: Error) -> None:
        row = played.rows[at]
        self._run.counts["rows that failed"] += 1
        if "it has lost its state" in failure.message:
            is_fair = row.digest is None or self._run.is_unlucky(played)
            assert is_fair, f"a row lost its state for no cause: {failure}"
            row.digest, row.has_ended = None, False

    def _choose_rows(self, played: Played) -> tuple[list[int], list[int] | None]:
        chance, count = self._chance, len(played.rows)
        chosen = chance.sample(range(count), chance.randint(1, count))
        return chosen, chance.choice((None, [chance.randrange(1000) for _ in chosen]))

    def _reset(self, played: Played) -> Operation[None]:
        (chosen, seeds), count = self._choose_rows(played), len(played.rows)
        made = yield from vectors.change(played.remote, vectors.pack_reset(count, chosen, seeds))
        self._check_reset(played, made.reset)
        for position, at in enumerate(chosen):
            row = played.rows[at]
            row.resets += seeds is None
            fresh = reset_origin(played.seed) + row.resets * count + at
            row.digest = seeds[position] if seeds else fresh
            row.has_ended = False
        for at, failure in made.errors.items():
            self._note_failure(played, at, failure)

    def _copy(self, played: Played) -> Operation[None]:
        (chosen, seeds), before = self._choose_rows(played), deepcopy(played.rows)
        sources = self._chance.choices(range(len(before)), k=len(chosen))
        copying = vectors.pack_copy(len(before), sources, chosen, seeds)
        try:
            made = yield from vectors.change(played.remote, copying)
        except Error as error:
            is_empty = any(before[each].digest is None for each in sources)
            if played.remote.closed or not (is_empty or self._run.is_unlucky(played)):
                raise
            assert "cannot be copied" in error.message, error
            return
        self._check_reset(played, made.reset)
        for position, at in enumerate(chosen):
            row, source = played.rows[at], before[sources[position]]
            row.digest, row.has_ended = source.digest, source.has_ended
            if seeds:
                _reseed(row, seeds[position])
        for at, failure in made.errors.items():
            self._note_failure(played, at, failure)

    # Copies of a whole session, which then take its place.

    def _fork(self, played: Played) -> Operation[None]:
        seed = self._chance.choice((None, self._chance.randrange(1000)))
        forking = operations.fork(self, played.remote, None, self._new_name(), seed)
        if (yield from self._switch(played, forking, "forks")) and seed is not None:
            played.seed = seed
            for at, row in enumerate(played.rows):
                _reseed(row, seed + at)
                row.resets = 0

    def _restore(self, played: Played) -> Operation[None]:
        if saved := (yield from self._attempt(operations.save(self, played.remote, None, False))):
            file, options = saves.decode(saves.encode(saved)), {"name": self._new_name()}
            restoring = operations.restore(self, file, options, is_vector=file.fields["rows"] > 0)
            yield from self._switch(played, restoring, "restores")

    def _reopen(self, played: Played) -> Operation[None]:
        if name := played.remote.spec.name:
            yield from operations.close_session(self, played.remote)
            spec = partial(arguments.new_spec, rows=played.remote.spec.rows, name=name)
            while not (
                yield from self._switch(played, operations.open_session(self, spec()), "reopenings")
            ):
                yield from self._sleep(0.3)
            assert played.remote.is_resumed, "a name was forgotten"

    def _switch(self, played: Played, opening: Operation[Any], what: str) -> Operation[bool]:
        if remote := (yield from self._attempt(opening)):
            self.close(played.remote)
            played.remote = remote
            self._run.counts[f"vectors' {what}"] += 1
        return remote is not None

    def _migrate(self, played: Played) -> Operation[None]:
        """It does not wait, so that the next step meets the move."""
        yield from operations.greet(self)
        worker = self._chance.choice(WORKERS)
        self.ask(lambda number: client.Migrate(number, played.remote.id, worker))

    def _rest(self, played: Played) -> Operation[None]:
        yield from self._sleep(self._chance.uniform(0, 1.5))


def _reseed(row: _Row, seed: int) -> None:
    row.digest = None if row.digest is None else advance(row.digest, [seed], RESEED)
