"""`tempoact.check`: every trial, on a model that is loaded in this process for the purpose."""

import os
from collections.abc import Iterator
from typing import Any

from tempoact.checks.declarations import find_bad_signatures
from tempoact.checks.trials import try_model
from tempoact.config import Config, load_config
from tempoact.errors import describe
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model, without_autograd
from tempoact.runtime.describing import describe_model
from tempoact.runtime.importing import build_model, name_model
from tempoact.runtime.loading import choose_device, count_slots, load

_MOST_SLOTS = 2  # no trial has more sessions


def check(
    model: str | Model | type[Model] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> list[str]:
    """Try a model on its examples, and return a list of its faults, each with its cure.

    The list is empty if the model is sound. `model`, `config` and any config key, such as
    `model_options`, are as for `serve`.
    """
    overrides |= {} if model is None else {"model": model}
    given = name_model(overrides)
    return check_config(load_config(config, overrides), given)


def check_config(config: Config, given: Model | type[Model] | None = None) -> list[str]:
    try:
        return [
            f"{name}: {text}" if config.models else text
            for name, pool in config.pools().items()
            for text in _name_findings(build_model(pool, given), pool)
        ]
    except (Exception, SystemExit) as error:  # as a worker that cannot start reports it
        raise describe(error, "start_failed") from error


def _name_findings(model: Model, config: Config) -> Iterator[str]:
    """A method that cannot be called would spoil every trial."""
    findings = list(find_bad_signatures(model)) or _check_one(model, config)
    return (f"{type(model).__name__}: {text}" for text in findings)


def _check_one(model: Model, config: Config) -> list[str]:
    device = choose_device(config, rank=0)
    config = load(model, device, config)
    info, before = describe_model(model), Memory(model, with_data=False)
    spare_bytes = config.memory_bytes or device.free_bytes()
    slots = min(_MOST_SLOTS, count_slots(config, spare_bytes, int(model.state_bytes() or 0)))
    max_batch = min(config.max_batch, slots)
    with without_autograd():
        model.reserve(slots)
        model.warm_up(max_batch, config.cuda_graphs)
        verdict = try_model(
            model, device, info.about, slots=slots, max_batch=max_batch, thorough=True
        )
    before.rewind_generators(shared=not verdict.repeats)
    return [each.text for each in verdict.findings]
