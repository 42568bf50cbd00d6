"""A profile: what one model costs on one kind of device."""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from tempoact.errors import Error
from tempoact.files import encode_json, read_text, write_file
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, are_valid_forms, step_in_form
from tempoact.validation import NonNegativeFloat, NonNegativeInt, PositiveInt, parse_table

FORMAT = "tempoact.profile"
VERSION = 2

_COPY_BYTES_PER_S = 5e9  # about what one core copies within host memory

# Over a tensor channel, in pieces through the hub, or rebuilt from records on the target.
HandoffPath = Literal["channel", "pieces", "rebuild"]

_Positive = Annotated[float, Meta(ge=1e-9)]
_Series = Annotated[list[_Positive], Meta(min_length=1)]


@dataclass(frozen=True)
class FormCosts:
    items: PositiveInt
    effort: int
    batch_s: _Series


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str  # its fingerprint
    hardware: str
    rate: _Positive
    chunk_items: PositiveInt
    batch_s: _Series  # step and commit, for batches of 1, 2, ...
    effort: int = 0  # of the usual form, which `chunk_items` and `batch_s` describe
    forms: list[FormCosts] = field(default_factory=list)  # the others
    commit_share: NonNegativeFloat  # of that time, which comes after the outputs have left
    spread: _Series  # the least and the most that a call takes, over its usual time
    open_s: NonNegativeFloat
    handoff_s: NonNegativeFloat
    state_bytes: NonNegativeInt
    free_bytes: NonNegativeInt  # for states
    # The first release wrote none of these.
    snapshot_s: NonNegativeFloat | None = None  # for which a copy of the state holds its session
    handoff_path: HandoffPath = "channel"
    recovery: Literal["replay", "rebuild", "snapshot", "reopen"] = "replay"
    redo_share: NonNegativeFloat | None = None  # of a call's time; None without records
    kept_records: tuple[NonNegativeInt, PositiveInt] | None = None
    handoff_estimated: bool = False  # from one worker's times, since a second had no room

    @property
    def copy_s(self) -> float:
        """`snapshot_s`, or else a guess that is no longer than a handoff, which also copies."""
        if self.snapshot_s is not None:
            return self.snapshot_s
        return min(self.handoff_s, self.state_bytes / _COPY_BYTES_PER_S)

    def forms_batch_s(self, forms: Sequence[tuple[int, int]]) -> list[list[float]]:
        """The times of each of a model's forms but the first, as far as they were measured."""
        measured = {(form.items, form.effort): form.batch_s for form in self.forms}
        return [measured.get((items, effort), []) for items, effort in forms[1:]]

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        write_file(path, encode_json(document), "bad_profile")


def read_profile(path: str | os.PathLike[str]) -> Profile:
    where = f"cannot use the profile {path}"
    try:
        document = json.loads(read_text(path))
    except (OSError, ValueError, RecursionError) as error:
        raise Error("bad_profile", f"{where}: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error("bad_profile", f"{where}: it is not a tempoact profile")
    if (version := document.get("version")) == 1:  # which knew only the usual form
        document |= {"effort": 0, "forms": []}
    elif version != VERSION:
        text = f"it has version {version!r}, and this reads 1 to {VERSION}"
        raise Error("bad_profile", f"{where}: {text}")
    profile = parse_table(Profile, document, where, "bad_profile", ignore_unknown=True)
    forms = [(form.items, form.effort) for form in profile.forms]
    if not are_valid_forms([(profile.chunk_items, profile.effort), *forms]):
        text = "its 'forms' must differ, and have no more than its 'chunk_items' and its 'effort'"
        raise Error("bad_profile", f"{where}: {text}")
    if profile.recovery == "rebuild" and (profile.redo_share is None or not profile.kept_records):
        text = "a 'recovery' of \"rebuild\" needs 'redo_share' and 'kept_records'"
        raise Error("bad_profile", f"{where}: {text}")
    return dataclasses.replace(profile, rate=document["rate"])  # logs repeat it: 12 is not 12.0


@dataclass(frozen=True)
class Trial:
    """The times of some batches of one size, on sessions opened with the model's examples."""

    step_s: list[float]
    commit_s: list[float]
    open_s: float
    forms_s: list[list[float]] = field(default_factory=list)  # the calls of each other form

    @property
    def call_s(self) -> list[float]:
        return [step + commit for step, commit in zip(self.step_s, self.commit_s, strict=True)]


def run_trial(model: Model, device: Device, size: int, chunks: int, form_chunks: int = 0) -> Trial:
    """Time `chunks` of the usual form, and then `form_chunks` of each other one.

    The first two chunks are not timed: a first chunk is special, and a second one cold.
    """
    started_at = time.perf_counter()
    states = [model.open(deepcopy(model.example_init), seed) for seed in range(size)]
    device.wait()
    trial = Trial([], [], (time.perf_counter() - started_at) / size)

    def time_call(index: int, form: int = 0) -> tuple[float, float]:
        nonlocal states
        example = model.example_inputs[index % len(model.example_inputs)]
        inputs = [deepcopy(example) for _ in states]
        started_at = time.perf_counter()
        states = [state for state, _ in step_in_form(model, states, inputs, form)]
        device.wait()
        stepped_at = time.perf_counter()
        model.commit(states)
        device.wait()
        return stepped_at - started_at, time.perf_counter() - stepped_at

    try:
        for index in range(-2, chunks):
            step_s, commit_s = time_call(index)
            if index >= 0:
                trial.step_s.append(step_s)
                trial.commit_s.append(commit_s)
        for form in range(1, len(model.forms or ())):
            trial.forms_s.append([sum(time_call(index, form)) for index in range(form_chunks)])
    finally:
        for state in states:
            model.close(state)
    return trial
