"""Streams with full-size states, whose hub is killed and does not come back."""

import time

from tempoact.bench.cluster import PATIENCE_S, Cluster, new_store
from tempoact.bench.scripting import name_of, read_line, wait_for
from tempoact.bench.speed.full_size_recovery import STREAMS, check_memory
from tempoact.bench.speed.full_size_world import RecordingWorld
from tempoact.bench.speed.viewer import SETTLING_CHUNKS, Row, Viewer, kill, watching
from tempoact.sdk.blocking import connect


def measure_failovers(state_bytes: int, speedup: int, kills: int) -> list[Row]:
    """The worker follows to the other hub. The last kill takes it too, and another rebuilds."""
    check_memory(2 * STREAMS * state_bytes)
    settings = {"model_options.state_bytes": state_bytes, "model_options.speedup": speedup}
    settings |= {"slots": STREAMS, "memory_bytes": (STREAMS + 2) * state_bytes}
    frames = sum(RecordingWorld.kept_records) * RecordingWorld.chunk_items
    with (
        new_store("postgres") as (store, _),
        Cluster(store, f"--model={name_of(RecordingWorld)}", 2, **settings) as cluster,
    ):
        cluster.start_all()
        with (
            connect(cluster.addresses, timeout=PATIENCE_S) as client,
            watching(client, STREAMS, {}, named=True) as viewers,
        ):
            wait_for("full journals", lambda: all(len(each.shown) > frames for each in viewers))
            rows = [_kill(cluster, viewers, number % 2, []) for number in range(kills)]
            cluster.start_worker(1, first_hub=(other := (kills + 1) % 2))
            cluster.await_worker(other)
            return [*rows, _kill(cluster, viewers, kills % 2, ["worker0"])]


def _kill(cluster: Cluster, viewers: list[Viewer], hub: int, others: list[str]) -> Row:
    """The hub is started again only after the figures have been taken."""
    time.sleep(settling_s := SETTLING_CHUNKS * viewers[0].chunk_s)
    for name in others:
        cluster.processes[name].kill()
    killed_at, again_s = kill(cluster.processes[f"hub{hub}"].pid, viewers)
    time.sleep(settling_s)
    freezes_s = [each.freezes(killed_at, time.monotonic()).longest_s for each in viewers]
    cluster.kill(f"hub{hub}")
    read_line(cluster.start_hub(hub))
    return {"worker_killed": bool(others), "playing_again_s": again_s, "freeze_s": freezes_s}
