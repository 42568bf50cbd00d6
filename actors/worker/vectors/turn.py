"""One input of a vector, applied to its rows or done again from the journal.

A batch that fails is stepped again row by row, so only a row that fails alone gets an error. If the
model steps in place, the failure has spoilt the whole batch, and there are two ways back:

- Where a replay is exact, the vector is given up, and the hub rebuilds it like any session. The
  input then comes again, on probation. So a step that goes well pays nothing.
- On probation, and where a replay would not be exact, each batch is backed up before its call.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from tempoact.actors.worker.vectors.commands import Command, Copy, Reset, Step
from tempoact.actors.worker.vectors.outputs import Block, Joiner, read_blocks
from tempoact.actors.worker.vectors.rows import EMPTY, ENDED, LIVE, Backup, Rows, Tools, Work
from tempoact.actors.worker.verifier import digest_payload
from tempoact.errors import Code, Error, describe
from tempoact.kernels.device.backends import is_out_of_memory
from tempoact.kernels.model import Final, Model, Pause, Tree, check_reseeds
from tempoact.transport.wire.columns import split
from tempoact.transport.wire.payload import Payload, pack

_MESSAGE_BYTES = 500  # of a row's error, so that those of all rows fit in any frame
_NO_STATE = "it has lost its state to an earlier error; reset it, or copy another row to it"

_log = logging.getLogger("tempoact.executor")


class Evidence(Struct, array_like=True):
    """Journals store this, so add fields only at its end.

    A failure may not come again, and rounding depends on the batch, so a replay is told of both.
    """

    batches: list[list[int]] = msgspec.field(default_factory=list)  # that went well
    emptied: list[int] = msgspec.field(default_factory=list)
    states: int = 0
    output: int = 0


class Spoilt(Exception):
    """The vector is neither as it was nor as it should be."""

    def __init__(self, error: Error, *, would_recur: bool) -> None:
        self.error, self.would_recur = error, would_recur


class Turn:
    def __init__(
        self,
        tools: Tools,
        address: str,
        rows: Rows,
        read: Callable[[], Command],
        max_batch: int,
        max_output_bytes: int,
        note_call: Callable[[list[int], bool], None],
    ) -> None:
        """`note_call` hears each row's items as a call of `step` ends, and whether it went well."""
        self.evidence = Evidence()
        self.out_of_memory = False
        self.data: Payload | None = None
        self._tools = tools
        self._address = address
        self._model = model = tools.model
        self._rows = rows
        self._read = read
        self._max_batch = max_batch
        self._max_output_bytes = max_output_bytes
        self._note_call = note_call
        self._has_keys = type(model).batch_key is not Model.batch_key
        self._commits = type(model).commit is not Model.commit
        self._in_place = model.steps_in_place is not False
        self._is_committing = self._has_logged = False
        self._has_restored = False  # some row, from a backup
        self._inputs: list[Tree] = []
        self._spare_inputs: list[Tree] = []  # for retries, since the model may change its inputs
        self._blocks: list[Block] = []
        self._paused = np.zeros(rows.count, bool)
        self._errors: dict[int, Error] = {}

    def apply(self, *, on_probation: bool, replays_exactly: bool) -> Work:
        """Raise Error if nothing has changed, and otherwise Spoilt."""
        if isinstance(command := self._read(), Step):
            is_careful = (self._in_place or self._commits) and on_probation
            is_careful |= self._in_place and not replays_exactly
            yield from self._step(command, is_careful=is_careful)
        else:
            yield from self._replace(command, None)
        yield from self._digest_states(command)
        differs = self._has_restored and self._tools.verifier.sample_differs(self._address)
        try:
            self._tools.sharing.compare()
            self._finish(differs=self._rows.take_differs() or differs)
        except Error as error:
            raise Spoilt(error, would_recur=True) from None

    def redo(self, earlier: Evidence) -> Work:
        if isinstance(command := self._read(), Step):
            self._inputs = split(command.value, self._rows.count)
            for batch in (each for rows in earlier.batches for each in self._batches(rows)):
                self._call(batch)
                yield
            for row in earlier.emptied:
                self._rows.close(row)
        else:
            yield from self._replace(command, set(earlier.emptied))
        yield from self._digest_states(command)
        self._rows.take_differs()  # which the first time has told
        self._finish(differs=False)

    def _digest_states(self, command: Command) -> Work:
        changed = list(chain(*self.evidence.batches)) if isinstance(command, Step) else command.rows
        self.evidence.states = yield from self._rows.digest(changed)

    # Steps.

    def _step(self, step: Step, *, is_careful: bool) -> Work:
        rows, errors = self._rows, self._errors
        self._inputs = split(step.value, rows.count)
        live = [row for row, status in enumerate(rows.status) if status == LIVE]
        if EMPTY in rows.status:
            empty = (row for row, status in enumerate(rows.status) if status == EMPTY)
            errors |= dict.fromkeys(empty, Error("lost", _NO_STATE))
        if type(self._model).check_input is not Model.check_input:
            for start in range(0, len(live), self._max_batch):
                self._check(live[start : start + self._max_batch])
                yield
            live = [row for row in live if row not in errors]
            self._inputs = self._read_inputs()  # a replay has no check that could change them
        for batch in self._batches(live):
            if is_careful:
                yield from self._step_with_backups(batch)
            else:
                yield from self._step_batch(batch, None)
        if len(errors) == rows.count and not self.evidence.emptied:
            raise Error(errors[0].code, f"every row failed; row 0: {errors[0].message}")

    def _read_inputs(self) -> list[Tree]:
        step = self._read()
        assert isinstance(step, Step)
        return split(step.value, self._rows.count)

    def _check(self, rows: list[int]) -> None:
        for row in rows:
            try:
                self._model.check_input(self._inputs[row])
            except Exception as error:
                self._errors[row] = describe(error, "bad_input")

    def _batches(self, rows: list[int]) -> Iterator[list[int]]:
        by_key: dict[Hashable, list[int]] = {} if self._has_keys else {None: rows}
        for row in rows if self._has_keys else ():
            by_key.setdefault(self._rows.keys[row], []).append(row)
        for alike in by_key.values():
            for start in range(0, len(alike), self._max_batch):
                yield alike[start : start + self._max_batch]

    def _step_with_backups(self, batch: list[int]) -> Work:
        backups = {}
        for row in batch:
            try:
                backups[row] = self._rows.back_up(row)
            except Exception as error:  # so it runs alone, where it can spoil only itself
                self._tools.device.check_after(error)
                yield from self._step_batch([row], {})
            yield
        if backups:
            yield from self._step_batch(list(backups), backups)

    def _step_batch(self, batch: list[int], backups: dict[int, Backup] | None) -> Work:
        error = self._attempt(batch)
        yield
        if error is None:
            return
        if len(batch) == 1:
            self._errors[batch[0]] = error
        if self._in_place or self._is_committing:
            if backups is None:
                raise Spoilt(error, would_recur=False)
            for row in batch:
                self._put_back(row, backups.get(row))
                yield
        for row in batch if len(batch) > 1 else ():
            if self._rows.status[row] == LIVE:
                self._spare_inputs = self._spare_inputs or self._read_inputs()
                self._inputs[row] = self._spare_inputs[row]
                yield from self._step_batch([row], backups)

    def _attempt(self, batch: list[int]) -> Error | None:
        """It returns before any retry, since the traceback pins the batch's memory."""
        try:
            self._note_call(self._call(batch), True)
        except Exception as error:
            self._tools.device.check_after(error)
            self._note_call([0] * len(batch), False)
            self.out_of_memory |= is_out_of_memory(error)
            if len(batch) == 1 and not self._has_logged:
                self._has_logged = True
                _log.warning("the model's step failed in a row of a vector", exc_info=error)
            return describe(error, "model_error")
        return None

    def _call(self, batch: list[int]) -> list[int]:
        """Return each row's items."""
        rows, model, self._is_committing = self._rows, self._model, False
        before, inputs = [rows.states[row] for row in batch], [self._inputs[row] for row in batch]
        sample = None if self._blocks else self._tools.verifier.before_sample(before[0])
        given = deepcopy(inputs[0]) if sample else None  # the model may change its input
        states, outputs = _unzip(list(model.step(before, inputs)), len(batch))
        blocks = read_blocks(model, batch, outputs, self._max_output_bytes // rows.count)
        keys = () if self._commits else self._keys_of(states)
        if sample:
            self._tools.verifier.note_sample(self._address, sample, given, outputs[0])

        self._is_committing = True
        for row, state in zip(batch, states, strict=True):
            rows.states[row] = state
        if self._commits:
            model.commit(list(states))
            keys = self._keys_of(states)  # as the next step will find them
        self._tools.device.wait()

        for row, key in zip(batch, keys, strict=True) if keys else ():
            rows.keys[row] = key
        if set(map(type, outputs)) != {dict}:
            for row, output in zip(batch, outputs, strict=True):
                rows.status[row] = ENDED if isinstance(output, Final) else LIVE
                self._paused[row] = isinstance(output, Pause)
        self._blocks += blocks
        self.evidence.batches.append(batch)
        return [blocks[0].items] * len(batch) if len(blocks) == 1 else [x.items for x in blocks]

    def _keys_of(self, states: Sequence[Tree]) -> tuple[Hashable, ...]:
        hash(keys := tuple(map(self._model.batch_key, states)) if self._has_keys else ())
        return keys

    def _put_back(self, row: int, backup: Backup | None) -> None:
        try:
            if backup is None:
                raise self._errors[row]
            self._rows.put_back(row, backup)
            self._has_restored = True
        except Exception as error:
            self._lose(row, error, "model_error")

    # Resets and copies.

    def _replace(self, command: Reset | Copy, emptied: set[int] | None) -> Work:
        """In a replay, `emptied` has the rows that failed before, and no other may fail."""
        rows, seeds, backups = self._rows, command.seeds, {}
        if isinstance(command, Copy):
            if seeds is not None:
                check_reseeds(self._model)
            # All are read first, since a source may also be a target.
            for source in dict.fromkeys(command.sources):
                backups[source] = self._back_up_source(source)
                yield
        elif seeds is None:
            seeds = list(map(rows.next_seed, command.rows))
        for at, row in enumerate(command.rows):
            try:
                if emptied and row in emptied:
                    rows.close(row)
                elif isinstance(command, Copy):
                    rows.put_back(row, backups[command.sources[at]])
                    self._has_restored = True
                    if seeds:
                        rows.reseed(row, seeds[at])
                elif seeds:
                    rows.open(row, seeds[at])
            except Exception as error:
                if emptied is not None:
                    raise
                self._lose(row, error, "bad_input" if type(error) is ValueError else "model_error")
            yield
        self._tools.device.wait()

    def _back_up_source(self, row: int) -> Backup:
        if self._rows.status[row] == EMPTY:
            raise Error("bad_input", f"row {row} cannot be copied: {_NO_STATE}")
        try:
            return self._rows.back_up(row)
        except Exception as error:
            self._tools.device.check_after(error)
            failure = describe(error, "model_error")
            raise Error(failure.code, f"row {row} cannot be copied: {failure.message}") from None

    def _lose(self, row: int, error: Exception, code: Code) -> None:
        self._tools.device.check_after(error)
        self._rows.close(row)
        self.evidence.emptied.append(row)
        failure = describe(error, code)
        self._errors[row] = Error(failure.code, f"it has lost its state: {failure.message}")

    # The chunk.

    def _finish(self, *, differs: bool) -> None:
        rows, items = self._rows, np.zeros(self._rows.count, np.int32)
        by_items: dict[int, list[int]] = {}
        for block in self._blocks:
            by_items.setdefault(block.items, []).extend(block.rows)
        for count, made in by_items.items():
            items[made] = count
        output: dict[str, Any] = {
            "data": Joiner(rows.count, self._max_output_bytes).join(self._blocks),
            "items": items,
            "final": np.frombuffer(rows.status, np.uint8) == ENDED,
            "paused": self._paused,
        }
        self.data = pack(output, borrow_read_only=True)
        self.evidence.output = digest_payload(self.data)
        if self._errors or differs:  # which no replay repeats
            listed = [(row, *_shorten(self._errors[row])) for row in sorted(self._errors)]
            output |= {"errors": msgspec.msgpack.encode(listed), "rebuilt": differs}
            self.data = pack(output, borrow_read_only=True)


def _unzip(results: list[Any], count: int) -> tuple[Sequence[Tree], Sequence[Any]]:
    kinds = set(map(type, results))
    are_pairs = kinds == {tuple} or all(issubclass(kind, tuple | list) for kind in kinds)
    if len(results) != count or not are_pairs or set(map(len, results)) != {2}:
        raise Error("model_error", "step must return one (state, output) for each session")
    states, outputs = zip(*results, strict=True)
    return states, outputs


def _shorten(error: Error) -> tuple[Code, str]:
    return error.code, error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
