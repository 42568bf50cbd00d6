"""Loads a policy and its processors, with no weight left as it was drawn at random."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lerobot.configs import PreTrainedConfig
from lerobot.policies import get_policy_class, make_pre_post_processors
from lerobot.utils.import_utils import register_third_party_plugins

from tempoact.errors import Error, describe
from tempoact.kernels.lerobot.options import Options

# These only print that they could not load their weights, and go on without them.
_LENIENT_POLICIES = ("fineart_vla", "pi0", "pi05", "pi0_fast")
_TRUST = "Read that code, and then set trust_remote_code = true in model_options"


def load(folder: Path, options: Options, device: str) -> tuple[Any, Any, Any]:
    """Return the policy, its preprocessor and its postprocessor."""
    try:
        return _load(folder, options, device)
    except ImportError as error:  # LeRobot's text names the extra of its own that is missing
        raise Error("missing_extra", f"cannot load {folder}: {error}") from error
    except Exception as error:
        cause = describe(error, "bad_checkpoint").message
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            cause = f"it needs code of its own. {_TRUST}. LeRobot says: {cause}"
        elif error.__cause__:
            cause += f" ({describe(error.__cause__, 'bad_checkpoint').message})"
        raise Error("bad_checkpoint", f"cannot load {folder}: {cause}") from error


def _load(folder: Path, options: Options, device: str) -> tuple[Any, Any, Any]:
    register_third_party_plugins()
    config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    # The checkpoint has the backbone's weights too, so torchvision need not fetch its pickle.
    changes: dict[str, Any] = {"pretrained_backbone_weights": None}
    if options.action_steps:
        changes["temporal_ensemble_coeff"] = None
    changes = {name: value for name, value in changes.items() if hasattr(config, name)}
    if options.action_steps:
        changes["n_action_steps"] = options.action_steps
    config = replace(config, **changes)
    config.device = device
    kind = get_policy_class(config.type)
    if config.type in _LENIENT_POLICIES:
        policy = _load_watched(kind, folder, config)
    else:
        policy = kind.from_pretrained(folder, config=config, strict=True)
    overrides = {
        "device_processor": {"device": device},
        "rename_observations_processor": {"rename_map": {}},  # that of the training set
    }
    before, after = make_pre_post_processors(config, folder, preprocessor_overrides=overrides)
    return policy.eval(), before, after


def _load_watched(kind: Any, folder: Path, config: Any) -> Any:
    faults = ["model.safetensors cannot be read"]

    def load_state_dict(policy: Any, weights: dict[str, Any], **_: Any) -> Any:
        try:
            result = kind.load_state_dict(policy, weights, strict=False)
        except RuntimeError as error:
            faults[:] = [str(error)]
            raise
        own = policy.state_dict()
        loaded = {own[name].data_ptr() for name in own.keys() & weights.keys()}  # some are tied
        missing = [name for name in result.missing_keys if own[name].data_ptr() not in loaded]
        faults[:] = [f"its weights lack {', '.join(missing)}"] if missing else []
        return result

    watched: Any = type(kind.__name__, (kind,), {"load_state_dict": load_state_dict})
    policy = watched.from_pretrained(folder, config=config)
    if faults:
        raise Error("bad_checkpoint", faults[0])
    policy.__class__ = kind
    return policy
