"""Bringing a model up on its device: load, measure, plan the memory, warm up."""

import logging
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from unicodedata import normalize

from tempoact.actors.messages.cluster import ModelInfo, Ready
from tempoact.actors.messages.local import Loaded
from tempoact.checks.findings import Verdict
from tempoact.checks.trials import try_model
from tempoact.config import Config
from tempoact.errors import Error, require
from tempoact.kernels.device.backends import Device, open_device
from tempoact.kernels.identity import name_of
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model, without_autograd
from tempoact.kernels.profile import Profile, read_profile, run_trial
from tempoact.runtime.describing import describe_model
from tempoact.runtime.fitting import fit_config
from tempoact.transport.wire.payload import pack, unpack

_log = logging.getLogger("tempoact.worker")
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
