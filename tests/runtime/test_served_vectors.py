"""Vectors and seeded forks, through the SDK and real servers."""

import asyncio
import os
import signal
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from robot_support import connected
from support import Adder, Gated, wait_for

import tempoact
from tempoact.actors.worker.vectors.rows import reset_origin


class Walk(tempoact.Model):
    """A random walk that steps in place. A push of 13 fails halfway, and one of 99 ends it."""

    rate = 100
    example_inputs = ({"push": 1}, {"push": 2})

    def __init__(self):
        self.batches = []

    def open(self, init, seed):
        if seed == 666:
            raise ValueError("that seed is unlucky")
        return {"place": np.full(2, init or 0.0), "seed": seed, "steps": 0, "kind": seed % 2}

    def reseed(self, state, seed):
        return state | {"seed": seed}

    def check_input(self, value):
        if value["push"] < 0:
            raise ValueError("a push is not negative")

    def batch_key(self, state):
        return state["kind"]

    def step(self, states, inputs):
        self.batches.append([state["kind"] for state in states])
        results = []
        for state, value in zip(states, inputs, strict=True):
            chance = np.random.default_rng([state["seed"], state["steps"]])
            state["place"] += value["push"] + chance.random(2)
            state["steps"] += 1
            if value["push"] == 13:
                raise RuntimeError("it stumbled")
            output = {"place": state["place"][None], "steps": state["steps"]}
            results.append((state, tempoact.Final(output) if value["push"] == 99 else output))
        return results


class UntriedWalk(Walk):
    example_inputs = ()


class Echo(tempoact.Model):
    """Row i returns the i-th of the outputs that the test has set."""

    chunk_items = 3
    outputs = ()

    def open(self, init, seed):
        return seed

    def step(self, states, inputs):
        return [(row, self.outputs[row]) for row in states]


@contextmanager
def refused(code, match):
    with pytest.raises(tempoact.Error, match=match) as caught:
        yield
    assert caught.value.code == code


def places(vector, pushes=1):
    chunk = vector.step({"push": np.broadcast_to(pushes, vector.rows)})
    assert not chunk.errors and chunk.reset is None
    return chunk.data["place"][:, 0].tolist()


def walk(seed, *pushes, init=None):
    """Where the model ends up with no runtime at all."""
    state = (model := Walk()).open(init, seed)
    for push in pushes:
        model.step([state], [{"push": push}])
    return state["place"].tolist()


@pytest.fixture(scope="module")
def model():
    return Walk()


@pytest.fixture(scope="module")
def client(model):
    with connected(model, max_batch=3) as client:
        yield client


def test_rows_equal_separate_sessions_through_a_handoff_and_a_kill():
    def step_both():
        pushes = chance.integers(10, size=vector.rows)
        alone = [each.step({"push": x}) for each, x in zip(sessions, pushes, strict=True)]
        assert places(vector, pushes) == [chunk.data["place"][0].tolist() for chunk in alone]

    chance, name = np.random.default_rng(0), f"{__name__}:Walk"
    with connected(name, workers=2, isolation="process", max_batch=4) as client:
        vector = client.open_vector(9, 0.5, seed=20)
        sessions = [client.open(0.5, seed=20 + row) for row in range(9)]
        step_both()
        other = next(each for each in client.status()["workers"] if each["id"] != vector.worker)
        client.migrate(vector.id, other["id"])
        step_both()
        assert vector.worker == other["id"]
        vector.reset(2, seeds=70)
        vector.copy(4, [0, 1], seeds=[80, 81])
        sessions[:3] = *(sessions[4].fork(seed=x) for x in (80, 81)), client.open(0.5, seed=70)
        step_both()
        os.kill(other["pid"], signal.SIGKILL)
        step_both()
        step_both()
        assert vector.epoch > 2 and client.status()["counters"]["recoveries"]


def test_batches_keep_to_max_batch_and_to_one_key(client, model):
    with client.open_vector(8) as vector:
        model.batches.clear()
        assert places(vector) == [walk(seed, 1) for seed in range(8)]
        assert sorted(model.batches) == [[0], [0, 0, 0], [1], [1, 1, 1]]
        assert [each["rows"] for each in client.status()["sessions"]] == [8]


def test_a_reset_row_gets_the_given_seed_or_one_that_no_row_has_had(client):
    with client.open_vector(3, 5.0, seed=10) as vector:
        places(vector)
        vector.reset([True, False, False])
        vector.reset([])
        vector.reset(np.array([2]), seeds=[2**63 + 1])
        far = 758761532  # a stored vector replays its resets, so this must never change
        expected = [
            walk(far + 3, 1, init=5.0),
            walk(11, 1, 1, init=5.0),
            walk(2**63 + 1, 1, init=5.0),
        ]
        assert places(vector) == expected
        vector.reset()
        assert places(vector) == [walk(far + each, 1, init=5.0) for each in (6, 4, 5)]


def test_neighbouring_vectors_do_not_repeat_each_others_rollouts(client):
    seen = []
    for seed in (0, 3, 6):
        with client.open_vector(3, seed=seed) as vector:
            for _ in range(3):
                seen += map(str, places(vector))
                vector.reset()
    assert len(set(seen)) == 27


def test_copies_share_no_memory_and_part_ways_only_with_seeds(client):
    with client.open_vector(4) as vector:
        places(vector)
        vector.copy([1, 0, 0], [0, 1, 2])  # a swap
        assert places(vector) == [walk(seed, 1, 1) for seed in (1, 0, 0, 3)]
        vector.copy(3, range(4), seeds=[7, 7, 8, 3])
        first, second, third, fourth = places(vector)
        assert first == second != third != fourth == walk(3, 1, 1, 1)


def test_a_fork_parts_ways_only_with_a_seed(client):
    with client.open_vector(2) as vector, client.open(seed=1) as session:
        places(vector), session.step({"push": 1})
        with vector.fork() as twin, vector.fork(seed=30) as other, session.fork(seed=31) as alone:
            assert places(twin) == places(vector) != (parted := places(other))
            assert parted[1] == alone.step({"push": 1}).data["place"][0].tolist()


def test_a_seeded_fork_of_the_past_keeps_its_seed_and_has_no_past(tmp_path):
    class Recorded(Walk):
        kept_records = (1, 4)

        def record(self, state):
            return state

        def redo(self, states, records):
            return records

    def place(session):
        return session.step({"push": 1}).data["place"][0].tolist()

    (state := Walk().open(None, 5))["place"] += walk(1, 1)
    [(_, expected)] = Walk().step([state | {"steps": 1}], [{"push": 1}])
    with connected(Recorded, store=str(tmp_path)) as client:
        session = client.open(seed=1)
        place(session), place(session)
        fork = session.fork(at=1, seed=5, name="other")
        with refused("bad_input", "no compact save"):
            fork.save(tmp_path / "compact", compact=True)
        with refused("bad_input", None):
            fork.fork(at=0)
    with connected(Recorded, store=str(tmp_path)) as client:
        assert place(client.open(name="other")) == expected["place"][0].tolist()


def test_a_wrapped_policy_takes_a_new_seed():
    def policy(batch, seed):
        return seed[:, None, None]

    with connected(tempoact.wrap(policy, 0.0, rate=10, with_seed=True)) as client:
        vector = client.open_vector(3, seed=3)
        vector.copy(0, [1, 2], seeds=[9, 3])
        first, second, third = vector.step(np.zeros(3)).data["actions"].ravel()
        assert first == third != second == client.open(seed=9).step(0.0).data["actions"].item()


def test_a_step_that_timed_out_still_applies_once():
    with connected(model := Gated()) as client:
        vector = client.open_vector(2)
        model.gate.clear()
        with refused("timeout", None):
            vector.step({"add": [1, 1]}, timeout=0.05)
        model.gate.set()
        chunk = vector.step({"add": [10, 10]})
        assert (chunk.index, chunk.data["values"][:, 0].tolist()) == (1, [11, 12])


def test_a_row_that_has_ended_rests_until_it_is_reset(client):
    with client.open_vector(2) as vector:
        last, later = (vector.step({"push": [99, 1]}) for _ in range(2))
        assert last.final.tolist() == later.final.tolist() == [True, False]
        assert (last.items.tolist(), later.items.tolist()) == ([1, 1], [0, 1])
        assert last.data["place"][0, 0].tolist() == walk(0, 99)
        assert not vector.reset(later.final, seeds=[4]).final.any()
        assert places(vector) == [walk(4, 1), walk(1, 1, 1, 1)]


@pytest.mark.parametrize("kind", [Walk, UntriedWalk])
def test_a_bad_row_gets_its_own_error_and_harms_no_other(kind):
    with connected(kind) as client:
        vector = client.open_vector(6)
        places(vector)
        chunk = vector.step({"push": [1, -1, 13, 1, 1, 1]})
        with pytest.raises(tempoact.Error, match=r"row 1: .*negative.*read `errors`"):
            _ = chunk.data
        errors = {row: (each.code, each.message) for row, each in chunk.errors.items()}
        assert errors.keys() == {1, 2} and chunk.reset is None
        assert errors[1][0] == "bad_input" and "negative" in errors[1][1]
        assert errors[2][0] == "model_error" and "stumbled" in errors[2][1]
        assert chunk.items.tolist() == [1, 0, 0, 1, 1, 1]
        with refused("bad_input", "every row failed.*negative"):
            vector.step({"push": [-1] * 6})
        assert places(vector) == [walk(row, *[1] * (3 - (row in errors))) for row in range(6)]


def test_a_retry_gets_its_input_as_it_was_sent():
    class Popping(Adder):
        example_inputs = ()

        def check_input(self, value):
            value["adds"].append(100)

        def step(self, states, inputs):
            adds = [sum(each.pop("adds", [])) for each in inputs]
            if 13 in adds:
                raise RuntimeError("unlucky")
            return [(state, {"added": add}) for state, add in zip(states, adds, strict=True)]

    with connected(Popping) as client:
        chunk = client.open_vector(3).step([{"adds": [1]}, {"adds": [13]}, {"adds": [2]}])
        assert list(chunk.errors) == [1] and chunk.data["added"].tolist() == [1, 0, 2]


def test_a_batch_key_is_that_of_the_committed_state():
    class Growing(tempoact.Model):
        def open(self, init, seed):
            return {"length": 0}

        def batch_key(self, state):
            return state["length"]

        def step(self, states, inputs):
            return [(state, {"length": states[0]["length"]}) for state in states]

        def commit(self, states):
            for state in states:
                state["length"] += 1

    with connected(Growing) as client:
        vector = client.open_vector(2)
        vector.step(None), vector.reset(1)
        assert vector.step(None).data["length"].tolist() == [1, 0]


@pytest.mark.parametrize("examples", [(), (None,)])
@pytest.mark.parametrize("make", [lambda: [0], lambda: np.zeros(1)])
def test_rows_that_open_gives_one_object_are_refused(make, examples):
    start = cache(lambda _: make())

    class Caching(tempoact.Model):
        example_inputs = examples

        def open(self, init, seed):
            return {"count": start(init) if init else make()}  # which no example shows

        def step(self, states, inputs):
            for state in states:
                state["count"][0] += 1
            return [(state, {"count": state["count"][0]}) for state in states]

    with connected(Caching) as client:
        assert client.open_vector(600).step(None).data["count"].tolist() == [1] * 600
        with refused("model_error", r"the same state\['count'\]"):
            client.open_vector(3, "level").step(None)


def test_the_limits_on_a_value_are_for_each_row():
    class Mirror(Echo):
        def step(self, states, inputs):
            return [(row, {"x": each["x"]}) for row, each in zip(states, inputs, strict=True)]

    arrays, texts = [np.full(1 + n % 2, n) for n in range(300)], [f"{n:300}" for n in range(300)]
    with connected(Mirror) as client:
        vector = client.open_vector(300)
        for value in ({"x": arrays}, [{"x": each} for each in arrays]):
            assert vector.step(value).data["x"].tolist() == [[n, n % 2 * n] for n in range(300)]
        assert vector.step({"x": texts}).data["x"] == vector.step({"x": np.array(texts)}).data["x"]
        assert vector.step({"x": texts}).data["x"] == texts
        with refused("too_large", "the rows' inputs have over"):
            vector.step({"x": ["x" * 4000] * 300})
        with refused("bad_input", r"value\['x'\] needs a first axis"):
            vector.step({"x": b"bytes"})


def test_rows_of_many_leaves_fit_in_a_save_beside_large_ones(tmp_path, monkeypatch):
    class Layered(Echo):
        def open(self, init, seed):
            return [np.full(2 if seed < 30 else 2**15, seed) for _ in range(20)]

        def step(self, states, inputs):
            return [(state, {"last": state[-1][-1]}) for state in states]

    monkeypatch.setattr("tempoact.kernels.state.snapshot.MAX_HEADER_BYTES", 20_000)
    with connected(Layered) as client:
        client.open_vector(31).save(path := tmp_path / "vector")
        assert client.restore_vector(path).step(None).data["last"].tolist() == list(range(31))


def test_a_row_that_cannot_open_is_empty_until_it_is_replaced(client):
    with client.open_vector(2) as vector:
        assert vector.reset(0, seeds=666).errors[0].code == "bad_input"
        assert vector.step({"push": [1, 1]}).errors[0].code == "lost"
        with refused("bad_input", "row 0 cannot be copied"):
            vector.copy(0, 1)
        vector.copy(1, 0)
        assert places(vector) == [walk(1, 1, 1)] * 2
    with refused("bad_input", "unlucky"):
        client.open_vector(2, seed=665)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: x.step({"push": 1}), r"value\['push'\] needs a first axis of 3.* is 1"),
        (lambda x: x.step({"push": np.ones((2, 3))}), r"has the shape \[2, 3\]"),
        (lambda x: x.step({"push": [1] * 4}), "is a list of 4"),
        (lambda x: x.reset([3]), "there is no row 3"),
        (lambda x: x.reset(-1), "there is no row -1"),
        (lambda x: x.reset([0, 0]), "more than once"),
        (lambda x: x.reset(np.array([0.0, 1, 0])), "must hold bools"),
        (lambda x: x.reset([0.5]), "whole numbers"),
        (lambda x: x.reset([True, False]), "must have 3 entries"),
        (lambda x: x.reset([0, 1], seeds=5), "2 rows need as many seeds"),
        (lambda x: x.copy([0, 1], [0, 1, 2]), "3 rows need as many sources"),
        (lambda x: x.copy(7, 0), "there is no row 7"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(client, call, complaint):
    with client.open_vector(3) as vector:
        with refused("bad_input", complaint):
            call(vector)
        assert places(vector) == [walk(seed, 1) for seed in range(3)]


@pytest.mark.parametrize("rows", [0, -1, 4097, 1.5, "2", None])
def test_a_bad_number_of_rows_is_refused(client, rows):
    with refused("bad_input", "1 to 4096 rows"):
        client.open_vector(rows)


def test_seeds_for_copies_need_reseed():
    with connected(Adder) as client:
        vector, session = client.open_vector(2), client.open()
        for call in (lambda: vector.copy(0, 1, 5), lambda: session.fork(seed=5)):
            with refused("bad_input", "Adder has no `reseed`"):
                call()
        assert vector.step({"add": [1, 1]}).data["values"][:, 0].tolist() == [1, 2]


def test_the_largest_vector_fits_in_its_messages_with_an_error_in_most_rows():
    with connected(Adder, max_batch=1) as client:
        vector = client.open_vector(4096)
        assert vector.step({"add": np.ones(4096, int)}).data["values"][-1, 0] == 4096
        chunk = vector.step([{"add": 1}, *[None] * 4095])
        assert len(chunk.errors) == 4095 and chunk.data["values"][0, 0] == 2


def test_a_saved_vector_goes_on_and_is_not_taken_for_a_session(client, tmp_path):
    with client.open_vector(3, 5.0) as vector, client.open() as session:
        vector.step({"push": [1, 99, 1]})
        vector.save(tmp_path / "vector"), session.save(tmp_path / "session")
    with client.restore_vector(tmp_path / "vector") as vector:
        assert vector.reset(0).final.tolist() == [False, True, False]
        first, _, third = places(vector)
        assert (first, third) == (walk(reset_origin(0) + 3, 1, init=5.0), walk(2, 1, 1, init=5.0))
    with refused("bad_snapshot", "a vector of 3 rows: use `restore_vector`"):
        client.restore(tmp_path / "vector")
    with refused("bad_snapshot", "a plain session: use `restore`"):
        client.restore_vector(tmp_path / "session")


def test_a_named_vector_and_a_named_seeded_fork_outlast_their_server(tmp_path):
    with connected(Walk, store=str(tmp_path)) as client:
        vector = client.open_vector(2, name="herd")
        places(vector)
        vector.reset(1, seeds=9)
        vector.fork(seed=40, name="stray")
        parted = places(vector.fork(seed=40))
    with connected(Walk, store=str(tmp_path)) as client:
        for call in (lambda: client.open(name="herd"), lambda: client.open_vector(3, name="herd")):
            with refused("bad_input", "'herd' is a vector of 2 rows"):
                call()
        vector = client.open_vector(2, name="herd")
        assert vector.resumed and places(vector) == [walk(0, 1, 1), walk(9, 1)]
        assert places(client.open_vector(2, name="stray")) == parted


def test_a_vector_must_fit_in_slots_and_in_memory():
    class Large(Adder):
        def open(self, init, seed):
            opened.append(seed)
            return super().open(init, seed) | {"pad": np.zeros(2**20, np.uint8)}

    opened = []
    with connected(Adder, slots=4) as client:
        with refused("at_capacity", "5 rows .* the most is 4"):
            client.open_vector(5)
        with client.open_vector(3), refused("at_capacity", None):
            client.open_vector(2)
        client.open_vector(4)
    with connected(Large, memory_bytes=16 * 2**20) as client:
        with refused("at_capacity", "no worker has room for 64 states"):
            client.open_vector(64)
        assert opened == [0]
        client.open_vector(8)
        with refused("at_capacity", None):
            client.open_vector(8)


def test_closing_a_vector_closes_each_row():
    class Counted(Walk):
        held = 0

        def open(self, init, seed):
            return self.restore(super().open(init, seed))

        def restore(self, exported):
            self.held += 1
            return exported

        def close(self, state):
            self.held -= 1

    with connected(model := Counted()) as client:
        with client.open_vector(5) as vector:
            vector.copy(0, [1, 2]), vector.reset([3])
            assert model.held == 5
        wait_for(lambda: model.held == 0)


@pytest.mark.parametrize("max_batch", [1, 2])
def test_unlike_outputs_keep_their_values(max_batch):
    import torch  # here, because worker processes import this module for its model

    def column(*values):
        model.outputs = [{"x": each} if each is not ... else {} for each in values]
        chunk = vector.step(None)
        assert not chunk.errors
        return chunk.data["x"].tolist() if type(chunk.data["x"]) is np.ndarray else chunk.data["x"]

    with connected(model := Echo(), max_batch=max_batch) as client:
        vector, large = client.open_vector(2), 2**60 + 1
        for values in (("a", None), (1, 2.5), (large, 0.5), (2**64 - 1, -1), ([1], [2, 3])):
            assert column(*values) == list(values)
        assert column(np.ones(1), np.ones(3)) == [[1, 0, 0], [1, 1, 1]]
        assert column(..., 4) == [0, 4]
        assert column(torch.ones(1).bfloat16(), torch.zeros(1).bfloat16()) == [[1], [0]]
        for convert in (np.array, torch.tensor):
            assert [
                x[0].item() for x in map(np.array, column(convert([large]), convert([0.5])))
            ] == [large, 0.5]
        assert column({"y": 1}, {"y": 2})["y"].tolist() == [1, 2]
        model.outputs = [{"x": object()}, {"x": 1}]
        assert list(vector.step(None).errors) == [0]


def test_the_asyncio_form(tmp_path):
    async def run(address):
        async with tempoact.connect_async(address) as other, await other.open_vector(3) as vector:
            await vector.copy(2, 0)
            await vector.reset(1, seeds=8)
            await (await vector.fork()).save(tmp_path / "vector")
            restored = await other.restore_vector(tmp_path / "vector")
            return (await restored.step({"push": [1] * 3})).data["place"][:, 0].tolist()

    with tempoact.serve(model=Walk) as runtime:
        assert asyncio.run(run(runtime.address)) == [walk(seed, 1) for seed in (2, 8, 2)]


def test_a_world_model_in_a_vector_equals_its_sessions():
    from abot_support import make

    with connected(make(), slots=4, max_batch=2) as client:
        vector, session, keys = client.open_vector(2, seed=3), client.open(seed=4), ["W", "A"]
        for _ in range(2):
            rows, alone = vector.step({"keys": keys}), session.step({"keys": "A"})
            assert np.abs(rows.data["frames"][1] - alone.data["frames"].astype(int)).max() <= 1
        vector.copy(1, 0, seeds=9)
        frames = vector.step({"keys": ["A", "A"]}).data["frames"]
        alone = session.fork(seed=9).step({"keys": "A"})
        assert np.abs(frames[0] - alone.data["frames"].astype(int)).max() <= 1
        assert (frames[0] != frames[1]).any()
