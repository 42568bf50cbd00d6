"""Streams with ABot-World's records: whether they stall, and whether the store keeps growing."""

import time
from pathlib import Path

import psutil

from tempoact.bench.cluster import PATIENCE_S, Cluster, new_store
from tempoact.bench.postgres import Postgres
from tempoact.bench.scripting import cpu_s, name_of
from tempoact.bench.speed.free_models import SizedWorld
from tempoact.bench.speed.full_size_world import RECORD_BYTES
from tempoact.bench.speed.viewer import LATE_FRAMES, Row, Viewer, watching
from tempoact.sdk.blocking import connect

_UNNAMED_STREAMS = 10
_SIZES = {"model_options.output_bytes": 1200, "model_options.record_bytes": RECORD_BYTES}
_WANT = {"want": "small"}


def measure_streams(kind: str, streams: int, duration_s: float) -> Row:
    """A few unnamed streams play beside them, and show the stalls that are not the store's."""
    settings = _SIZES | {"max_sessions": streams + _UNNAMED_STREAMS}
    with (
        new_store(kind) as (store, postgres),
        Cluster(store, f"--model={name_of(SizedWorld)}", **settings) as cluster,
    ):
        cluster.start_all()
        with (
            connect(cluster.addresses, timeout=PATIENCE_S) as client,
            watching(client, _UNNAMED_STREAMS, _WANT) as unnamed,
            watching(client, streams, _WANT, named=True) as named,
        ):
            hub_pid = cluster.processes["hub0"].pid
            since, before_s, sizes, written = time.monotonic(), cpu_s(hub_pid), [], []
            disk_bytes = _disk_bytes()
            for third in (1, 2, 3):
                time.sleep(max(0, since + third * duration_s / 3 - time.monotonic()))
                sizes.append(_stored_bytes(store, postgres))
                written.append(RECORD_BYTES * sum(each.session.next_index for each in named))
            until = time.monotonic()
            return {
                "store": kind,
                "written_mb": written[-1] // 10**6,
                "stored_mb": [nbytes // 10**6 for nbytes in sizes],
                "last_growth": (sizes[2] - sizes[1]) / max(1, written[2] - written[1]),
                **_stalls("named", named, since, until),
                **_stalls("unnamed", unnamed, since, until),
                "disk_mb_per_s": (_disk_bytes() - disk_bytes) / 10**6 / (until - since),
                "hub_cores": (cpu_s(hub_pid) - before_s) / (until - since),
            }


def _stalls(name: str, viewers: list[Viewer], since: float, until: float) -> Row:
    freezes_s = [each.freezes(since, until).longest_s for each in viewers]
    stalled = sum(each > LATE_FRAMES / SizedWorld.rate for each in freezes_s)
    return {f"{name}_stalled": stalled, f"{name}_worst_freeze_s": max(freezes_s)}


def _stored_bytes(store: str, postgres: Postgres | None) -> int:
    """On disk. PostgreSQL bounds its own log, which is left out."""
    if postgres:
        return int(postgres.run(store, "SELECT pg_database_size(current_database())")[0][0])
    return sum(each.stat().st_size for each in Path(store).iterdir())


def _disk_bytes() -> int:
    """All that this host has written, with the database's log and its rewriting of pages."""
    counters = psutil.disk_io_counters()
    return counters.write_bytes if counters else 0
