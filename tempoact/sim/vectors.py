"""A chaos run with vectors and seeded forks, whose users know what every row must come to."""

import math
import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from tempoact.actors.actor import HUB
from tempoact.actors.messages import client
from tempoact.actors.node import HangUp
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.collector import without_collector
from tempoact.kernels.model import Tree
from tempoact.sdk import arguments, operations, saves, vectors
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.operations import Operation, Undo, Wait
from tempoact.sdk.remote import RemoteSession
from tempoact.sim.cluster import Cluster, Spend, invoke
from tempoact.sim.hash_chain import (
    ENDS,
    FORMS,
    INVALID,
    TRIGGER_OF,
    HashChain,
    RecordingHashChain,
    advance,
)
from tempoact.sim.monitor import leftovers
from tempoact.sim.scenario import _PROFILE, FAULTS_S, HEALING_S
from tempoact.sim.world import Network, World
from tempoact.transport.wire.payload import pack

_WORKERS = ("w0", "w1", "w2")
_FAULTS = ("kill", "kill", "cut worker", "stop", "cut client", "redial", "kill hub")
_FAILING = (INVALID, *(TRIGGER_OF[each, "raise"] for each in ("step", "batch_key", "commit")))
_FATAL = TRIGGER_OF["step", "crash"]
_RESEED = (0, 0)  # as if it were a step's form


class _Rows(HashChain):
    """It has slots, as a model with an arena has, and rows of two batch keys."""

    held = 0
    slots = max_batch = 0
    complaints: list[str]

    def reserve(self, slots: int) -> None:
        self.slots = slots

    def open(self, init: Tree, seed: int) -> Tree:
        return self._take(super().open(init, seed) | {"kind": seed % 2})

    def restore(self, exported: Tree) -> Tree:
        return self._take(super().restore(exported))

    def close(self, state: Tree) -> None:
        self.held -= 1
        super().close(state)

    def reseed(self, state: Tree, seed: int) -> Tree:
        state["digest"][0] = advance(int(state["digest"][0]), [seed], _RESEED)  # so twice shows
        return state

    def batch_key(self, state: Tree) -> Any:
        return super().batch_key(state), state["kind"]

    def step(self, states: list[Tree], inputs: list[Tree], form: Any = FORMS[0]) -> Any:
        if len(states) > self.max_batch or len({state["kind"] for state in states}) > 1:
            self.complaints.append("a batch is too large, or mixes keys")
        return super().step(states, inputs, form)

    def _take(self, state: Tree) -> Tree:
        self.held += 1
        if self.held > self.slots:
            self.complaints.append("a worker is over its slots")
        return state


class _RecordingRows(_Rows, RecordingHashChain):
    pass


@dataclass
class _Row:
    digest: int | None  # None once it has lost its state
    has_ended: bool = False
    resets: int = 0


@dataclass
class _Played:
    """A vector, or a plain session as its one row."""

    remote: RemoteSession
    rows: list[_Row]
    seed: int
    has_fatal_input: bool = False


class _WentBack(Exception):
    """As its model's recovery allows, and as the client was told."""


class _User(ClientActor):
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
                played = _Played(remote, [_Row(seed + row) for row in range(rows or 1)], seed)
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
        try:
            return (yield from operation)
        except Error as error:
            is_usual = error.code not in ("bad_input", "bad_message", "bad_snapshot", "model_error")
            assert is_usual or (error.code == "model_error" and self._run.may_poison), error
            return None

    def _play(self, played: _Played) -> Operation[None]:
        acts = [self._fork, self._restore, self._reopen, self._migrate, self._rest]
        acts += [self._reset, self._copy] * 2 if played.remote.spec.rows else []
        while self._run.is_busy:
            if self._chance.random() < 0.5:
                yield from self._chance.choice(acts)(played)
            yield from self._step(played)

    # Inputs.

    def _step(self, played: _Played) -> Operation[None]:
        chance, remote, rows = self._chance, played.remote, played.rows
        values = [chance.randrange(1, 1000) for _ in rows]
        if not remote.spec.rows:
            chunk = yield from operations.step(remote, pack({"value": values[0]}), None)
            self._check_reset(played, chunk.reset)
            self._check_row(rows[0], values[0], chunk.data["before"], chunk.data["digest"])
            return
        if chance.random() < 0.25:
            values[chance.randrange(len(rows))] = chance.choice(self._run.unusual_inputs)
            played.has_fatal_input |= _FATAL in values
        fails = [
            row.digest is None or (value in _FAILING and not row.has_ended)
            for row, value in zip(rows, values, strict=True)
        ]
        try:
            made = yield from vectors.step(self, remote, vectors.pack_step({"value": values}))
        except Error as error:
            if remote.closed or not error.message.startswith("every row failed"):
                raise
            assert all(fails) or self._run.is_flaky or self._run.may_go_back, error
            return
        self._check_reset(played, made.reset)
        for at, (row, value) in enumerate(zip(rows, values, strict=True)):
            if failure := made.errors.get(at):
                assert fails[at] or self._run.is_flaky, f"an innocent row failed: {failure}"
                self._note_failure(row, failure)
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

    def _check_reset(self, played: _Played, reset: str | None) -> None:
        if reset and self._run.may_go_back:
            raise _WentBack
        is_rebuilt = self._run.recovery == "rebuild" and not played.remote.spec.rows
        assert reset is None or is_rebuilt, f"an exact state came back as {reset}"

    def _note_failure(self, row: _Row, failure: Error) -> None:
        self._run.counts["rows that failed"] += 1
        if "it has lost its state" in failure.message:
            assert self._run.is_flaky, f"a row lost its state for no cause: {failure}"
            row.digest, row.has_ended = None, False

    def _choose_rows(self, played: _Played) -> tuple[list[int], list[int] | None]:
        chance, count = self._chance, len(played.rows)
        chosen = chance.sample(range(count), chance.randint(1, count))
        return chosen, chance.choice((None, [chance.randrange(1000) for _ in chosen]))

    def _reset(self, played: _Played) -> Operation[None]:
        (chosen, seeds), count = self._choose_rows(played), len(played.rows)
        made = yield from vectors.change(played.remote, vectors.pack_reset(count, chosen, seeds))
        self._check_reset(played, made.reset)
        for position, at in enumerate(chosen):
            row = played.rows[at]
            row.resets += seeds is None
            row.digest = seeds[position] if seeds else played.seed + row.resets * count + at
            row.has_ended = False
        for at, failure in made.errors.items():
            self._note_failure(played.rows[at], failure)

    def _copy(self, played: _Played) -> Operation[None]:
        (chosen, seeds), before = self._choose_rows(played), deepcopy(played.rows)
        sources = self._chance.choices(range(len(before)), k=len(chosen))
        copying = vectors.pack_copy(len(before), sources, chosen, seeds)
        try:
            made = yield from vectors.change(played.remote, copying)
        except Error as error:
            if played.remote.closed or not self._run.is_flaky:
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
            self._note_failure(played.rows[at], failure)

    # Copies of a whole session, which then take its place.

    def _fork(self, played: _Played) -> Operation[None]:
        seed = self._chance.choice((None, self._chance.randrange(1000)))
        forking = operations.fork(self, played.remote, None, self._new_name(), seed)
        if (yield from self._switch(played, forking, "forks")) and seed is not None:
            played.seed = seed
            for at, row in enumerate(played.rows):
                _reseed(row, seed + at)
                row.resets = 0

    def _restore(self, played: _Played) -> Operation[None]:
        if saved := (yield from self._attempt(operations.save(self, played.remote, None, False))):
            file, options = saves.decode(saves.encode(saved)), {"name": self._new_name()}
            restoring = operations.restore(self, file, options, is_vector=file.fields["rows"] > 0)
            yield from self._switch(played, restoring, "restores")

    def _reopen(self, played: _Played) -> Operation[None]:
        if name := played.remote.spec.name:
            yield from operations.close_session(self, played.remote)
            spec = partial(arguments.new_spec, rows=played.remote.spec.rows, name=name)
            while not (
                yield from self._switch(played, operations.open_session(self, spec()), "reopenings")
            ):
                yield from self._sleep(0.3)
            assert played.remote.is_resumed, "a name was forgotten"

    def _switch(self, played: _Played, opening: Operation[Any], what: str) -> Operation[bool]:
        if remote := (yield from self._attempt(opening)):
            self.close(played.remote)
            played.remote = remote
            self._run.counts[f"vectors' {what}"] += 1
        return remote is not None

    def _migrate(self, played: _Played) -> Operation[None]:
        """It does not wait, so that the next step meets the move."""
        yield from operations.greet(self)
        worker = self._chance.choice(_WORKERS)
        self.ask(lambda number: client.Migrate(number, played.remote.id, worker))

    def _rest(self, played: _Played) -> Operation[None]:
        yield from self._sleep(self._chance.uniform(0, 1.5))


def _reseed(row: _Row, seed: int) -> None:
    row.digest = None if row.digest is None else advance(row.digest, [seed], _RESEED)


class VectorScenario:
    """A time of faults, then calm, in which everything must be answered and then freed."""

    def __init__(self, seed: int) -> None:
        chance = self.chance = random.Random(f"vectors {seed}")
        self.counts = Counter[str]()
        self.is_busy = True
        self.recovery: Any = chance.choice(("replay",) * 5 + ("rebuild", "snapshot", "reopen"))
        self.may_go_back = self.recovery in ("snapshot", "reopen")
        self.is_flaky = chance.random() < 0.25
        self.unusual_inputs = [ENDS, *_FAILING, *[_FATAL] * (chance.random() < 0.1)]
        self._faults = chance.choices(_FAULTS, k=chance.randrange(6))
        self._has_records = self.recovery == "rebuild" or chance.random() < 0.4
        self._steps_in_place = chance.choice((True, None, False))
        self._complaints: list[str] = []
        self._config = Config(
            model="HashChain",
            workers=len(_WORKERS),
            max_batch=chance.choice((1, 2, 4)),
            slots=chance.choice((10, 40)),
            suspend_after_s=chance.choice((None, 0.3)),
            snapshot_every_chunks=chance.choice((2, 16)),
            buffer_chunks=chance.choice((1, 4)),
            lease_s=6,
            worker_timeout_s=1.5,
            step_timeout_s=1,
            transfer_timeout_s=2,
            recovery_timeout_s=20,
        )
        world = self.world = World(seed, encode=chance.random() < 0.1)
        world.network = Network(0.001, chance.choice((0, 0.01)), chance.choice((0, 0.02)))
        self.cluster = Cluster(world, self._config, _PROFILE, self._make_model)
        self.cluster.repeats = chance.choice((True, True, None))
        self.cluster.channels.enabled = chance.random() < 0.5
        self._users = [_User(self), _User(self)]
        self._clients = [self.cluster.add_client(user) for user in self._users]

    @property
    def may_poison(self) -> bool:
        """Two deaths in one call end even an innocent session."""
        deaths = sum(self._faults.count(each) for each in ("kill", "cut worker", "stop"))
        return self.is_flaky or deaths + 2 * (_FATAL in self.unusual_inputs) >= 2

    def run(self) -> Counter[str]:
        """Return counts of what happened. A broken promise raises AssertionError."""
        world, cluster = self.world, self.cluster
        with without_collector():
            for at in (0, 0, 1):
                invoke(self._clients[at], self._users[at].start)
            for fault in self._faults:
                world.at(self.chance.uniform(1, FAULTS_S), partial(self._strike, fault))
            world.run(FAULTS_S)
            self.is_busy, world.network.loss = False, 0
            world.run_until(lambda: not self._left_over(), HEALING_S, 0.1)
            assert not self._left_over(), f"left over: {self._left_over()}"
        assert not self._complaints, self._complaints[0]
        counters = cluster.director.pools.counters
        assert not counters["internal_errors"], "the hub met an internal error"
        kept = ("handoffs", "recoveries", "suspensions", "adopted")
        return self.counts + Counter({f"vectors' {name}": counters[name] for name in kept})

    def judge_end(self, played: _Played, error: Error) -> None:
        closed, is_named = played.remote.closed, played.remote.spec.name is not None
        if closed is None:
            assert self.is_flaky and not played.remote.spec.rows, f"a call failed: {error}"
        elif closed.reason == "poisoned":
            assert played.has_fatal_input or self.may_poison, closed
        else:
            has_no_room = "no worker had room" in closed.message and self._config.slots == 10
            assert closed.reason == "lost" and not is_named, closed
            assert has_no_room or "kill hub" in self._faults, closed
        self.counts[f"vectors {closed.reason if closed else 'given up'}"] += 1

    def _make_model(self, spend: Spend) -> _Rows:
        kind = _RecordingRows if self._has_records else _Rows
        model = kind(self.chance, spend, lambda: 0.002 * (self.is_flaky and self.is_busy))
        model.recovery, model.steps_in_place = self.recovery, self._steps_in_place
        model.max_batch, model.complaints = self._config.max_batch, self._complaints
        model.reserve(self._config.slots or 0)
        return model

    def _strike(self, fault: str) -> None:
        chance, world, cluster = self.chance, self.world, self.cluster
        worker, process = chance.choice([*cluster.workers.values()]), chance.choice(self._clients)
        if fault == "kill":
            worker.kill()
        elif fault == "stop":
            worker.process.freeze(chance.uniform(0.1, 3))
        elif fault == "redial":
            process.later(world.now, lambda: process.node.tell(HUB, HangUp("it was dropped")))
        elif fault != "kill hub":
            name = (worker.process if fault == "cut worker" else process).name
            world.cut.add(name)
            world.at(world.now + chance.uniform(0.1, 2), partial(world.cut.discard, name))
        elif cluster.hub.alive:
            cluster.kill_hub()
            world.at(world.now + chance.uniform(0.05, 1), cluster.start_hub)

    def _left_over(self) -> list[object]:
        left: list[object] = [[*user.sessions] for user in self._users if user.tasks]
        for pool in (
            each for director in self.cluster.directors for each in director.pools.values()
        ):
            workers = pool.registry.workers.values()
            left += [x.id for x in workers if x.claimed_rows or pool.loads.totals(x).more_rows]
        for worker in (each for each in self.cluster.workers.values() if each.process.alive):
            assert isinstance(worker.model, _Rows)
            left += [f"{worker.id} has {worker.model.held} states"] * bool(worker.model.held)
        return left or leftovers(self.cluster)
