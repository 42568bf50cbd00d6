"""Bringing a model up on its device: load, measure, plan the memory, warm up."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, get_args
from unicodedata import normalize

from tempoact.actors.messages.cluster import ModelInfo, Ready, Recovery
from tempoact.actors.messages.local import Loaded
from tempoact.config import Config
from tempoact.errors import Error, describe, require
from tempoact.kernels.controls import Controls
from tempoact.kernels.device.backends import Device, open_device
from tempoact.kernels.dry_run import find_export_error, first_output, signature, spoils_states
from tempoact.kernels.model import Form, Model, are_valid_forms, has_records
from tempoact.kernels.profile import Profile, read_profile, run_trial
from tempoact.kernels.state.skeletons import state_bytes as count_bytes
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


def bring_up(model: Model, device: Device, config: Config, profile: Profile | None) -> Loaded:
    for name in _METHODS:
        if not callable(getattr(model, name)):
            raise Error("bad_config", f"{type(model).__name__}.{name} must be a method")
    config = fit_config(model, device, config)
    model.load(device.name)
    info = describe_model(model)
    if profile:
        _check_profile(config, "model", profile.model, info.fingerprint)
    state_bytes = int(model.state_bytes() or 0)
    budget_bytes = plan_budget(model, device, config)
    slots = count_slots(config, budget_bytes, state_bytes)
    max_batch = min(config.max_batch, slots)
    model.reserve(slots)
    model.warm_up(max_batch, config.cuda_graphs)
    ready = Ready(info, slots, state_bytes, budget_bytes, device.name, device.describe())
    ready.fast_paths = {str(name): str(path) for name, path in dict(model.fast_paths or {}).items()}
    _fit_examples(model, info, config.max_message_bytes)
    if model.example_inputs:
        info.shapes = _learn_shapes(model, config.max_message_bytes)
        try:
            _dry_run(model, device)
        except Exception as error:
            device.check_after(error)
            text = "could not find out whether %s steps in place; set its steps_in_place"
            _log.warning(text, type(model).__name__, exc_info=error)
    if profile:
        ready.handoff_s = profile.handoff_s
        return Loaded(ready, profile.batch_s, profile.open_s, profile.forms_batch_s(info.forms))
    return _measure_quickly(model, device, ready, max_batch)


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


def describe_model(model: Model) -> ModelInfo:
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
    vars(model).update(about, chunk_items=chunk_items)
    if model.controls is not None:
        if not isinstance(model.controls, Controls):
            raise Error("bad_config", f"{name}.controls must be a tempoact.Controls")
        about["controls"] = model.controls.to_plain(f"{name}.controls")
    try:
        packed = pack(about)
    except Error as error:
        raise Error(error.code, f"{name}'s examples cannot be sent: {error.message}") from None
    info = ModelInfo(str(model.fingerprint()), rate, chunk_items, recovery, packed)
    info.forms = _check_forms(model)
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


def _fit_examples(model: Model, info: ModelInfo, limit_bytes: int) -> None:
    """The hub would hang up on a worker whose description is too large for a message."""
    if info.about.nbytes > limit_bytes:
        text = "%s's examples have %d bytes, but max_message_bytes is %d, so they cannot be sent"
        _log.warning(text, info.fingerprint, info.about.nbytes, limit_bytes)
        info.about = pack(unpack(info.about) | {"example_init": None, "example_inputs": []})


def _learn_shapes(model: Model, limit_bytes: int) -> dict[str, str]:
    """An output's first axis is left out, since the number of its items may vary."""
    output = signature(first := first_output(model), "an item of output", from_axis=1)
    if output and (nbytes := count_bytes(dict(first))) > limit_bytes:
        text = "%s's output for its example has %d bytes, but max_message_bytes is %d"
        _log.warning(text, model.fingerprint(), nbytes, limit_bytes)
    return signature(model.example_inputs[0], "input") | output


def _dry_run(model: Model, device: Device) -> None:
    name = type(model).__name__
    if error := find_export_error(model, device):
        _log.warning(
            "%s's sessions cannot be saved, forked, moved or snapshotted: %s",
            name,
            describe(error, "model_error").message,
        )
    if model.steps_in_place is None and spoils_states(model, device):
        vars(model)["steps_in_place"] = True
        _log.info("%s steps in place, so a failed batch is rebuilt and not retried", name)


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
    size = min(config.max_batch, max(1, usable_bytes // int(model.state_bytes() or 1)))
    model.reserve(size)
    model.warm_up(size, cuda_graphs=False)
    return usable_bytes - device.peak_growth_bytes(lambda: run_trial(model, device, size, chunks=0))


def _check_profile(config: Config, what: str, measured: str, actual: str) -> None:
    if normalize("NFC", measured) != normalize("NFC", actual):
        text = f"{config.profile} was measured on the {what} {measured!r}, but this is {actual!r}"
        raise Error("bad_profile", text)
