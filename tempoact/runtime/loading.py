"""Bringing a model up on its device: load, measure, plan the memory, warm up."""

import logging
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, get_args
from unicodedata import normalize

from tempoact.actors.messages.cluster import ModelInfo, Ready, Recovery
from tempoact.actors.messages.local import Loaded
from tempoact.checks.trials import Verdict, try_model
from tempoact.config import Config
from tempoact.errors import Error, require
from tempoact.kernels.actions import is_declaration, parse_actions
from tempoact.kernels.controls import Controls
from tempoact.kernels.device.backends import Device, open_device
from tempoact.kernels.identity import name_of
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Form, Model, are_valid_forms, has_records, without_autograd
from tempoact.kernels.profile import Profile, read_profile, run_trial
from tempoact.runtime.fitting import fit_config
from tempoact.transport.wire.payload import pack, unpack

_log = logging.getLogger("tempoact.worker")
_RECOVERIES = get_args(Recovery)
_METHODS = [name for name, value in vars(Model).items() if callable(value) and name[0] != "_"]


def choose_device(config: Config, rank: int) -> Device:
    """With device = "cuda", the workers of a host take its GPUs in turn."""
    workers = max(config.max_workers or config.workers, 1)
    if config.device != "cuda":
        return open_device(config.device, workers)
    gpus = max(1, require("torch", "server").cuda.device_count())
    return open_device(f"cuda:{rank % gpus}", math.ceil(workers / gpus))


def load_profile(config: Config, device: Device) -> Profile | None:
    if config.profile is None:
        return None
    profile = read_profile(config.profile)
    _check_profile(config, "device", profile.hardware, device.describe())
    return profile


class Siblings:
    """What a pool's workers in one process find out only once, as they may share a model's data."""

    def __init__(self) -> None:
        self.trying = threading.Lock()
        self.verdicts: dict[str, Verdict] = {}  # by fingerprint
        self.starting = defaultdict[int, threading.Lock](threading.Lock)  # by a model's id
        self.latest: tuple[Callable[[], Model | None], str] = (lambda: None), ""

    def fingerprint(self, model: Model) -> str:
        """That of an instance is taken once, before any session can have left a trace in it."""
        if self.latest[0]() is model:
            return self.latest[1]
        self.latest = weakref.ref(model), (fingerprint := model.fingerprint())
        return fingerprint


def load(model: Model, device: Device, config: Config) -> Config:
    """Return the config as it fits the device. A model may train as it loads, so autograd is on."""
    for name in _METHODS:
        if not callable(getattr(model, name)):
            raise Error("bad_config", f"{type(model).__name__}.{name} must be a method")
    config = fit_config(model, device, config)
    model.load(device.name)
    return config


def bring_up(
    model: Model,
    device: Device,
    config: Config,
    profile: Profile | None,
    siblings: Siblings | None = None,
) -> Loaded:
    siblings = siblings or Siblings()
    with siblings.starting[id(model)]:
        config = load(model, device, config)
        info = describe_model(model, siblings.fingerprint(model))
        if profile:  # other weights take as long
            _check_profile(config, "model", name_of(profile.model), name_of(info.fingerprint))
        is_first = info.fingerprint not in siblings.verdicts
        before = Memory(model, with_data=False) if is_first and model.example_inputs else None
        with without_autograd():
            loaded = _prepare(model, device, config, profile, info, siblings)
        if before:
            before.rewind_generators(shared=not info.repeats)
    return loaded


def _prepare(
    model: Model,
    device: Device,
    config: Config,
    profile: Profile | None,
    info: ModelInfo,
    siblings: Siblings,
) -> Loaded:
    state_bytes = int(model.state_bytes() or 0)
    budget_bytes = plan_budget(model, device, config)
    slots = count_slots(config, budget_bytes, state_bytes)
    max_batch = min(config.max_batch, slots)
    info.rows_take_slots |= config.slots is not None
    model.reserve(slots)
    model.warm_up(max_batch, config.cuda_graphs)
    ready = Ready(info, slots, state_bytes, budget_bytes, device.name, device.describe())
    ready.fast_paths = {str(name): str(path) for name, path in dict(model.fast_paths or {}).items()}
    with siblings.trying:
        if (verdict := siblings.verdicts.get(info.fingerprint)) is None:
            verdict = siblings.verdicts[info.fingerprint] = try_model(
                model, device, info.about, slots=slots, max_batch=max_batch, thorough=False
            )
            for finding in (each for each in verdict.findings if not each.is_unsafe):
                _log.warning("%s: %s", type(model).__name__, finding.text)
    _apply(verdict, model, info, config.max_message_bytes)
    if profile:
        ready.handoff_s = profile.handoff_s
        return Loaded(ready, profile.batch_s, profile.open_s, profile.forms_batch_s(info.forms))
    return _measure_quickly(model, device, ready, max_batch)


def _apply(verdict: Verdict, model: Model, info: ModelInfo, limit_bytes: int) -> None:
    name = type(model).__name__
    for finding in (each for each in verdict.findings if each.is_unsafe):
        raise Error("bad_config", f"{name} cannot be served: {finding.text}")
    if verdict.steps_in_place:
        vars(model)["steps_in_place"] = True
    info.repeats, info.shapes = verdict.repeats, verdict.shapes
    info.spared, info.retries = verdict.spared, verdict.steps_in_place is False
    if verdict.output_bytes > limit_bytes:
        text = "%s's output for its example has %d bytes, but max_message_bytes is %d"
        _log.warning(text, name, verdict.output_bytes, limit_bytes)
    if info.about.nbytes > limit_bytes:  # the hub would hang up on so large a description
        text = "%s's examples have %d bytes, but max_message_bytes is %d, so they cannot be sent"
        _log.warning(text, name, info.about.nbytes, limit_bytes)
        info.about = pack(unpack(info.about) | {"example_init": None, "example_inputs": []})


def _measure_quickly(model: Model, device: Device, ready: Ready, max_batch: int) -> Loaded:
    """A size that is left at 0 is guessed from the others, and serving corrects them all."""
    batch_s, *forms_batch_s = ([0.0] * max_batch for _ in range(len(ready.model.forms) or 1))
    open_s = 0.0
    for size in {1, min(2, max_batch), max_batch} if model.example_inputs else ():
        form_chunks = 2 if size == 1 else int(size == max_batch)
        trial = run_trial(model, device, size, chunks=2, form_chunks=form_chunks)
        batch_s[size - 1], open_s = min(trial.call_s), trial.open_s
        for form_s, calls_s in zip(forms_batch_s, trial.forms_s, strict=True):
            if calls_s:  # a form that seems slower than the usual one has met a cold start
                form_s[size - 1] = min(*calls_s, batch_s[size - 1])
    return Loaded(ready, batch_s, open_s, forms_batch_s)


def describe_model(model: Model, fingerprint: str | None = None) -> ModelInfo:
    """Also put the model's attributes in the one form that the rest of the runtime reads."""
    name = type(model).__name__
    try:
        rate, chunk_items = float(_attribute(model, "rate")), int(_attribute(model, "chunk_items"))
    except (TypeError, ValueError, OverflowError):
        rate, chunk_items = 0.0, 0
    if not 0 < rate < math.inf or chunk_items < 1:
        raise Error("bad_config", f"{name}.rate and {name}.chunk_items must be positive numbers")
    if (recovery := _attribute(model, "recovery")) not in _RECOVERIES:
        raise Error("bad_config", f"{name}.recovery must be one of {', '.join(_RECOVERIES)}")
    inputs, fields = _attribute(model, "example_inputs"), _attribute(model, "init_fields")
    about = {
        "example_init": model.example_init,
        "example_inputs": [inputs] if isinstance(inputs, Mapping) else _as_list(inputs),
        "init_fields": _as_list(fields),
    }
    if required := _as_list(_attribute(model, "required_init_fields")):
        about["required_init_fields"] = required
    vars(model).update(about)
    if model.chunk_items is not chunk_items:  # whether it declares them must stay plain to see
        vars(model)["chunk_items"] = chunk_items
    if model.controls is not None:
        if not isinstance(model.controls, Controls):
            raise Error("bad_config", f"{name}.controls must be a tempoact.Controls")
        about["controls"] = model.controls.to_plain(f"{name}.controls")
    try:
        packed = pack(about)
    except Error as error:
        raise Error(error.code, f"{name}'s examples cannot be sent: {error.message}") from None
    fingerprint = model.fingerprint() if fingerprint is None else fingerprint
    info = ModelInfo(str(fingerprint), rate, chunk_items, recovery, packed)
    info.parts = getattr(fingerprint, "parts", {})
    if (earlier := name_of(info.fingerprint)) != info.fingerprint:
        info.accepted = {earlier: getattr(fingerprint, "name_covers_state", False)}
    info.may_accept = getattr(model.accepts, "__func__", None) is not Model.accepts
    info.rows_take_slots = type(model).reserve is not Model.reserve
    info.forms = _check_forms(model)
    if is_declaration(actions := getattr(model, "actions", None)):
        try:
            info.actions = parse_actions(actions)
        except ValueError as error:
            raise Error("bad_config", f"{name}.{error}") from None
    if has_records(model):
        info.has_records, info.kept_records = True, _kept_records(model)
    if recovery == "rebuild" and not info.kept_records:
        text = f'{name}.recovery is "rebuild", which needs `record`, `redo` and `kept_records`'
        raise Error("bad_config", text)
    return info


def _check_forms(model: Model) -> list[tuple[int, int]]:
    name, forms = type(model).__name__, []
    if not model.forms:
        return []
    with suppress(TypeError, ValueError, OverflowError):
        forms = [(int(items), int(effort)) for items, effort in model.forms]
    if not forms or forms != list(model.forms):
        text = "must be a list of tempoact.Form, with whole numbers for items and effort"
        raise Error("bad_config", f"{name}.forms {text}")
    if not (forms[0][0] == model.chunk_items and are_valid_forms(forms)):
        text = "must differ, have 1 to chunk_items items, and begin with the most items and effort"
        raise Error("bad_config", f"{name}.forms {text}")
    vars(model)["forms"] = [Form(*form) for form in forms]
    return forms


def _kept_records(model: Model) -> tuple[int, int] | None:
    if model.kept_records is None:
        return None
    with suppress(TypeError, ValueError):
        first, latest = model.kept_records
        if first == int(first) >= 0 and latest == int(latest) >= 1:
            return int(first), int(latest)
    text = "must be two whole numbers: how many of the first, and at least 1 of the latest"
    raise Error("bad_config", f"{type(model).__name__}.kept_records {text}")


def _attribute(model: Model, name: str) -> Any:
    """None means the default."""
    value = getattr(model, name)
    return getattr(Model, name) if value is None else value


def _as_list(value: Any) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if several else [value]


def count_slots(config: Config, budget_bytes: int, state_bytes: int) -> int:
    if budget_bytes < state_bytes:
        text = f"a state takes {state_bytes} bytes, but the device has {budget_bytes} to spare"
        raise Error("start_failed", text)
    # One state's worth stays free for a state that is arriving.
    fitting = max(1, budget_bytes // state_bytes - 1) if state_bytes else config.max_sessions
    return min(fitting, config.slots or config.max_sessions, config.max_sessions)


def plan_budget(model: Model, device: Device, config: Config) -> int:
    """What is left for states, after the reserve and the largest batch's workspace."""
    usable_bytes = int((config.memory_bytes or device.free_bytes()) * (1 - config.memory_reserve))
    if not model.example_inputs:
        return usable_bytes
    fitting = max(1, usable_bytes // int(model.state_bytes() or 1))
    size = min(config.max_batch, config.slots or config.max_sessions, fitting)
    model.reserve(size)
    model.warm_up(size, cuda_graphs=False)
    return usable_bytes - device.peak_growth_bytes(lambda: run_trial(model, device, size, chunks=0))


def _check_profile(config: Config, what: str, measured: str, actual: str) -> None:
    if normalize("NFC", measured) != normalize("NFC", actual):
        text = f"{config.profile} was measured on the {what} {measured!r}, but this is {actual!r}"
        raise Error("bad_profile", text)
