"""Checks that a state which was built again, or moved, is the one that its client last saw.

Each step leaves evidence in its journal entry, and each copy has notes in its skeleton.

- A small state is its own evidence. It replaces whatever a replay comes to, so neither chance nor
  rounding changes it. Of a larger one there is only a digest.
- An output's digest shows what lies outside the state. If a small state's output differs, that is
  put down to chance, unless the model itself has changed since it started.
- A copy notes its state's digest, which shows what `export` and `restore` lose. If no trial has
  cleared the model of keeping a session's data, it also notes the last step, to be done again.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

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
from tempoact.kernels.model import Model, Tree, step_in_form
from tempoact.kernels.state.digests import digest, digest_of_model
from tempoact.kernels.state.small import Packed, pack_small, unpack_small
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
    last_step: tuple[Packed, list[Payload], int, Evidence] | None = None


class Verifier:
    def __init__(self, model: Model, info: ModelInfo, device: Device) -> None:
        def has_own(*methods: str) -> bool:
            return any(getattr(type(model), each) is not getattr(Model, each) for each in methods)

        self._model = model
        self._device = device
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
        # The trials judge by outputs. What they have let pass, such as a cache, is no loss.
        self._compares = info.copies_match and not (self._has_handles and model.example_inputs)
        self._fresh_model = digest_of_model(model) if self._keeps_whole else None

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
            trail.whole = self._whole(state, self._small_bytes)

    def are_intact(self, states: dict[str, Tree]) -> bool:
        """Whether a failed step is known to have changed neither these states nor the model."""
        befores = [(self._trails[address].whole, state) for address, state in states.items()]
        same = (before and before == self._whole(state, _ANY_BYTES) for before, state in befores)
        return self._notes_steps and all(same) and digest_of_model(self._model) == self._fresh_model

    def observe(self, task: local.Task, form: int, state: Tree, output: Payload) -> Evidence:
        trail, evidence = self._trails[task.address], Evidence()
        if self._keeps_whole and trail.is_small:
            has_room = len(output.header) <= SMALL_BYTES  # in the message's header
            most_bytes = self._small_bytes if has_room else SMALL_BYTES
            evidence.whole = self._whole(state, most_bytes)
            trail.is_small = evidence.whole is not None
        if self._lags:
            evidence.state = trail.digest_before
        elif self._is_exact and (self.converts or not evidence.whole):
            evidence.state = self._digest(state)
        self._follow(trail, task, form, evidence)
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
                state = self._from_whole(evidence.whole)
            else:  # that step never came to a state, so another attempt loses nothing
                evidence.whole = None
        if evidence.output is not None and evidence.output != self._digest_output(output):
            if not evidence.whole:
                cause = BY_STEP
            elif digest_of_model(self._model) != self._fresh_model:
                cause = _BY_MODEL
        if evidence.state is not None and not cause:
            actual = trail.digest_before if self._lags else self._digest(state)
            if actual not in (None, evidence.state):
                cause = _BY_REDO if self._has_records else BY_STEP
        self._follow(trail, task, form, evidence)
        return state, self.report(cause)

    # Vectors, which keep their own evidence. One row of each step stands for what the model keeps.

    def digest(self, state: Tree) -> int | None:
        return self._digest(state)

    @property
    def compares_states(self) -> bool:
        return bool(self._compares)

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
        last_step = self._trails[job.address].last_step
        if last_step and (model := digest_of_model(self._model)) != self._fresh_model:
            before, given, form, evidence = last_step
            frames = [[each.header, *map(bytes, each.parts)] for each in given]
            notes.last_step = _LastStep(model, before, frames, form, evidence.output)
        return notes

    def copy_differs(self, task: local.Task, state: Tree, notes: Notes) -> bool:
        if notes.state is not None and self._digest(state) not in (None, notes.state):
            return self.report(BY_EXPORT)
        step = notes.last_step
        if step is None or not self._notes_steps:
            return False
        if not task.is_copy and step.model == digest_of_model(self._model):
            return False  # whatever the model keeps is here too, and another step would spoil it
        with self._attempt():
            value, *events = (Payload(header, tuple(parts)) for header, *parts in step.given)
            self._model.check_input(given := read_input(value, events))
            before = self._from_whole(step.before)
            ((_, output),) = step_in_form(self._model, [before], [given], step.form)
            if self._digest_output(output) == step.output:
                return False
        return self.report(_BY_MODEL)

    def _follow(self, trail: _Trail, task: local.Task, form: int, evidence: Evidence) -> None:
        trail.is_in_step = False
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

    def _digest(self, state: Tree) -> int | None:
        def is_ignored(value: Any) -> bool:
            return value is self._model or (self._has_handles and type(value) in (int, str))

        return digest(state, is_ignored) if self._compares else None

    def _digest_output(self, output: Tree) -> int | None:
        with self._attempt():
            read = read_output(output, self._device, 1, _ANY_BYTES)
            for wait in read.copies:
                wait()
            return digest_payload(read.data)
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
