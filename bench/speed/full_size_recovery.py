"""Three streams with full-size states on two workers: what snapshots and crashes cost them."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tempoact
from tempoact.bench.scripting import ready_workers, served, time_handoff, wait_for
from tempoact.bench.speed.full_size_world import FullSizeWorld, RecordingWorld
from tempoact.bench.speed.leaving import measure_leaving
from tempoact.bench.speed.viewer import SETTLING_CHUNKS, Row, Viewer, kill, watching
from tempoact.errors import Error
from tempoact.kernels.device.backends import available_host_bytes

STREAMS = 3


class _Scene(NamedTuple):
    client: tempoact.Client
    viewers: list[Viewer]
    hub_pid: int


def measure_snapshots(state_bytes: int, speedup: int, duration_s: float) -> Row:
    """With no records and no fault, from the first frame of the last stream to start."""
    # The states, a snapshot of each, both ends of the one on its way, and the next one's buffer.
    check_memory((2 * STREAMS + 3) * state_bytes)
    with _streaming(FullSizeWorld, state_bytes, speedup) as (client, viewers, hub_pid):
        since = time.monotonic()
        time.sleep(duration_s)
        freezes = [viewer.freezes(since, since + duration_s) for viewer in viewers]
        status = client.status()
        return {
            "duration_s": duration_s,
            "frozen_share": sum(each.total_s for each in freezes) / (STREAMS * duration_s),
            "worst_freeze_s": max(each.longest_s for each in freezes),
            "snapshots": status["counters"].get("snapshots", 0),
            "streams_with_snapshots": sum(
                each["snapshot_index"] is not None for each in status["sessions"]
            ),
            "handoffs": status["counters"].get("handoffs", 0),
            "hub_peak_bytes": _peak_resident_bytes(hub_pid),
        }


def measure_rebuilds(state_bytes: int, speedup: int, kills: int) -> list[Row]:
    """With records. The kills are spread evenly over the time of a chunk."""
    check_memory(2 * STREAMS * state_bytes)  # either worker has a slot for each stream
    with _streaming(RecordingWorld, state_bytes, speedup) as scene:
        frames = sum(RecordingWorld.kept_records) * RecordingWorld.chunk_items
        wait_for("full journals", lambda: all(len(each.shown) > frames for each in scene.viewers))
        return [_kill(scene, phase=number / kills) for number in range(kills)]


def measure_sigterms(state_bytes: int, speedup: int, rounds: int, *, records: bool) -> list[Row]:
    """Without records, one stream, whose whole state goes through the hub."""
    check_memory(2 * STREAMS * state_bytes)
    return measure_leaving(
        STREAMS if records else 1,
        rounds,
        {},
        warm_up_chunks=sum(RecordingWorld.kept_records) if records else 0,
        **_config(RecordingWorld if records else FullSizeWorld, state_bytes, speedup),
    )


def _kill(scene: _Scene, phase: float) -> Row:
    """The freezes count until the worker has been replaced, since its loading could cause some."""
    client, viewers, hub_pid = scene
    _settle(scene)
    if len({each.session.worker for each in viewers}) == 1:  # as the last kill left them
        time_handoff(client, viewers[0].session)
        _settle(scene)
    workers = [each.session.worker for each in viewers]
    *displaced, bystander = sorted(viewers, key=lambda each: -workers.count(each.session.worker))
    pid = ready_workers(client)[displaced[0].session.worker]

    _sleep_until_phase(displaced[0], phase)
    killed_at, again_s = kill(pid, displaced)
    time.sleep(SETTLING_CHUNKS * bystander.chunk_s)
    wait_for("workers", lambda: len(ready_workers(client)) == 2)
    until = time.monotonic()
    return {
        "phase": phase,
        "streaming_again_s": again_s,
        "freeze_s": [each.freezes(killed_at, until).longest_s for each in displaced],
        "bystander_freeze_s": bystander.freezes(killed_at, until).longest_s,
        "hub_peak_bytes": _peak_resident_bytes(hub_pid),
    }


def _config(model: type[FullSizeWorld], state_bytes: int, speedup: int) -> dict[str, Any]:
    return {
        "model": model,
        "model_options": {"state_bytes": state_bytes, "speedup": speedup},
        "slots": STREAMS,
        # Or a worker would count the other's slots against its own half of the host.
        "memory_bytes": (STREAMS + 2) * state_bytes,
    }


@contextmanager
def _streaming(model: type[FullSizeWorld], state_bytes: int, speedup: int) -> Iterator[_Scene]:
    with (
        served(workers=2, **_config(model, state_bytes, speedup)) as (runtime, client),
        watching(client, STREAMS, {}) as viewers,
    ):
        wait_for("frames", lambda: all(each.shown for each in viewers))
        yield _Scene(client, viewers, runtime._hub_pid)


def _settle(scene: _Scene) -> None:
    """Wait until no stream has changed its worker for some chunks, or is about to."""

    def places() -> list[tuple[int, bool]]:
        sessions = scene.client.status()["sessions"]
        return [(each["epoch"], each["state"] == "moving") for each in sessions]

    def stays() -> bool:
        before = places()
        time.sleep(SETTLING_CHUNKS * scene.viewers[0].chunk_s)
        return places() == before and not any(is_moving for _, is_moving in before)

    wait_for("the streams to settle", stays)


def _sleep_until_phase(viewer: Viewer, phase: float) -> None:
    began_at = next(each.at for each in reversed(viewer.shown[:]) if each.offset == 0)
    time.sleep((began_at + phase * viewer.chunk_s - time.monotonic()) % viewer.chunk_s)


def check_memory(needed_bytes: int) -> None:
    if needed_bytes > (free_bytes := available_host_bytes()):
        text = f"this takes {needed_bytes} bytes of memory, but {free_bytes} are free"
        raise Error("at_capacity", f"{text}; lower --stand-in-megabytes")


def _peak_resident_bytes(pid: int) -> int:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
