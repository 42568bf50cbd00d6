"""Opening a parked demo world, and starting a hub, with few and with many sessions in the store."""

import time
from contextlib import closing
from statistics import median

import psutil

from tempoact.bench.cluster import PATIENCE_S, Cluster, new_store
from tempoact.bench.scripting import cpu_s, read_line
from tempoact.bench.speed.viewer import Row
from tempoact.sdk.blocking import Client, connect
from tempoact.store.databases import Location, SQLite

FEW = 100

_PLAYED_CHUNKS = 8
_STARTS = 3
_WALKING = {"keys": "W"}
_COPIED = "owner, fence, holder, token_hash, attempt, used_at, nbytes, head"


def measure_parked(kind: str, many: int, worlds: int) -> list[Row]:
    """Only the `worlds` are played and opened. The rest are copies of one that made no chunk."""
    with new_store(kind) as (store, _), Cluster(store, "--config=demo") as cluster:
        cluster.start_all()
        with connect(cluster.addresses, timeout=PATIENCE_S) as client:
            client.open(name="filler").close()
            for number in range(worlds):
                with client.open(name=f"world {number}", seed=number) as session:
                    for _ in range(_PLAYED_CHUNKS):
                        session.step(_WALKING)
        return [
            {"store": kind, "parked": _fill(store, count)} | _measure(cluster, worlds)
            for count in (FEW, many)
        ]


def _measure(cluster: Cluster, worlds: int) -> Row:
    starts_s = []
    for _ in range(_STARTS):
        cluster.kill("hub0")
        started_at = time.perf_counter()
        read_line(hub := cluster.start_hub(0))
        starts_s.append(time.perf_counter() - started_at)
    cluster.await_worker(0)
    with connect(cluster.addresses, timeout=PATIENCE_S) as client:
        pairs = [
            (_time_open(client, f"world {n}"), _time_open(client, None)) for n in range(worlds)
        ]
    named_s, unnamed_s = zip(*pairs, strict=True)
    return {
        "median_s": median(named_s),
        "worst_s": max(named_s),  # the first also connects to the store
        "unnamed_median_s": median(unnamed_s),
        "hub_start_s": min(starts_s),
        "hub_cpu_s": cpu_s(hub.pid),
        "hub_mb": psutil.Process(hub.pid).memory_info().rss / 1e6,
    }


def _time_open(client: Client, name: str | None) -> float:
    started_at = time.perf_counter()
    with client.open(name=name) as session:
        session.send(_WALKING)
        next(session.frames(timeout=PATIENCE_S))
        return time.perf_counter() - started_at


def _fill(store: str, count: int) -> int:
    """Copy the first session until there are this many, and return how many there are."""
    database = Location(store).connect(create=False)
    assert database is not None
    with closing(database.connection):
        counting = "SELECT COUNT(*), MIN(id), MAX(id) FROM tempoact_sessions"
        present, first, last = database.run(counting).fetchone()
        database.run(
            f"INSERT INTO tempoact_sessions (name, {_COPIED}) WITH RECURSIVE numbers(n) AS"
            f" (SELECT {present} UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
            f" SELECT CAST(CAST(n AS TEXT) AS {database.blob}), {_COPIED}"
            f" FROM numbers, tempoact_sessions WHERE id = ? AND n < {count}",
            first,
        )
        database.run(
            "INSERT INTO tempoact_rows SELECT id, series, number, data"
            " FROM tempoact_sessions, tempoact_rows WHERE session = ? AND id > ?",
            first,
            last,
        )
        database.connection.commit()
        if isinstance(database, SQLite):  # or the next commit would pay for this one's huge log
            database.run("PRAGMA wal_checkpoint(TRUNCATE)")
        return int(database.run(counting).fetchone()[0])
