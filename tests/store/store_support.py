"""Stores that a test can look into and disturb, and models whose output shows their whole past."""

import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import psycopg
import pytest
from support import PATIENCE_S

import tempoact


class SQLiteStore:
    def __init__(self, folder):
        self.address = str(folder)
        self.file = folder / "sessions.sqlite"

    def run(self, sql, *values):
        with closing(sqlite3.connect(self.file, PATIENCE_S)) as connection, connection:
            return connection.execute(sql, values).fetchall()

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self.file, PATIENCE_S)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield


class PostgresStore:
    def __init__(self, server):
        self.address = server.new_store()

    def run(self, sql, *values):
        with psycopg.connect(self.address) as connection:
            cursor = connection.execute(sql.replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def locked(self):
        with psycopg.connect(self.address) as connection:
            connection.execute("LOCK tempoact_sessions IN EXCLUSIVE MODE")
            yield


def count_rows(store):
    return store.run("SELECT COUNT(*) FROM tempoact_rows")[0][0]


@contextmanager
def refused(code, match=None):
    with pytest.raises(tempoact.Error, match=match) as caught:
        yield caught
    assert caught.value.code == code


@contextmanager
def serving(store, model=None, **settings):
    """A client of a new server."""
    with (
        tempoact.serve(model=model or Notes, store=store.address, **settings) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        yield client


def write(session, *notes):
    """Return all that the session then remembers."""
    return [session.step({"note": note}) for note in notes][-1].data["notes"]


class Notes(tempoact.Model):
    rate = 100

    def open(self, init, seed):
        if init == "bad":
            raise ValueError("that init is bad")
        pad = np.full(init["pad_bytes"] if isinstance(init, dict) else 0, seed, np.uint8)
        return {"notes": [] if isinstance(init, dict | None) else [init, seed], "pad": pad}

    def step(self, states, inputs):
        results = []
        for state, value in zip(states, inputs, strict=True):
            added = [*value.get("events", ()), *([value["note"]] if "note" in value else [])]
            state = state | {"notes": state["notes"] + added, "added": added}
            output = {"notes": state["notes"], "pad": int(state["pad"].sum())}
            results.append((state, tempoact.Final(output) if "end" in added else output))
        return results

    def fingerprint(self):
        return "notes"


class RecordedNotes(Notes):
    def record(self, state):
        return state["added"]

    def redo(self, states, records):
        pairs = zip(states, records, strict=True)
        return [state | {"notes": state["notes"] + added, "added": added} for state, added in pairs]


class RebuiltNotes(RecordedNotes):
    recovery = "rebuild"
    kept_records = (1, 2)


class SnapshotNotes(Notes):
    recovery = "snapshot"


class ReopeningNotes(Notes):
    recovery = "reopen"


class OtherNotes(Notes):
    def fingerprint(self):
        return "other notes"
