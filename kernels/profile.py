"""A profile: what one model costs on one kind of device."""

import dataclasses
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model

FORMAT = "tempoact.profile"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    model: str  # its fingerprint
    hardware: str
    rate: float
    chunk_items: int
    batch_s: list[float]  # step and commit, for batches of 1, 2, ...
    commit_share: float  # of that time, which comes after the outputs have left
    spread: list[float]  # the least and the most that a call takes, over its usual time
    open_s: float
    handoff_s: float
    state_bytes: int
    free_bytes: int  # for states

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2) + b"\n")


def read_profile(path: str | os.PathLike[str]) -> Profile:
    try:
        document = orjson.loads(Path(path).read_text("utf-8-sig"))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not a tempoact profile")
        if document.get("version") != VERSION:
            raise ValueError(
                f"it has version {document.get('version')!r}, and this reads {VERSION}"
            )
        names = [each.name for each in dataclasses.fields(Profile)]
        return Profile(**{name: _read_field(name, document.get(name)) for name in names})
    except (OSError, ValueError) as error:
        raise Error("bad_profile", f"cannot use the profile {path}: {error}") from None


def _read_field(name: str, value: Any) -> Any:
    def is_number(each: Any, least: float = 0.0) -> bool:
        return type(each) in (int, float) and least <= each < math.inf

    if name in ("model", "hardware"):
        valid = isinstance(value, str)
    elif name in ("batch_s", "spread"):
        valid = isinstance(value, list) and bool(value) and all(is_number(x, 1e-9) for x in value)
    elif name in ("chunk_items", "state_bytes", "free_bytes"):
        valid = is_number(value, 1 if name == "chunk_items" else 0) and value == int(value)
        value = int(value) if valid else value  # a data frame writes 12 as 12.0
    else:
        valid = is_number(value, 1e-9 if name == "rate" else 0.0)
    if not valid:
        raise ValueError(f"'{name}' is missing or impossible: {value!r:.60}")
    return value


@dataclass(frozen=True)
class Trial:
    """The times of some batches of one size, on sessions opened with the model's examples."""

    step_s: list[float]
    commit_s: list[float]
    open_s: float

    @property
    def call_s(self) -> list[float]:
        return [step + commit for step, commit in zip(self.step_s, self.commit_s, strict=True)]


def run_trial(model: Model, device: Device, size: int, chunks: int) -> Trial:
    """The first two chunks are not timed: a first chunk is special, and a second one cold."""
    started_at = time.perf_counter()
    states = [model.open(model.example_init, seed) for seed in range(size)]
    device.wait()
    trial = Trial([], [], (time.perf_counter() - started_at) / size)
    try:
        for index in range(-2, chunks):
            inputs = [model.example_inputs[index % len(model.example_inputs)]] * size
            started_at = time.perf_counter()
            states = [state for state, _ in model.step(states, inputs)]
            device.wait()
            stepped_at = time.perf_counter()
            model.commit(states)
            device.wait()
            if index >= 0:
                trial.step_s.append(stepped_at - started_at)
                trial.commit_s.append(time.perf_counter() - stepped_at)
    finally:
        for state in states:
            model.close(state)
    return trial
