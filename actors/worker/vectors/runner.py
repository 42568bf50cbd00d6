"""The executor's vectors. To its session, each call on one is like a call on any state.

Such a call is many calls into the model, so it runs in slices, and the batcher puts other work
between them. The session hears nothing until the last, and so copies no half-made vector.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import Call, ModelInfo
from tempoact.actors.worker.driver import Driver
from tempoact.actors.worker.inputs import check_required
from tempoact.actors.worker.transfers import Exporter
from tempoact.actors.worker.vectors.commands import read_command
from tempoact.actors.worker.vectors.rows import EMPTY, Rows, Tools, Work
from tempoact.actors.worker.vectors.turn import Evidence, Spoilt, Turn
from tempoact.actors.worker.verifier import BY_STEP, Notes, check_rows
from tempoact.errors import Code, Error, describe
from tempoact.kernels.model import Tree
from tempoact.kernels.state.skeletons import read_notes, unflatten
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import unpack

_SHARED_SLICE_S = 0.005  # while other sessions are on the worker
_SHARED_SLICE_CHUNKS = 1 / 8  # which is half of the most that a stream keeps in reserve
_OWN_SLICE_S = 0.05
_SLICE_ROWS = 256  # and one call more, since its calls must fit in one report to the hub

_log = logging.getLogger("tempoact.executor")


@dataclass
class _Vector:
    rows: Rows
    work: Work | None = None  # that is under way
    turn: Turn | None = None  # of that work
    copying: Work | None = None


class _Exported:
    """To the exporter, a model whose `export` has already run."""

    def __init__(self) -> None:
        self.tree: dict[str, Tree] = {}
        self.error: Exception | None = None

    def export(self) -> Tree:
        if self.error:
            raise self.error
        return self.tree


class Vectors:
    def __init__(
        self,
        tools: Tools,
        driver: Driver,
        info: ModelInfo,
        max_output_bytes: int,
        measure: Callable[[Tree], int],
    ) -> None:
        self.held: dict[str, _Vector] = {}  # by address
        self.rows = 0  # of them all
        self._tools = tools
        self._driver = driver
        self._max_output_bytes = max_output_bytes
        self._measure = measure
        self._exporter = Exporter(_Exported, tools.device, driver, info.fingerprint)
        self._replays_exactly = info.has_journal and bool(info.repeats)
        self._shared_slice_s = min(_SHARED_SLICE_S, _SHARED_SLICE_CHUNKS * info.chunk_s)
        # Of the slice at hand.
        self._answers: list[Message] = []
        self._calls: list[Call] = []
        self._called_rows = 0
        self._resumed_at = 0.0

    def run(self, job: local.Slice, *, is_alone: bool) -> tuple[list[Message], local.Finished]:
        """Return what the session is told, and what the batcher is."""
        [task], now = job.tasks, self._driver.now
        self._answers, self._calls, self._called_rows = [], [], 0
        self._resumed_at = started_at = now()
        until = started_at + (_OWN_SLICE_S if is_alone else self._shared_slice_s)
        vector = self.held.get(task.address) if job.is_continued else self._begin(job)
        if vector is None or vector.work is None:  # its session has gone
            return [], local.Finished([], 0.0)
        for _ in vector.work:
            self._resumed_at = now()
            if self._resumed_at >= until or self._called_rows > _SLICE_ROWS:
                break
        else:
            vector.work = None
        finished = local.Finished(self._calls, now() - started_at, is_partial=bool(vector.work))
        if turn := vector.turn:
            finished.out_of_memory, turn.out_of_memory = turn.out_of_memory, False
            vector.turn = turn if vector.work else None
        return self._answers, finished

    def copy_out(self, job: local.CopyOut) -> bool:
        """For one slice. Return whether the same job must come again."""
        vector, until = self.held[job.address], self._driver.now() + self._shared_slice_s
        vector.copying = vector.copying or self._copy(job, vector.rows)
        for count, _ in enumerate(vector.copying, start=1):
            if count >= _SLICE_ROWS or self._driver.now() >= until:
                return True
        vector.copying = None
        return False

    def free(self, address: str) -> None:
        if vector := self.held.pop(address, None):
            self.rows, vector.work = self.rows - vector.rows.count, None
            for row in range(vector.rows.count):
                vector.rows.close(row)

    def _copy(self, job: local.CopyOut, rows: Rows) -> Work:
        exported = _Exported()
        try:
            yield from rows.export(exported.tree)
        except Exception as error:
            exported.error = error
        notes = self._tools.verifier.describe(job, None)
        notes.rows, notes.state = rows.count, None  # each row has notes of its own
        self._exporter.copy_out(job, exported, notes)

    def _begin(self, job: local.Slice) -> _Vector | None:
        [task] = job.tasks
        if job.work in ("open", "restore"):
            self.held[task.address] = _Vector(Rows(self._tools, task.rows, task.value, task.seed))
            self.rows += task.rows
        if vector := self.held.get(task.address):
            do = {"step": self._apply, "redo": self._redo}.get(job.work, self._build)
            vector.work = do(job, task, vector)
        return vector

    def _build(self, job: local.Slice, task: local.Task, vector: _Vector) -> Work:
        rows, verifier, notes, nbytes = vector.rows, self._tools.verifier, Notes(), None
        try:
            if staged := task.staged:
                check_rows(notes := read_notes(staged.skeleton, Notes), task)
                tree = unflatten(staged.skeleton, staged.buffers, self._tools.device.name)
            for _ in rows.restore(tree) if staged else self._open(task, rows):
                nbytes = self._check_room(task, rows) if nbytes is None else nbytes
                yield
            differs = rows.take_differs() | verifier.copy_differs(task, None, notes)
            if task.reseed is not None:
                yield from rows.reseed_all(task.reseed)
            self._tools.device.wait()
        except Exception as error:
            self._tools.device.check_after(error)
            if not isinstance(error, ValueError | Error):
                _log.warning("the model could not %s a vector", job.work, exc_info=error)
            refusal: Code = "bad_input" if job.work == "open" else "bad_snapshot"
            self._break(task, error, refusal if isinstance(error, ValueError) else "model_error")
        else:
            nbytes = max(nbytes or 0, sum(map(len, staged.buffers)) if staged else 0)
            self._answers.append(local.Built(task.address, nbytes, differs, notes.reset))

    def _open(self, task: local.Task, rows: Rows) -> Work:
        assert task.value is not None
        check_required(unpack(task.value), self._tools.model)
        for row in range(rows.count):
            rows.open(row, task.seed + row)
            yield

    def _check_room(self, task: local.Task, rows: Rows) -> int:
        """By its first state, before the others could exhaust the device. Return its size."""
        first = next(row for row, status in enumerate(rows.status) if status != EMPTY)
        nbytes = rows.count * (row_bytes := self._measure(rows.states[first]))
        if task.room_bytes is not None and nbytes > task.room_bytes:
            text = f"no worker has room for {rows.count} states of {row_bytes} bytes"
            raise Error("at_capacity", f"{text}; at most {task.room_bytes} bytes are free")
        return nbytes

    def _apply(self, job: local.Slice, task: local.Task, vector: _Vector) -> Work:
        started_at, turn = self._driver.now(), self._new_turn(job, task, vector)
        is_exact = self._replays_exactly
        try:
            yield from turn.apply(on_probation=job.on_probation, replays_exactly=is_exact)
        except Error as error:
            self._answers.append(local.StepFailed(error.code, error.message))
        except Spoilt as spoilt:
            cause = spoilt.error
            if spoilt.would_recur:
                self._answers.append(local.StepFailed(cause.code, cause.message, spoilt=True))
            self._break(task, cause, "model_error", guilty=False)
        else:
            compute_s = self._driver.now() - started_at
            size = max(map(len, turn.evidence.batches), default=0)
            stepped = local.Stepped(
                turn.data, task.rows, False, task.address, started_at, compute_s, size
            )
            stepped.evidence = msgspec.msgpack.encode(turn.evidence)
            self._answers.append(stepped)

    def _redo(self, job: local.Slice, task: local.Task, vector: _Vector) -> Work:
        turn = self._new_turn(job, task, vector)
        try:
            earlier = msgspec.msgpack.decode(task.evidence, type=Evidence)
            yield from turn.redo(earlier)
        except Exception as error:
            self._tools.device.check_after(error)
            _log.warning("a vector's step could not be done again", exc_info=error)
            self._break(task, error, "model_error")
        else:
            found = turn.evidence
            is_same = (found.states, found.output) == (earlier.states, earlier.output)
            differs = self._tools.verifier.report(None if is_same else BY_STEP)
            self._answers.append(local.Redone(task.address, differs))

    def _new_turn(self, job: local.Slice, task: local.Task, vector: _Vector) -> Turn:
        def note_call(items: list[int], is_ok: bool) -> None:
            graphs, sessions = self._tools.model.graphs, [task.session] * len(items)
            times, mode = (self._resumed_at, self._driver.now()), graphs.mode if graphs else "eager"
            self._calls.append(Call(*times, sessions, items, mode, "ok" if is_ok else "error"))
            self._called_rows += len(items)

        assert task.value is not None
        read, limits = (
            partial(read_command, task.value, task.rows),
            (job.max_batch, self._max_output_bytes),
        )
        vector.turn = Turn(self._tools, task.address, vector.rows, read, *limits, note_call)
        return vector.turn

    def _break(
        self, task: local.Task, error: Exception, code: Code, *, guilty: bool = True
    ) -> None:
        self.free(task.address)
        self._tools.verifier.forget(task.address)
        failure = describe(error, code)
        self._answers.append(local.Broken(failure.code, failure.message, guilty))
