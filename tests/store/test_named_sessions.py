"""What a user can do with a name, on both stores."""

import asyncio
import json
import stat
import subprocess
import sys
import time
from contextlib import closing

import pytest
from store_support import (
    Notes,
    OtherNotes,
    RebuiltNotes,
    RecordedNotes,
    ReopeningNotes,
    SnapshotNotes,
    SQLiteStore,
    count_rows,
    refused,
    serving,
    write,
)
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.actors.messages.store import Ask, Expire
from tempoact.cli import main
from tempoact.store.databases import Location
from tempoact.store.store import answer_from
from tempoact.store.tables import Tables
from tempoact.transport.curve import generate_key


def test_a_name_goes_on_after_a_close_and_after_a_restart(store):
    with serving(store) as client:
        with client.open("init", seed=7, name="ann") as session:
            assert (session.name, session.resumed, session.next_index) == ("ann", False, 0)
            write(session, "a", "b")
        assert client.status()["sessions"] == []
        session = client.open("ignored", seed=8, name="ann")
        assert (session.resumed, session.next_index) == (True, 2)
        assert write(session, "c") == ["init", 7, "a", "b", "c"]
    with serving(store) as client:
        chunk = client.open(name="ann").step({"note": "d"})
        assert (chunk.index, chunk.reset) == (3, None)
        assert chunk.data["notes"] == ["init", 7, *"abcd"]


@pytest.mark.parametrize("model", [RecordedNotes, SnapshotNotes, ReopeningNotes])
def test_an_orderly_stop_parks_the_exact_state(store, model):
    with tempoact.serve(model=model, store=store.address) as runtime:
        holder = tempoact.connect(runtime.address)
        write(holder.open(name="ann"), *"abc")
    holder.close()
    with serving(store, model) as client:
        chunk = client.open(name="ann").step({"note": "d"})
        assert (chunk.data["notes"], chunk.reset) == (list("abcd"), None)


def test_a_rebuilt_state_says_so(store):
    with serving(store, RebuiltNotes) as client:
        with client.open(name="ann") as session:
            write(session, *"abcde")
        session = client.open(name="ann")
        first, second = session.step({"note": "f"}), session.step({"note": "g"})
        assert (first.index, first.data["notes"]) == (5, list("adef"))
        assert (first.reset, second.reset) == ("rebuilt", None)


def test_a_client_goes_on_by_itself_when_its_server_comes_back(store):
    with tempoact.serve(model=Notes, store=store.address) as runtime:
        client = tempoact.connect(runtime.address, timeout=PATIENCE_S)
        write(session := client.open(name="ann"), "a")
    with client:
        session.emit("event")
        with refused("timeout"):
            session.step({"note": "b"}, timeout=0.1)
        with tempoact.serve(model=Notes, store=store.address, bind=runtime.address):
            assert write(session, "c") == ["a", "event", "b", "c"]


def test_rewind_reaches_back_across_a_restart(store):
    with serving(store, RecordedNotes) as client:
        write(client.open(name="ann"), *"abcd")
    with serving(store, RecordedNotes) as client:
        past = client.open(name="ann").fork(at=2, name="ann's past")
        assert write(past, "x") == list("abx")
    with serving(store, RecordedNotes) as client:
        assert write(client.open(name="ann's past"), "y") == list("abxy")
        assert write(client.open(name="ann"), "e") == list("abcde")


@pytest.mark.parametrize(("model", "compact"), [(Notes, False), (RebuiltNotes, True)])
def test_forks_and_restores_take_names_but_never_one_that_exists(store, tmp_path, model, compact):
    with serving(store, model) as client:
        write(session := client.open(name="ann"), "a", "b")
        session.save(path := tmp_path / "save", compact=compact)
        session.fork().close()
        for copy in (session.fork(name="fork"), client.restore(path, name="restored")):
            assert (copy.resumed, copy.next_index) == (False, 2)
            copy.close()
        for taken in ("ann", "fork"):
            with refused("bad_input", "already"):
                session.fork(name=taken)
            with refused("bad_input", "already"):
                client.restore(path, name=taken)
        assert client.names() == ["ann", "fork", "restored"]
        assert write(session, "c") == list("abc")
        for name in ("fork", "restored"):
            assert write(client.open(name=name), name) == ["a", "b", name]


def test_a_second_opener_takes_over_and_the_first_is_told(store):
    with serving(store, SnapshotNotes) as client:
        write(first := client.open(name="ann"), "a")
        chunk = client.open(name="ann").step({"note": "b"})
        assert (chunk.data["notes"], chunk.reset) == (["a", "b"], None)
        with refused("closed", "opened again"):
            first.step({"note": "lost"})
        assert first.close_reason == "taken_over"


def test_another_hub_takes_over_and_deletes(store):
    with serving(store, lease_s=2) as here, serving(store, lease_s=2) as there:
        busy, idle, doomed = (here.open(name=name) for name in ("busy", "idle", "doomed"))
        write(busy, "a")
        taker = there.open(name="busy")
        with refused("closed", "opened again"):
            busy.step({"note": "lost"})
        assert write(taker, "b") == ["a", "b"]
        there.open(name="idle")
        there.delete("doomed")
        wait_for(lambda: (idle.close_reason, doomed.close_reason) == ("taken_over", "deleted"))


def test_a_parked_session_takes_no_place(store):
    with serving(store, max_sessions=1) as client:
        for name in "abc":
            with client.open(name=name) as session:
                write(session, name)
        with client.open(name="b"), refused("at_capacity"):
            client.open(name="a")
        assert write(client.open(name="a"), "z") == ["a", "z"]


def test_a_name_is_any_text(store):
    names = ["../../etc", "'; DROP TABLE tempoact_rows; --", "%s ? \0\n", "安🙂", "A", "a", "a "]
    with serving(store) as client:
        for name in [*names, "caf\u00e9"]:
            with client.open(name=name) as session:
                assert write(session, name) == [name]
        assert client.open(name="cafe\u0301").resumed
        assert client.names() == sorted([*names, "caf\u00e9"])
        for bad in ("", "x" * 257, "\u0958" * 129, 5, b"ann", "\ud800"):
            with refused("bad_input"):
                client.open(name=bad)
        with refused("bad_input", "reopen"):
            client.open(name="ann", reopen=True)


def test_an_open_that_is_refused_leaves_the_name_free(store):
    with serving(store) as client:
        with refused("bad_input", "that init is bad"):
            client.open("bad", name="ann")
        assert client.names() == []
        assert write(client.open("good", name="ann"), "a") == ["good", 0, "a"]


def test_deleting_ends_the_session_and_frees_its_rows(store):
    with serving(store) as client:
        write(session := client.open(name="ann"), "a")
        client.delete("ann")
        assert (session.close_reason, client.names()) == ("deleted", [])
        wait_for(lambda: count_rows(store) == 0)
        with refused("unknown_session", "ann"):
            client.delete("ann")
        assert not client.open(name="ann").resumed


def test_a_stream_that_has_ended_stays_ended(store):
    with serving(store) as client:
        assert client.open(name="ann").step({"note": "end"}).final
        with refused("closed", "ended the stream"):
            client.open(name="ann")
        assert client.names() == ["ann"]


def test_a_large_state_goes_in_pieces_and_old_rows_are_pruned(store):
    pad_bytes = 5 * 2**20
    with serving(store) as client:
        for round_ in range(3):
            with client.open({"pad_bytes": pad_bytes}, seed=3, name="ann") as session:
                assert session.step({"note": round_}).data["pad"] == 3 * pad_bytes
                write(session, *range(10))
        wait_for(lambda: count_rows(store) <= 8)
        [(largest, total)] = store.run(
            "SELECT MAX(length(data)), SUM(length(data)) FROM tempoact_rows"
        )
        assert largest < 2**21 and pad_bytes < total < 1.01 * pad_bytes


def test_a_session_waits_for_its_version_and_displaces_nobody(store):
    with serving(store) as client, serving(store, OtherNotes) as other:
        write(session := client.open(name="ann"), "a")
        with refused("unknown_model", "'notes'.*'other notes'"):
            other.open(name="ann")
        assert write(session, "b") == ["a", "b"]


def test_a_model_that_journals_differently_takes_only_a_whole_state(store):
    with serving(store, RebuiltNotes) as client:
        write(client.open(name="records"), "a")
    with serving(store) as client:
        write(client.open(name="snapshot"), "a")
        with refused("unknown_model", "rebuild.*replay"):
            client.open(name="records")
    for note in "bc":
        with serving(store, RecordedNotes) as client:
            notes = write(client.open(name="snapshot"), note)
    assert notes == list("abc")


def test_a_full_store_refuses_only_new_names(store):
    with serving(store, store_bytes=1000) as client:
        with client.open({"pad_bytes": 2000}, name="ann") as session:
            write(session, "a")
        with refused("at_capacity", "store_bytes"):
            client.open(name="bob")
        assert write(client.open(name="ann"), "b") == ["a", "b"]
        client.delete("ann")
        client.open(name="bob")


def test_only_what_nobody_holds_expires(store):
    def left_after(duration_s, every_s=50):
        for _ in range(duration_s // every_s):
            now[0] += every_s
            assert answer_from(tables, Ask(0, Expire(0, 100.0, 600.0))).code is None
        return client.names()

    with serving(store) as client:
        held, now = client.open(name="held"), [time.time() - 1000]
        client.open(name="parked").close()
        database = Location(store.address).connect(create=False)
        with closing(database.connection):
            tables = Tables(database, lambda: now[0])
            assert left_after(1050) == ["held", "parked"]
            assert left_after(550) == ["held"]
            assert left_after(86400, every_s=86400) == ["held"]  # an outage
            assert left_after(550) == ["held"]
            assert write(held, "a") == ["a"]
            assert left_after(100) == []  # by this clock, its hub has long been dead


def test_a_name_belongs_to_its_key(store, tmp_path):
    roles = {"ann": "client", "bob": "client", "operator": "operator"}
    keys = {name: generate_key(tmp_path / "keys", role, name) for name, role in roles.items()}
    with tempoact.serve(model=Notes, store=store.address, keys=tmp_path / "keys") as runtime:
        ann, bob, operator = (tempoact.connect(runtime.address, key=key) for key in keys.values())
        with ann, bob, operator:
            write(session := ann.open(name="world"), "ann's")
            ann.open(name="secret")
            assert write(bob.open(name="world"), "bob's") == ["bob's"]
            assert (bob.names(), operator.names()) == (["world"], ["secret", "world"])
            owners = {name: json.loads(key.read_text())["public"] for name, key in keys.items()}
            with refused("unknown_session"):
                bob.delete("secret")
            with refused("forbidden"):
                bob.delete("secret", owner=owners["ann"])
            with refused("bad_input", "2 owners"):
                operator.delete("world")
            operator.delete("world", owner=owners["bob"])
            operator.delete("secret")
            assert (ann.names(), bob.names()) == (["world"], [])
            assert write(session, "still") == ["ann's", "still"]


def test_the_asyncio_client_has_names_too(store):
    async def use(address):
        async with tempoact.connect_async([address]) as client:
            await (session := await client.open(name="ann")).step({"note": "a"})
            await (await session.fork(name="bob")).close()
            await client.delete("ann")
            chunk = await (await client.open(name="bob")).step({"note": "b"})
            return await client.names(), chunk.data["notes"]

    with tempoact.serve(model=Notes, store=store.address) as runtime:
        assert asyncio.run(use(runtime.address)) == (["bob"], ["a", "b"])


def test_the_default_store_is_private_and_made_for_the_first_name(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with tempoact.serve(model=Notes) as runtime, tempoact.connect(runtime.address) as client:
        write(client.open(), "a")
        assert client.names() == [] == list(tmp_path.iterdir())
        write(client.open(name="\x1b[2Jann"), "a")
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "tempoact").iterdir()}
        assert (stat.S_IMODE((tmp_path / "tempoact").stat().st_mode), modes) == (0o700, {0o600})

        def run(*arguments):
            command = [sys.executable, "-m", "tempoact", "sessions", runtime.address, *arguments]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        assert run().splitlines()[-1].split()[:5] == [
            r"'\x1b[2Jann'",
            "held",
            "default",
            "notes",
            "1",
        ]
        run("--delete", "\x1b[2Jann")
        assert json.loads(run("--json")) == []


def test_closing_applies_the_events_and_steps_that_were_accepted(store):
    with tempoact.serve(model=Notes, store=store.address, buffer_chunks=2) as runtime:
        with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
            with client.open(name="ann", delivery="lossless") as session:
                for made, note in enumerate("ab", 1):  # which leaves no room for another chunk
                    session.emit(note)
                    wait_for(lambda made=made: session.next_index == made)
                session.emit("c")
            with client.open(name="ann") as session, refused("timeout"):
                session.step({"note": "d"}, timeout=0)
            client.open(name="ann").emit("e")

        async def go_on():
            async with tempoact.connect_async(runtime.address, timeout=PATIENCE_S) as client:
                async with await client.open(name="ann") as session:
                    await session.emit("f")
                await (await client.open(name="ann")).emit("g")

        asyncio.run(go_on())
        with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
            assert write(client.open(name="ann"), "h") == list("abcdefgh")


def test_closing_says_what_has_not_applied(tmp_path, caplog):
    store = SQLiteStore(tmp_path)
    with serving(store) as client:
        session = client.open(name="ann")
        with refused("timeout"):
            session.step("no dict", timeout=0)
        with refused("model_error", "an input failed"):
            session.close()
        assert session.close_reason == "closed"
        sessions = [client.open(name=name) for name in ("ann", "bob")]
        client._connection.timeout_s = 0.1
        with store.locked():
            for session in sessions:
                session.emit("a")
            with pytest.raises(KeyboardInterrupt), sessions[0]:
                raise KeyboardInterrupt
            assert "'ann' is closed, but 1 of its steps and events" in caplog.text
            with refused("timeout", "'bob' is closed, but 1 of its steps and events"):
                client.close()
        sessions[1].close()  # it is said only once


def test_a_name_that_cannot_be_had_is_refused_with_the_reason(tmp_path):
    with serving(SQLiteStore(tmp_path)) as client:
        with refused("bad_input", "'name' must be text that is not empty"):
            client.open(name="")
        with refused("bad_input", "a control loop cannot have a name"):
            client.control(name="arm")


def test_one_long_name_widens_no_other_row_of_the_list(tmp_path, capsys):
    with tempoact.serve(model=Notes, store=tmp_path) as runtime:
        with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
            for name in ("ann", "b" * 256):
                client.open(name=name)
        assert main(["sessions", runtime.address]) == 0
    *_, short, long = capsys.readouterr().out.splitlines()
    assert short.startswith("ann") and len(short) < 150 and "b" * 256 in long
