"""Opening, copying and watching sessions, through the blocking and the asyncio client."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tempoact.bench.scripting import name_of, served
from tempoact.bench.speed.wide.models import INPUTS, STATES, Holder
from tempoact.bench.speed.wide.timing import Case, timed
from tempoact.sdk.aio import connect_async
from tempoact.sdk.blocking import connect

_PATIENCE_S = 120.0
_VECTOR_ROWS = (16, 4096)


class _Opened(NamedTuple):
    """What `timed` closes."""

    close: Callable[[], object]


class Face(NamedTuple):
    client: Any
    run: Callable[[Any], Any]  # turns what a call returns into its result

    def close(self, session: Any) -> None:
        self.run(session.close())

    def opening(self, call: Callable[[], Any]) -> Callable[[], _Opened]:
        return lambda: _Opened(partial(self.close, self.run(call())))


@contextmanager
def both_clients(address: str) -> Iterator[dict[str, Face]]:
    with closing(asyncio.new_event_loop()) as loop, connect(address, timeout=_PATIENCE_S) as client:
        run = loop.run_until_complete
        other = run(connect_async(address, timeout=_PATIENCE_S))
        try:
            yield {"blocking": Face(client, lambda result: result), "asyncio": Face(other, run)}
        finally:
            run(other.close())


def states(seconds: float, folder: Path) -> Iterator[Case]:
    with (
        served(model=name_of(Holder), workers=2, store=str(folder / "store")) as (runtime, _),
        both_clients(runtime.address) as faces,
    ):
        for size, init in STATES.items():
            for name, face in faces.items():
                for feature, call in _features(face, init, folder / "saved"):
                    yield feature, size, name, timed(call, seconds)


def _features(face: Face, init: Any, path: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each is timed before the next is asked for."""

    def move() -> None:
        workers = {each["id"]: each["worker"] for each in run(client.status())["sessions"]}
        run(client.migrate(session.id, "w1" if workers[session.id] == "w0" else "w0"))

    (client, run), value = face, INPUTS["small"]
    yield "open", face.opening(lambda: client.open(init))
    session = run(client.open(init))
    yield "step with that state", lambda: run(session.step(value)).data
    yield "fork", face.opening(session.fork)
    yield "save", lambda: run(session.save(path))
    yield "restore", face.opening(lambda: client.restore(path))
    move()  # the first makes a channel between the workers
    yield "move", move
    face.close(run(session.fork(name="kept")))
    face.close(session)
    yield "open a name again", face.opening(lambda: client.open(name="kept"))
    run(client.delete("kept"))


def vectors(seconds: float, folder: Path) -> Iterator[Case]:
    with (
        served(model=name_of(Holder), max_batch=64) as (runtime, _),
        both_clients(runtime.address) as faces,
    ):
        for rows in _VECTOR_ROWS:
            for name, face in faces.items():
                for feature, call in _vector_features(face, rows, folder / "vector"):
                    yield feature, f"a vector of {rows:,}", name, timed(call, seconds)


def _vector_features(
    face: Face, rows: int, path: Path
) -> Iterator[tuple[str, Callable[[], object]]]:
    (client, run), value = face, {"joints": np.zeros((rows, 14)), "task": ["fold"] * rows}
    yield "open", face.opening(lambda: client.open_vector(rows))
    vector = run(client.open_vector(rows))
    yield "step", lambda: run(vector.step(value)).data
    yield "reset all rows", lambda: run(vector.reset())
    yield "copy a row to all", lambda: run(vector.copy(0, range(rows)))
    yield "fork", face.opening(vector.fork)
    yield "save", lambda: run(vector.save(path))
    yield "restore", face.opening(lambda: client.restore_vector(path))
    face.close(vector)
