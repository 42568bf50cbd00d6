"""`tempoact demo`: several players, each walking through a world of its own."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tempoact.bench.scripting import print_table
from tempoact.cli.arguments import Commands, Options, add_command, positive, whole
from tempoact.config import load_config
from tempoact.errors import Error, require
from tempoact.files import replacing
from tempoact.runtime.serving import start
from tempoact.sdk.blocking import Session, connect

_MOVES = ("W", "W", "WJ", "WL", "J", "L", "WA", "WD")
_FRAMES_PER_MOVE = 24
_PICTURE_FRAMES = 96
_PICTURE_COLUMNS = 4


class _Walk(NamedTuple):
    shown_s: list[float]  # each frame's time, from the first input
    pictures: list[np.ndarray]


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "demo", demo)
    parser.add_argument(
        "--sessions", type=whole, default=8, help="the number of players (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds", type=positive, default=20.0, help="how long they play (default: %(default)g)"
    )
    parser.add_argument(
        "--picture", type=Path, metavar="FILE.gif", help="save what they saw, side by side"
    )


def demo(options: Options) -> None:
    """Serve the small built-in world to several simulated players, and show what they got."""
    if options.sessions < 1:
        raise Error("bad_config", "--sessions must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    config = load_config("demo", {"isolation": "process"})
    starting = partial(print, f"starting {config.workers} workers at", flush=True)
    with start(config, listening=starting) as runtime:
        print(f"serving {options.sessions} sessions for {options.seconds:g} s\n", flush=True)
        # The client closes first, which ends the walks if the demo is interrupted.
        with ThreadPoolExecutor(options.sessions) as pool, connect(runtime.address) as client:
            sessions = [client.open(seed=seed, adaptive=True) for seed in range(options.sessions)]
            seeds, durations_s = range(len(sessions)), [options.seconds] * len(sessions)
            walks = list(pool.map(_walk, sessions, seeds, durations_s))
            workers = client.status()["workers"]
    print_table(list(map(_describe, seeds, sessions, walks)))
    print()
    for worker in workers:
        sizes = ", ".join(f"{calls} of {size}" for size, calls in worker["batch_sizes"].items())
        print(f"{worker['id']}: busy {worker['busy_s']:.1f} s; batches: {sizes or 'none'}")
    if options.picture:
        _save_picture(walks, sessions[0].rate, options.picture)
        print(f"picture: {options.picture}")


def _walk(session: Session, seed: int, duration_s: float) -> _Walk:
    shown_s: list[float] = []
    pictures, chance, started_at = [], random.Random(seed), time.monotonic()
    session.send({"keys": chance.choice(_MOVES)})
    for count, frame in enumerate(session.frames(timeout=30), start=1):
        shown_s.append(time.monotonic() - started_at)
        if count <= _PICTURE_FRAMES:
            pictures.append(frame["frames"])
        if shown_s[-1] >= duration_s:
            session.pause()
            break
        if count % _FRAMES_PER_MOVE == 0:
            session.send({"keys": chance.choice(_MOVES)})
    return _Walk(shown_s, pictures)


def _describe(seed: int, session: Session, walk: _Walk) -> dict[str, object]:
    gaps_s = np.diff(walk.shown_s)
    return {
        "seed": seed,
        "worker": session.worker,
        "frames": len(walk.shown_s),
        "frames/s": f"{1 / gaps_s.mean() if gaps_s.size else 0:.1f}",
        "first frame": f"{min(walk.shown_s, default=0) * 1000:.0f} ms",
        "longest gap": f"{gaps_s.max(initial=0) * 1000:.0f} ms",
        "dropped chunks": session.dropped_chunks,
    }


def _save_picture(walks: list[_Walk], rate: float, path: Path) -> None:
    image = require("PIL.Image", "server")
    columns = min(len(walks), _PICTURE_COLUMNS)
    sheets = []
    for moment in zip(*(walk.pictures for walk in walks), strict=False):
        tiles = [np.pad(tile, ((1, 1), (1, 1), (0, 0))) for tile in moment]
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
        rows = [np.hstack(tiles[at : at + columns]) for at in range(0, len(tiles), columns)]
        sheets.append(image.fromarray(np.vstack(rows)))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, "bad_config") as file:
        sheets[0].save(
            file, "GIF", save_all=True, append_images=sheets[1:], duration=1000 / rate, loop=0
        )
