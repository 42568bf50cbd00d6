"""Recovery from records, forks and saves of the past, and compact saves, on real processes."""

import asyncio
import os
import signal

import numpy as np
import pytest
from durable_support import counter, other_worker, ready_workers, record, refused, serving, workers
from recording_models import Diary, ExactDiary, OtherDiary
from support import wait_for

import tempoact
from tempoact.kernels.state import snapshot
from tempoact.kernels.state.skeletons import flatten
from tempoact.sdk.saves import COMPACT


@pytest.fixture(scope="module")
def server():
    settings = {"workers": 2, "isolation": "process", "rewind_chunks": 8}
    with serving("recording_models:Diary", **settings) as client:
        yield client


def written(client, count, **init):
    session = client.open({"name": "ada", **init}, seed=7)
    for value in range(count):
        session.step(value)
    return session


def kill(client, session):
    os.kill(workers(client)[session.worker]["pid"], signal.SIGKILL)


def next_seen(session, value="next"):
    chunk = session.step(value)
    assert chunk.data["name"] == ["ada", 7]
    return chunk.index, chunk.data["seen"], chunk.reset


def test_a_crash_rebuilds_from_the_kept_records_and_says_so(client):
    snapshots = counter(client, "snapshots")
    with written(client, 40) as session:
        kill(client, session)
        assert next_seen(session) == (40, [0, 38, 39, "next"], "rebuilt")
        assert next_seen(session)[2] is None
        assert (counter(client, "snapshots"), record(client, session)["snapshot_index"]) == (
            snapshots,
            None,
        )


def test_without_a_tensor_channel_a_move_rebuilds(client):
    with written(client, 20) as session:
        client.migrate(session.id, other_worker(client, session))
        assert record(client, session)["handoff_path"] == "records"
        assert next_seen(session) == (20, [0, 18, 19, "next"], "rebuilt")


@pytest.mark.parametrize("at", [12, 19, 20, np.int64(15), 15.0])
def test_a_fork_of_the_past_goes_its_own_way_and_survives_a_crash(client, at):
    with written(client, 20) as parent, parent.fork(at=at) as fork:
        assert next_seen(fork, "a") == (at, [0, at - 2, at - 1, "a"], "rebuilt")
        assert next_seen(parent, "b") == (20, [0, 18, 19, "b"], None)
        if at == 12:
            kill(client, fork)
            assert next_seen(fork) == (13, [0, 11, "a", "next"], "rebuilt")


def test_a_fork_can_go_back_to_the_start_and_before_its_own(client):
    with written(client, 5) as parent, parent.fork() as fork, fork.fork(at=0) as first:
        assert next_seen(first) == (0, ["next"], None)
        assert record(client, fork)["snapshot_index"] is None


@pytest.mark.parametrize("at", [11, 21, -1, 1.5, "3", True, 2**70])
def test_a_bad_index_is_refused_and_costs_nothing(client, tmp_path, at):
    with written(client, 20) as session:
        for call in (
            lambda: session.fork(at=at),
            lambda: session.save(tmp_path / "a", at=at),
            lambda: session.save(tmp_path / "a", at=at, compact=True),
        ):
            with refused("bad_input", "at must be .*(12 to 20|index)"):
                call()
        assert next_seen(session)[0] == 20
        assert [each["id"] for each in client.status()["sessions"]] == [session.id]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("at", "index"), [(None, 20), (14, 14)])
@pytest.mark.parametrize("compact", [False, True])
def test_a_save_restores_and_then_survives_a_crash(client, tmp_path, at, index, compact):
    with written(client, 20, pad_bytes=10**6) as session:
        session.save(tmp_path / "save", at=at, compact=compact)
    assert ((tmp_path / "save").stat().st_size < 2000) == compact
    with client.restore(tmp_path / "save") as restored:
        reset = "rebuilt" if at or compact else None
        assert next_seen(restored, "a") == (index, [0, index - 2, index - 1, "a"], reset)
        if at:
            for value in "bcde":
                restored.step(value)
            kill(client, restored)
            assert next_seen(restored) == (index + 5, [0, "d", "e", "next"], "rebuilt")


@pytest.mark.parametrize("count", [0, 1, 3, 20])
def test_a_compact_save_can_be_restored_and_saved_again(client, tmp_path, count):
    with written(client, count) as session:
        session.save(tmp_path / "first", compact=True)
        expected = *next_seen(session)[:2], "rebuilt" if count else None
    for saved, again in [("first", "second"), ("second", "third")]:
        with client.restore(tmp_path / saved) as restored:
            restored.save(tmp_path / again, compact=True)
            assert next_seen(restored) == expected
    assert (tmp_path / "second").read_bytes() == (tmp_path / "third").read_bytes()


def test_a_session_that_began_from_a_full_save_says_why_it_has_no_compact_one(client, tmp_path):
    with written(client, 9) as session:
        session.save(tmp_path / "full")
    with client.restore(tmp_path / "full") as restored:
        with refused("bad_input", "a full save has none"):
            restored.save(tmp_path / "compact", compact=True)
        with refused("bad_input", "does not go back to chunk 8"):
            restored.fork(at=8)


def test_a_restored_compact_save_says_why_it_has_no_past(client, tmp_path):
    with written(client, 9) as session:
        session.save(tmp_path / "save", compact=True)
    why = "does not go back to chunk 8; it begins at a restore"
    with client.restore(tmp_path / "save") as restored, refused("bad_input", why):
        restored.save(tmp_path / "past", at=8, compact=True)


def test_a_compact_save_that_a_server_could_not_take_is_refused(client, tmp_path, monkeypatch):
    with written(client, 2) as session:
        session.step(np.zeros(5 * 2**20, np.uint8))
        session.save(tmp_path / "large", compact=True)
    with serving(Diary, max_message_bytes=2**20) as other:
        with refused("too_large", "a record of .* max_message_bytes"):
            other.restore(tmp_path / "large")
        monkeypatch.setattr("tempoact.actors.messages.client.MOST_SAVED_RECORDS", 3)
        with refused("too_large", "at most 3 records"):
            written(other, 4).save(tmp_path / "many", compact=True)


def test_a_bad_compact_save_is_refused(client, tmp_path):
    with written(client, 5) as session:
        session.save(path := tmp_path / "save", compact=True)
        session.step("unreadable")
        session.save(tmp_path / "unreadable", compact=True)
    with refused("bad_snapshot", "this record is unreadable"):
        client.restore(tmp_path / "unreadable")
    with serving(OtherDiary) as other, refused("bad_snapshot", "another model: 'diary'"):
        other.restore(path)
    whole = path.read_bytes()
    for spoilt, why in [
        (whole.replace(b"ada\\", b"eve\\"), "checksum"),
        (whole[:100], "truncated"),
        (whole.replace(b"compact-save/1", b"compact-save/2"), "this tempoact reads"),
    ]:
        path.write_bytes(spoilt)
        with refused("bad_snapshot", why):
            client.restore(path)


@pytest.mark.parametrize(
    "change", [{"seed": 2**70}, {"init": {1: 2}}, {"fingerprint": "x" * 2**18}, {"chunks": [0]}]
)
def test_a_compact_save_with_impossible_values_is_called_corrupt(client, tmp_path, change):
    tree = {"fingerprint": "diary", "seed": 0, "init": None, "chunks": [], "records": []}
    parts = snapshot.encode(*flatten(tree | change), fingerprint=COMPACT, index=0)
    snapshot.write_file(tmp_path / "save", parts)
    with refused("bad_snapshot", "corrupt compact save"):
        client.restore(tmp_path / "save")


def test_a_compact_save_restores_where_more_records_are_kept(client, tmp_path):
    with written(client, 20) as session:
        session.save(tmp_path / "save", compact=True)
    with serving(type("Longer", (Diary,), {"kept_records": (1, 9)})()) as other:
        restored = other.restore(tmp_path / "save")
        assert next_seen(restored.fork(at=20)) == (20, [0, 18, 19, "next"], "rebuilt")
        with refused("bad_input", "does not go back"):
            restored.fork(at=19)


def test_the_first_compact_format_still_restores(client, request):
    with client.restore(
        request.config.rootpath / "tests/fixtures/compact-save-v1.safetensors"
    ) as old:
        assert next_seen(old) == (9, [0, 7, 8, "next"], "rebuilt")


@pytest.mark.parametrize("value", ["unreadable", "fatal"])
def test_a_record_that_fails_its_batch_is_blamed_on_its_own_session(client, value):
    sessions = [written(client, 6) for _ in range(3)]
    for session in sessions:
        client.migrate(session.id, "w0")
    *innocents, culprit = sessions
    culprit.step(value)
    kill(client, culprit)
    with refused("model_error", "running alone"):
        culprit.step("next")
    assert culprit.close_reason == "poisoned"
    for session in innocents:
        assert next_seen(session) == (6, [0, 4, 5, "next"], "rebuilt")
        session.close()


def test_a_replay_by_records_is_exact_though_steps_are_not():
    settings = {"workers": 2, "isolation": "process", "snapshot_every_chunks": 4}
    with serving("recording_models:ExactDiary", **settings) as client:
        session, seen = written(client, 5), []
        wait_for(lambda: record(client, session)["snapshot_index"])
        for disturb in (kill, lambda *_: client.migrate(session.id, other_worker(client, session))):
            seen = next_seen(session)[1]
            disturb(client, session)
            _, after, reset = next_seen(session)
            assert (after[:-1], reset) == (seen, None)
            ready_workers(client, 2)
        for at in (2, 7):
            assert next_seen(session.fork(at=at))[1][:-1] == seen[:at]
        with refused("bad_input", "kept_records"):
            session.save("unused", compact=True)


def test_a_model_without_records_cannot_go_back(tmp_path):
    with serving("Ledger") as client, client.open() as session:
        session.step({"add": 1})
        with refused("bad_input", "`record` and `redo`"):
            session.fork(at=0)
        with refused("bad_input", "records"):
            session.save(tmp_path / "save", compact=True)


@pytest.mark.parametrize("kept", [None, (1,), (1, 0), (-1, 2), (1.5, 2), "ab", 3])
def test_a_rebuild_needs_to_know_which_records_to_keep(kept):
    with refused("bad_config", "kept_records"):
        tempoact.serve(model=type("Odd", (Diary,), {"kept_records": kept})())


@pytest.mark.parametrize("name", ["record", "redo"])
def test_record_and_redo_must_be_methods(name):
    with refused("bad_config", f"Odd.{name} must be a method"):
        tempoact.serve(model=type("Odd", (ExactDiary,), {name: ("no", "method")})())


def test_the_asyncio_client_goes_back_too(tmp_path):
    async def play(address):
        async with tempoact.connect_async(address) as client:
            session = await client.open({"name": "ada"})
            for value in range(6):
                await session.step(value)
            await session.save(tmp_path / "save", at=4, compact=True)
            pasts = [await session.fork(at=4), await client.restore(tmp_path / "save")]
            return [(await each.step("next")).data["seen"] for each in pasts]

    with tempoact.serve(model=Diary) as runtime:
        assert asyncio.run(play(runtime.address)) == [[0, 2, 3, "next"]] * 2
