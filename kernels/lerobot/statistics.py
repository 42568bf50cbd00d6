"""The statistics by which the processors normalise. LeRobot skips a feature that has none."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from lerobot.configs import FeatureType, NormalizationMode
from lerobot.processor import (
    NormalizerProcessorStep,
    RelativeActionsProcessorStep,
    UnnormalizerProcessorStep,
)
from lerobot.utils.constants import ACTION

from tempoact.errors import Error
from tempoact.files import read_text
from tempoact.kernels.lerobot.chunking import find_step
from tempoact.kernels.lerobot.options import Options, find_statistics

_STEPS = (NormalizerProcessorStep, UnnormalizerProcessorStep)
_NEEDED = {
    NormalizationMode.MEAN_STD: ("mean", "std"),
    NormalizationMode.MIN_MAX: ("min", "max"),
    NormalizationMode.QUANTILES: ("q01", "q99"),
    NormalizationMode.QUANTILE10: ("q10", "q90"),
}
_CURE = "set `statistics` to the folder of the data set that it was trained on, or its stats.json"


def supply_statistics(pipelines: Collection[Any], options: Options) -> None:
    """Those that the options name take the place of the checkpoint's."""
    given = _read(options)
    prefix = options.statistics_prefix.rstrip(".") + "."
    steps = _normalising(pipelines)
    if options.statistics_prefix and not any(x.startswith(prefix) for s in steps for x in s.stats):
        known = sorted({name for step in steps for name in step.stats})
        raise Error("bad_config", f"statistics_prefix begins none of the statistics {known}")
    if given and not any(name in given for step in steps for name in (*step.features, ACTION)):
        raise Error("bad_config", f"statistics has {list(given)}, of which the policy reads none")
    for step in steps if given or options.statistics_prefix else ():
        chosen = {x.removeprefix(prefix): v for x, v in step.stats.items() if x.startswith(prefix)}
        for name in given.keys() & {*step.features, ACTION}:
            chosen[name] = _arrays(name, given[name], step.features.get(name))
        step.stats = step.stats | chosen
        step.to()  # which makes the tensors that it reads


def find_gaps(config: Any, before: Any, after: Any, observed: Collection[str]) -> str | None:
    """Say which values would pass a processor unchanged, or be scaled by nonsense."""
    inputs = {name: each.type for name, each in config.input_features.items() if name in observed}
    action = {ACTION: FeatureType.ACTION}
    relative = find_step(before, RelativeActionsProcessorStep)
    # The rest of a chunk is normalised again if it is relative to the state.
    inputs |= action if relative and relative.enabled else {}
    modes = dict(getattr(config, "normalization_mapping", {}))
    modes |= getattr(find_step(before, NormalizerProcessorStep), "norm_map", {})
    faults = [
        *_find_faults(before, NormalizerProcessorStep, inputs, modes),
        *_find_faults(after, UnnormalizerProcessorStep, action, modes),
    ]
    return "; ".join(dict.fromkeys(faults)) + _cure(before, after) if faults else None


def _normalising(pipelines: Collection[Any]) -> list[Any]:
    return [step for each in pipelines for step in each.steps if isinstance(step, _STEPS)]


def _find_faults(
    pipeline: Any, kind: Any, features: dict[str, Any], modes: dict[Any, Any]
) -> Iterator[str]:
    # A policy's own steps may do the work in a way of their own.
    is_plain = all(type(x).__module__.startswith("lerobot.processor.") for x in pipeline.steps)
    for name, feature_type in features.items():
        steps = [x for x in pipeline.steps if isinstance(x, kind) and _reads(x, name, feature_type)]
        if is_plain and not steps and modes.get(feature_type) in _NEEDED:
            yield f"its policy normalises {name!r}, but {pipeline.name} has no step for that"
        for step in steps:
            needed, known = _NEEDED[step.norm_map[feature_type]], step.stats.get(name, {})
            if not all(each in known for each in needed):
                yield f"it has no {' and '.join(needed)} of {name!r}"
                continue
            low, high = (np.asarray(known[each], float) for each in needed)
            spread = high if needed[1] == "std" else high - low
            if not (np.isfinite([low.sum(), high.sum()]).all() and (spread >= 0).all()):
                yield f"the {' and '.join(needed)} of {name!r} are not finite, or not possible"


def _reads(step: Any, name: str, feature_type: Any) -> bool:
    only = step.normalize_observation_keys
    is_listed = name == ACTION or (name in step.features and (only is None or name in only))
    return is_listed and step.norm_map.get(feature_type) in _NEEDED


def _cure(*pipelines: Any) -> str:
    names = {name for step in _normalising(pipelines) for name in step.stats}
    prefixes = sorted(x.removesuffix(f".{ACTION}") for x in names if x.endswith(f".{ACTION}"))
    own = f", or `statistics_prefix` to one of its own, {prefixes}" if prefixes else ""
    return f". To supply them, {_CURE}{own}"


def _read(options: Options) -> dict[str, Any]:
    if (path := find_statistics(options)) is None:
        return {}
    try:
        given = json.loads(read_text(path))
    except (OSError, ValueError, RecursionError) as error:
        raise Error("bad_config", f"cannot read the statistics in {path}: {error}") from None
    if not (isinstance(given, dict) and given and all(type(x) is dict for x in given.values())):
        example = '{"action": {"mean": [...], "std": [...]}}'
        raise Error("bad_config", f"{path} must have statistics by feature, such as {example}")
    return given


def _arrays(name: str, given: dict[str, Any], feature: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for key in given.keys() & {each for pair in _NEEDED.values() for each in pair}:
        try:
            array = np.array(given[key], np.float32)
        except (TypeError, ValueError, OverflowError):
            raise Error("bad_config", f"statistics: the {key} of {name!r} is not numbers") from None
        if feature:
            is_image = feature.type == FeatureType.VISUAL
            shape = (feature.shape[0], 1, 1) if is_image else tuple(feature.shape)
            if array.size != np.prod(shape):
                text = f"has {array.size} numbers, but the policy needs {np.prod(shape)}"
                raise Error("bad_config", f"statistics: the {key} of {name!r} {text}")
            array = array.reshape(shape)
        arrays[key] = array
    return arrays
