"""Checks that a state which was built again, or moved, is the one that its client last saw.

Each step leaves evidence in its journal entry, and each copy has notes in its skeleton.

- A small state is its own evidence. It replaces whatever a replay comes to, so neither chance nor
  rounding changes it. Of a larger one there is only a digest.
- An output's digest shows what lies outside the state. If only the output differs, that is put
  down to chance, unless the model itself has changed since it started.
- A copy notes its state's digest, which shows what `export` and `restore` lose. If no trial has
  cleared the model of keeping a session's data, it also notes the last step, to be done again.
- A failed step is tried again only on a state that is seen to be as it was.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from tempoact.actors.messages import local
from tempoact.actors.messages.client import describe_rows
from tempoact.actors.messages.cluster import ModelInfo, Reset
from tempoact.actors.worker.inputs import read_input
from tempoact.actors.worker.outputs import read_output
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.footprint import Footprint
from tempoact.kernels.model import Model, Tree, step_in_form
from tempoact.kernels.state.digests import Reading, read
from tempoact.kernels.state.fields import WHOLE_STATE, fields_of, ties_of
from tempoact.kernels.state.small import Packed, pack_small, unpack_small
from tempoact.kernels.state.ties import split_ties
from tempoact.transport.wire.payload import Payload, pack

SMALL_BYTES = 8 * 1024  # which fits in a message's header, beside a chunk's and an input's
RANDOM_SMALL_BYTES = 64 * 1024  # for a model that is known not to repeat
_MOST_NOTED_INPUT_BYTES = 256 * 1024
_ANY_BYTES = 2**63
_NBYTES = attrgetter("nbytes")

BY_STEP = "the model's step is random, or depends on its batch, and the state is too large to keep"
_BY_MODEL = "the model's step depends on data that is kept outside the state"
_BY_REDO = "the model's record and redo lose something"
BY_EXPORT = "the model's export and restore lose something"
_BY_TIE = "a copy splits parts of the state that share memory"

_log = logging.getLogger("tempoact.executor")


class Evidence(Struct, array_like=True):
    """Journals store this, so add fields only at its end."""

    output: int | None = None
    state: int | None = None
    whole: Packed | None = None


class _LastStep(Struct):
    model: int  # its digest
    before: Packed
    given: list[list[bytes]]  # the input and then its events, each as its header and parts
    form: int
    output: int | None


class Notes(Struct, omit_defaults=True):
    """Saves store these, and each is optional."""

    reset: Reset | None = None  # that no chunk has told of
    state: int | None = None
    last_step: _LastStep | None = None
    ties: list[tuple[str, str]] = []
    rows: int = 0  # if it is a vector


def check_rows(notes: Notes, task: local.Task) -> None:
    if notes.rows != task.rows:
        found, asked = describe_rows(notes.rows), describe_rows(task.rows)
        raise Error("bad_snapshot", f"the file is of {found}, not {asked}")


@dataclass
class _Trail:
    """What is known of one state's last step."""

    is_small: bool = True
    whole: Packed | None = None
    digest_before: int | None = None
    is_in_step: bool = False
    mark: Packed | int | None = None  # all of the state as it is now, or the digest of all
    is_readable: bool = True  # so far, a digest has covered all of it
    last_step: tuple[Packed, list[Payload], int, Evidence] | None = None


class Verifier:
    def __init__(self, model: Model, info: ModelInfo, device: Device, footprint: Footprint) -> None:
        def has_own(*methods: str) -> bool:
            return any(getattr(type(model), each) is not getattr(Model, each) for each in methods)

        self._model = model
        self._device = device
        self._footprint = footprint
        self._trails = defaultdict[str, _Trail](_Trail)
        self._warned: set[str] = set()
        self._is_exact, self._has_records = info.recovery == "replay", info.has_records
        self.converts, self._commits = has_own("export", "restore"), has_own("commit")
        # Such a state names what it has taken, such as a slot, and that differs between copies.
        self._has_handles = self.converts and has_own("close")
        # Evidence is taken before `commit`, which a redo includes, so it is of the state before.
        self._lags = info.has_records and self._commits
        is_simple = not (self._commits or info.has_records or self._has_handles)
        self._notes_steps = info.repeats is None and is_simple and not self.converts
        # An `export` may be slow, so only a model that needs it has one in every step.
        may_export = not self.converts or (info.repeats is False and is_simple)
        self._keeps_whole = self._notes_steps or (self._is_exact and may_export and not self._lags)
        self._small_bytes = RANDOM_SMALL_BYTES if info.repeats is False else SMALL_BYTES
        self._is_tried = info.repeats is not None
        self._is_random = info.repeats is False
        self._spared = frozenset(info.spared)  # such as a cache, which is no loss
        # Only trials on its examples say which fields are handles.
        self._hides_handles = self._has_handles and not (self._is_tried and model.example_inputs)
        self._marks = info.retries and model.steps_in_place is None and not self._has_handles
        self._fresh_model = footprint.read()

    def forget(self, address: str) -> None:
        self._trails.pop(address, None)

    # Steps.

    def expect(self, address: str, state: Tree) -> None:
        """Call before each step or redo."""
        trail = self._trails[address]
        if self._lags and self._is_exact:
            # A failed attempt may have left writes that its retry will overwrite.
            trail.digest_before = None if trail.is_in_step else self._digest(state)
            trail.is_in_step = True
        elif self._notes_steps and trail.is_small and not trail.whole:
            trail.whole = trail.mark = self._whole(state, self._small_bytes)
        if self._marks and trail.mark is None and trail.is_readable:
            trail.mark, trail.is_readable = self._read(state)
            trail.mark = trail.mark if trail.is_readable else None

    def are_spoilt(self, states: dict[str, Tree]) -> bool:
        """Whether a failed step may have changed these states, or what the model keeps of them."""
        if declared := self._model.steps_in_place:
            return True
        marks = [(self._trails[address].mark, state) for address, state in states.items()]
        if any(mark is not None and not self._matches(mark, state) for mark, state in marks):
            return True
        if declared is False:
            return False
        if not (self._marks or self._notes_steps) or any(mark is None for mark, _ in marks):
            return True
        # Trials have shown that it keeps nothing of a session, unless its `export` can fetch that.
        return (self.converts or not self._is_tried) and self._has_model_changed()

    def observe(self, task: local.Task, form: int, state: Tree, output: Payload) -> Evidence:
        trail, evidence = self._trails[task.address], Evidence()
        if self._keeps_whole and trail.is_small:
            has_room = len(output.header) <= SMALL_BYTES  # in the message's header
            most_bytes = self._small_bytes if has_room else SMALL_BYTES
            evidence.whole = self._whole(state, most_bytes)
            trail.is_small = evidence.whole is not None
        mark: Packed | int | None = None if self.converts else evidence.whole
        if self._lags:
            evidence.state = trail.digest_before
        elif self._is_exact and (self.converts or not evidence.whole):
            evidence.state, is_whole = self._compare(state)
            mark = evidence.state if is_whole else None
        self._follow(trail, task, form, evidence, mark)
        return evidence

    def seal(self, evidence: Evidence, output: Payload) -> bytes:
        """Once the output has left the device. Return what a journal keeps. Safe on any thread."""
        if self._notes_steps or (self._is_exact and not self._has_records):
            evidence.output = digest_payload(output)
        return msgspec.msgpack.encode(evidence) if self._is_exact else b""

    def settle(self, task: local.Task, form: int, state: Tree, output: Tree) -> tuple[Tree, bool]:
        """After a replay or a redo, return the state to go on with, and whether it differs."""
        trail, evidence, cause = self._trails[task.address], Evidence(), None
        if task.evidence:
            evidence = msgspec.msgpack.decode(task.evidence, type=Evidence)
        if evidence.whole and evidence.whole != self._whole(state, _ANY_BYTES):
            if not self._commits or self._can_commit(evidence.whole):
                ties, state = self._ties(state), self._from_whole(evidence.whole)
                cause = _BY_TIE if split_ties(state, ties) else None
            else:  # that step never came to a state, so another attempt loses nothing
                evidence.whole = None
        is_whole = False
        if evidence.state is not None and not cause:
            actual, is_whole = (trail.digest_before, False) if self._lags else self._compare(state)
            if actual not in (None, evidence.state):
                cause = _BY_REDO if self._has_records else BY_STEP
        is_unchecked = cause or evidence.output is None
        if not is_unchecked and evidence.output != self._digest_output(output):
            # The state is known to be right, so only what lies outside it could be wrong.
            is_seen = self._is_random or (not self._is_tried and self._fresh_model.is_whole)
            if not (evidence.whole or (is_whole and is_seen and not self._has_handles)):
                cause = BY_STEP
            elif self._has_model_changed():
                cause = _BY_MODEL
        self._follow(trail, task, form, evidence, None if self.converts else evidence.whole)
        return state, self.report(cause)

    # Vectors, which keep their own evidence. One row of each step stands for what the model keeps.

    def digest(self, state: Tree) -> int | None:
        return self._digest(state)

    @property
    def compares_states(self) -> bool:
        return WHOLE_STATE not in self._spared

    def before_sample(self, state: Tree) -> Packed | None:
        return self._whole(state, self._small_bytes) if self._notes_steps else None

    def note_sample(self, address: str, before: Packed, value: Tree, output: Tree) -> None:
        with self._attempt():
            if (given := pack(value)).nbytes <= _MOST_NOTED_INPUT_BYTES:
                evidence = Evidence(self._digest_output(output))
                self._trails[address].last_step = before, [given], 0, evidence

    def sample_differs(self, address: str) -> bool:
        """Whether its rows depend on something that a copy of them lacks."""
        notes = self.describe(local.CopyOut(address, 0, 0, None), None)
        return self.copy_differs(local.Task(address, "", is_copy=True), None, notes)

    # Copies.

    def describe(self, job: local.CopyOut, state: Tree) -> Notes:
        notes = Notes(job.reset, self._digest(state) if self.converts else None)
        notes.ties = self._ties(state)
        last_step = self._trails[job.address].last_step
        if last_step and (model := self._footprint.read().digest) != self._fresh_model.digest:
            before, given, form, evidence = last_step
            frames = [[each.header, *map(bytes, each.parts)] for each in given]
            notes.last_step = _LastStep(model, before, frames, form, evidence.output)
        return notes

    def copy_differs(self, task: local.Task, state: Tree, notes: Notes) -> bool:
        if notes.state is not None and self._digest(state) not in (None, notes.state):
            return self.report(BY_EXPORT)
        if split_ties(state, notes.ties):
            return self.report(_BY_TIE)
        step = notes.last_step
        if step is None or not self._notes_steps:
            return False
        if not task.is_copy and step.model == self._footprint.read().digest:
            return False  # whatever the model keeps is here too, and another step would spoil it
        with self._attempt():
            value, *events = (Payload(header, tuple(parts)) for header, *parts in step.given)
            self._model.check_input(given := read_input(value, events))
            before = self._from_whole(step.before)
            ((_, output),) = step_in_form(self._model, [before], [given], step.form)
            if self._digest_output(output) == step.output:
                return False
        return self.report(_BY_MODEL)

    def _follow(
        self,
        trail: _Trail,
        task: local.Task,
        form: int,
        evidence: Evidence,
        mark: Packed | int | None,
    ) -> None:
        trail.is_in_step, trail.mark = False, None if self._commits else mark
        if self._notes_steps:
            assert task.value is not None
            given, before, trail.whole = [task.value, *task.events], trail.whole, evidence.whole
            fits = sum(map(_NBYTES, given)) <= _MOST_NOTED_INPUT_BYTES
            trail.last_step = (before, given, form, evidence) if before and fits else None

    def _can_commit(self, whole: Packed) -> bool:
        with self._attempt():
            self._model.commit([self._from_whole(whole)])
            return True
        return False

    def _has_model_changed(self) -> bool:
        return self._footprint.read().digest != self._fresh_model.digest

    def _matches(self, mark: Packed | int, state: Tree) -> bool:
        if isinstance(mark, int):
            return self._read(state) == (mark, True)
        return self._whole(state, _ANY_BYTES) == mark

    def _ties(self, state: Tree) -> list[tuple[str, str]]:
        return [] if self._has_handles else ties_of(state, self._spared)

    def _digest(self, state: Tree) -> int | None:
        return self._compare(state)[0]

    def _compare(self, state: Tree) -> tuple[int | None, bool]:
        """The digest of what a copy must keep, and whether that is all of the state."""
        if WHOLE_STATE in self._spared:
            return None, False
        names = self._footprint.field_names
        if self._hides_handles:  # any of these may be one
            return read(state, lambda x: x is self._model or type(x) in (int, str), names)[0], False
        if self._spared:
            return self._read(list(fields_of(state, names, self._spared).values())).digest, False
        return self._read(state)

    def _read(self, state: Tree) -> Reading:
        return read(state, lambda value: value is self._model, self._footprint.field_names)

    def _digest_output(self, output: Tree) -> int | None:
        with self._attempt():
            taken = read_output(output, self._device, 1, _ANY_BYTES)
            for wait in taken.copies:
                wait()
            return digest_payload(taken.data)
        return None

    def _whole(self, state: Tree, most_bytes: int) -> Packed | None:
        try:
            return pack_small(self._model.export(state), most_bytes)
        except Exception as error:  # a snapshot will say why
            self._device.check_after(error)
        return None

    def _from_whole(self, whole: Packed) -> Tree:
        return self._model.restore(unpack_small(whole, self._device.name))

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._device.check_after(error)

    def report(self, cause: str | None) -> bool:
        if cause and cause not in self._warned:
            self._warned.add(cause)
            text = "a session's state came back changed, and its client is told: %s. %s"
            _log.warning(text, cause, "Give the model examples, and run `tempoact check`")
        return cause is not None


def digest_payload(payload: Payload) -> int:
    so_far = xxh3_64_intdigest(payload.header)
    for part in payload.parts:
        so_far = xxh3_64_intdigest(part, so_far)
    return so_far
