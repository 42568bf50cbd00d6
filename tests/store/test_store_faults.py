"""A store that is locked, full, absent or damaged says so, and loses nothing that was delivered."""

import json
import logging
import resource
import shutil
import socket
from pathlib import Path

import psutil
import pytest
from store_support import Notes, PostgresStore, SQLiteStore, refused, serving, write
from support import wait_for

import tempoact
from tempoact.sdk import operations


def test_a_locked_store_holds_chunks_back_and_no_unnamed_session(store):
    with serving(store) as client:
        write(session := client.open(name="ann"), "a")
        with store.locked():
            with refused("timeout", "store"):
                session.step({"note": "b"}, timeout=1.5)
            assert session.next_index == 1
            assert write(client.open(), "x") == ["x"]
        assert write(session, "c") == list("abc")


def test_an_open_that_times_out_at_a_locked_store_leaves_the_holder_its_name(store):
    with serving(store) as client:
        write(session := client.open(name="ann"), "a")
        with store.locked():
            with refused("timeout"):
                client.open(name="ann", timeout=0.2)
            client.status()  # by which the hub has heard that the open is given up
        assert write(session, "b") == list("ab")


def test_a_store_that_stays_locked_ends_the_session_and_keeps_it(store):
    with serving(store, store_timeout_s=1.5) as client:
        write(session := client.open(name="ann"), "a")
        with store.locked(), refused("store_failed", "locked|slow"):
            session.step({"note": "undelivered"})
        assert session.close_reason == "store_failed"
    with serving(store) as client:
        session = client.open(name="ann")
        notes = ["a", "undelivered"][: session.next_index]
        assert notes and write(session, "b") == [*notes, "b"]


def test_sessions_go_on_when_postgres_is_killed_and_comes_back(postgres):
    with serving(PostgresStore(postgres), store_timeout_s=60) as client:
        write(session := client.open(name="ann"), "a")
        postgres.kill()
        try:
            with refused("timeout", "the store at postgresql://127.0.0.1"):
                session.step({"note": "b"}, timeout=1.5)
        finally:
            postgres.start()
        assert write(session, "c") == list("abc")


def test_a_full_disk_costs_only_what_was_not_delivered(tmp_path):
    store, before = SQLiteStore(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with serving(store, store_timeout_s=1) as client:
        write(session := client.open(name="ann"), "a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, before[1]))
        logging.disable()  # or the captured log would fail as well
        try:
            with refused("store_failed", "disk"):
                session.step({"note": "undelivered"})
        finally:
            logging.disable(logging.NOTSET)
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    with serving(store) as client:
        assert write(client.open(name="ann"), "b") == ["a", "b"]


def test_nothing_is_delivered_into_a_folder_that_has_been_removed(tmp_path):
    with serving(SQLiteStore(tmp_path / "store")) as client:
        write(session := client.open(name="ann"), "a")
        shutil.rmtree(tmp_path / "store")
        with refused("closed", "deleted from the store"):
            session.step({"note": "b"})


def test_a_session_of_a_removed_store_never_writes_into_the_next(tmp_path):
    with serving(SQLiteStore(tmp_path / "store"), lease_s=600) as client:
        old = client.open("old", name="ann")
        shutil.rmtree(tmp_path / "store")
        new = client.open("new", name="bob")  # with the same id and fence
        with refused("closed"):
            old.step({"note": "ann's"})
        new.close()
        assert write(client.open(name="bob"), "b") == ["new", 0, "b"]


def test_a_session_is_told_when_its_store_has_gone_back(store):
    with serving(store, lease_s=600) as client:
        write(session := client.open(name="ann"), "a")
        [backup] = store.run("SELECT head, last_write FROM tempoact_sessions")
        write(session, "b")
        store.run("UPDATE tempoact_sessions SET head = ?, last_write = ?", *backup)
        with refused("lost", "backup"):
            session.step({"note": "c"})
        assert write(client.open(name="ann"), "d") == ["a", "d"]


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://ann:hunter2@127.0.0.1:{port}/sessions",
        "postgres://127.0.0.1:{port}/sessions?password=hunter2",
        "postgres://127.0.0.1:{port}/sessions?password=my@hunter2",
        "postgresql://ann:my%40hunter2@127.0.0.1:{port}/sessions?sslpassword=hunter2",
    ],
)
def test_an_absent_store_is_named_without_its_password(address, caplog):
    caplog.set_level(logging.DEBUG)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = address.format(port=unanswered.getsockname()[1])
        with (
            tempoact.serve(model=Notes, store=address, store_timeout_s=0.5) as runtime,
            tempoact.connect(runtime.address) as client,
        ):
            assert write(client.open(), "a") == ["a"]
            with refused("store_failed", r"the store at postgresql://127.0.0.1:\d+/s") as caught:
                client.open(name="ann")
            for_workers = client._run(
                operations.configure(client._actor, None, tempoact.__version__)
            )
            shown = [str(caught.value), caplog.text, client.status(), for_workers]
    assert "hunter2" not in json.dumps(shown)


def test_workers_do_not_inherit_the_stores_address(postgres, monkeypatch):
    monkeypatch.setenv("TEMPOACT_STORE", (store := PostgresStore(postgres)).address)
    with (
        tempoact.serve(model=Notes, isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        write(client.open(name="ann"), "a")
        worker = psutil.Process(client.status()["workers"][0]["pid"])
        assert postgres.password not in json.dumps([worker.environ(), worker.cmdline()])
    assert store.run("SELECT name FROM tempoact_sessions") == [(b"ann",)]


@pytest.mark.parametrize(
    "store",
    [
        " ",
        "mysql://ann:hunter2@db/x",
        "postgres:/ann:hunter2@127.0.0.1/db",
        "postgresql//ann:hunter2@127.0.0.1/db",
        "postgresql:ann:hunter2/too@127.0.0.1/db",
        "127.0.0.1/db?password=hunter2",
        "host=db password=hunter2",
        ["postgresql://ann:hunter2@db/x"],
        "postgresql://ann:hunter2%zz@127.0.0.1/sessions",
        "postgresql://ann:hunter2%ff@127.0.0.1/sessions",
        "postgresql://ann:hunter2@[::1/sessions",
        "postgresql://ann:my@hunter2@127.0.0.1/sessions",
        "postgresql://ann:hunter2/too@127.0.0.1/sessions",
        "postgresql://127.0.0.1?password=my@hunter2",
        "postgresql://127.0.0.1/sessions?password=my&hunter2",
    ],
)
def test_a_store_that_could_be_misread_is_refused_without_its_password(store):
    with refused("bad_config", "'store' must be") as caught:
        tempoact.serve(model=Notes, store=store)
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


def test_a_user_without_a_home_is_asked_for_a_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(SQLiteStore(Path("~no such user"))) as client:
        assert client.names() == []
        with refused("bad_config", "no home"):
            client.open(name="ann")
    assert list(tmp_path.iterdir()) == []


def test_the_shared_default_store_takes_no_expiry():
    with refused("bad_config", "needs a 'store'"):
        tempoact.serve(model=Notes, store_expiry_s=3600)


def test_a_damaged_row_costs_only_its_session(store):
    its_rows = "session = (SELECT id FROM tempoact_sessions WHERE name = ?)"
    damages = {
        "head": "UPDATE tempoact_sessions SET head = substr(head, 2) WHERE name = ?",
        "fence": "UPDATE tempoact_sessions SET fence = 1099511627776 WHERE name = ?",
        "cut": f"UPDATE tempoact_rows SET data = substr(data, 1, 20) WHERE {its_rows}",
        "missing": f"DELETE FROM tempoact_rows WHERE series > 1 AND {its_rows}",
        "empty": f"DELETE FROM tempoact_rows WHERE {its_rows}",
    }
    with serving(store) as client:
        for name in (*damages, "sound"):
            with client.open(name=name) as session:
                write(session, "a")
        for name, sql in damages.items():
            store.run(sql, name.encode())
            with refused("bad_snapshot", "damaged"):
                client.open(name=name)
        assert write(client.open(name="sound"), "b") == ["a", "b"]
        assert client.names() == sorted([*damages, "sound"])
        for name in damages:
            client.delete(name)
        wait_for(lambda: store.run("SELECT COUNT(DISTINCT session) FROM tempoact_rows") == [(1,)])


def test_a_damaged_name_or_time_keeps_no_other_from_being_listed_or_deleted(store):
    with serving(store) as client:
        for name in ("name", "owner", "sound", "time"):
            client.open(name=name).close()
        update = "UPDATE tempoact_sessions SET {} WHERE name = ?"
        store.run(update.format("name = ?"), b"\xff", b"name")
        store.run(update.format("owner = ?, name = ?"), b"\xff", b"sound", b"owner")
        store.run(update.format("used_at = 1e300"), b"time")
        listed = client._run(operations.sessions(client._actor))
        assert [(x["name"], x["state"]) for x in listed] == [
            ("sound", "parked"),
            ("time", "damaged"),
        ]
        client.delete("sound")
        assert client.names() == ["time"]


def test_a_later_format_is_refused_and_left_alone(store):
    with serving(store) as client:
        client.open(name="ann")
    store.run("UPDATE tempoact_format SET version = 2")
    with serving(store) as client, refused("unsupported_version", "format 2"):
        client.open(name="ann")
    assert store.run("SELECT name FROM tempoact_sessions") == [(b"ann",)]
