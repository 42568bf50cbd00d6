"""Whether a config fits its device, from sizes alone and so before anything is downloaded."""

from contextlib import suppress
from dataclasses import replace

from tempoact.config import Config, builtin_names, load_config
from tempoact.errors import Error
from tempoact.kernels.device.backends import Device
from tempoact.kernels.heavy import Footprint, HeavyModel
from tempoact.kernels.model import Model
from tempoact.runtime.importing import build_model


def fit_config(model: Model, device: Device, config: Config) -> Config:
    """Refuse it, or return it with no larger a `max_batch` than the device has room for."""
    if (footprint := _preflight(model, device)) is None:
        return config
    free_bytes = device.free_bytes()
    if sessions := count_batch(footprint, free_bytes, config):
        return replace(config, max_batch=min(config.max_batch, sessions))
    fixed, workspace, state = footprint
    spare_bytes = free_bytes - fixed
    if config.memory_bytes and config.memory_bytes < spare_bytes:
        text = f"one session needs {_gb(state + workspace)} and the reserve"
        raise Error("bad_config", f"{text}, but memory_bytes is {config.memory_bytes}: raise it")
    needed_bytes = fixed + (state + workspace) / (1 - config.memory_reserve)
    problem = f"this config needs about {_gb(needed_bytes)} for its weights and one session"
    has = f"{device.name} ({device.describe()}) has {_gb(free_bytes)} free for each worker"
    raise Error("bad_config", f"{problem}, but {has}: {_find_cure(device, config, free_bytes)}")


def count_batch(footprint: Footprint, free_bytes: int, config: Config) -> int:
    """How many sessions could be on the device and step together."""
    spare_bytes = min(free_bytes - footprint.fixed_bytes, config.memory_bytes or free_bytes)
    usable_bytes = max(0, int(spare_bytes * (1 - config.memory_reserve)))
    return usable_bytes // (footprint.state_bytes + footprint.workspace_bytes)


def _preflight(model: Model, device: Device) -> Footprint | None:
    if isinstance(model, HeavyModel):
        return model.preflight(device.name)
    return None


def _find_cure(device: Device, config: Config, free_bytes: int) -> str:
    """Name the built-in config for this kind of device that fits best, if it can of this model."""
    fitting = []
    for name in builtin_names():
        other = load_config(name)
        if not device.name.startswith(other.device):
            continue
        with suppress(Error):  # it has settings that this device cannot run
            footprint = _preflight(build_model(other), device)
            if footprint and (sessions := count_batch(footprint, free_bytes, other)):
                share = min(1, sessions / other.max_sessions)
                fitting.append((other.model == config.model, share, name))
    if fitting:
        return f"the config {max(fitting)[-1]} fits"
    return "no built-in config fits it, so free some of its memory, or use the config demo on a CPU"


def _gb(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"
