"""What the bridge offers a robot, worked out from the table and from the model's example.

LeRobot's client compares every name, shape and rate with its robot's before it moves.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tempoact.bridges.options import Options
from tempoact.errors import Error
from tempoact.kernels.actions import Guard
from tempoact.validation import PositiveFloat, check_keys, parse_table

TABLE = "[lerobot]"
ALIGNMENT = "chunk_alignment_v2"
MODEL_SPACE = "rtc_model_space_v1"

_STATE = "observation.state"
_SEGMENT = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_DTYPES = ("float32", "bool", "uint8", "int32", "int64")


@dataclass(frozen=True)
class _Feature:
    names: list[str] | None = None
    semantics: str | None = None

    def __post_init__(self) -> None:
        _check_names(self.names or [], "names")
        if self.semantics is not None and not self.semantics.strip():
            raise ValueError("'semantics' is empty")


@dataclass(frozen=True, kw_only=True)
class LeRobotOptions(Options):
    """The table `[lerobot]` starts the bridge for LeRobot's remote client."""

    deployment: str
    """The name that robots ask for."""
    semantics: str
    """Your own label for the units and conventions. A robot must give the same."""
    bind: str = "127.0.0.1:7447"
    """Where LeRobot's clients connect."""
    joints: list[str] = field(default_factory=list)
    """The names of the action's values, and of the state's, in the policy's order. The default is
    the checkpoint's, if it records them."""
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Other `names` or `semantics` for a feature, as in
    `features."observation.state".names = [...]`. A state that is wider than the action needs this,
    and so does a simulator."""
    expire_s: PositiveFloat = 30.0
    """How long a session lasts if its robot has not shown its liveliness token."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.token is not None:
            raise ValueError("LeRobot's client cannot give a 'token'")
        if self.allow_nonfinite:
            raise ValueError("LeRobot's client sends no NaN, so 'allow_nonfinite' has no use")
        if not re.fullmatch(_SEGMENT, self.deployment):
            raise ValueError("'deployment' must be up to 128 ASCII letters, digits, _, . and -")
        if not self.semantics.strip():
            raise ValueError("'semantics' is empty")
        _check_names(self.joints, "joints")
        for name in self.features:
            self.feature(name)

    def feature(self, name: str) -> _Feature:
        return parse_table(_Feature, self.features.get(name, {}), f'[lerobot.features."{name}"]')


class Contract:
    def __init__(
        self, options: LeRobotOptions, version: str, rate: float, example: Any, output: Any
    ) -> None:
        """`output` is what the model made of `example`."""
        self.version = version
        self._options = options
        actions = output.get("actions")
        if not (isinstance(actions, np.ndarray) and actions.ndim == 2):
            raise _unfit("the model's output must have 'actions', of the shape [steps, joints]")
        action = self._describe_action(actions[0], output.get("action_names"))
        try:
            Guard(bounds=options.bounds).fix_shapes(output)
        except Error as error:
            raise _unfit(error.message) from None
        rtc = output.get("rtc", {})
        self.capabilities: dict[str, Any] = {
            "modes": ["chunk", f"rtc_{rtc['mode']}"] if rtc else ["chunk"],
            "prediction_steps": len(actions),
            "execution_steps": rtc.get("execution_steps", len(actions)),
            "action_interval": 1 / rate,
            "features": self._describe_observation(example, action["names"]),
            "action_feature": action,
            "training_max_delay": rtc.get("training_max_delay", 0),
            "rtc_horizon": rtc.get("horizon", 0),
        }
        self.observation_bytes = sum(getattr(each, "nbytes", 0) for each in example.values())
        self.extensions = [ALIGNMENT]
        if rtc and (width := output["model_actions"].shape[1]) != actions.shape[1]:
            self.capabilities["model_action_dim"] = width
            self.extensions.append(MODEL_SPACE)
        known = [each["name"] for each in (*self.capabilities["features"], action)]
        check_keys(options.features, known, "[lerobot.features]")

    def find_difference(self, wish: dict[str, Any]) -> str | None:
        """Why a robot that asks for this cannot be served."""
        offer: dict[str, Any] = self.capabilities | {"semantics": self._options.semantics}
        for key in ("features", "action_feature", "semantics"):
            if wish.get(key) != offer[key]:
                return f"its {key} must be {offer[key]}"
        if wish.get("expected_artifact") not in (None, self.version):
            return f"it expects other weights than {self.version}"
        interval_s = wish.get("action_interval")
        if not isinstance(interval_s, int | float) or not math.isclose(
            interval_s, offer["action_interval"], rel_tol=1e-6
        ):
            return f"it must run at {1 / offer['action_interval']:g} steps a second"
        if wish.get("mode") not in offer["modes"]:
            return f"its mode must be {' or '.join(offer['modes'])}"
        required = wish.get("required_capabilities", [])
        if not isinstance(required, list) or any(each not in self.extensions for each in required):
            return f"it can require only {' and '.join(self.extensions)}"
        return None

    def actions_in(self, output: dict[str, Any], *, has_rtc: bool) -> np.ndarray:
        """As they are sent, so that a number that is too large for that is seen to be infinite."""
        steps = self.capabilities["prediction_steps" if has_rtc else "execution_steps"]
        shape = (steps, *self.capabilities["action_feature"]["shape"])
        actions = output.get("actions")
        if not (isinstance(actions, np.ndarray) and actions.ndim and actions.dtype.kind in "biuf"):
            raise Error("model_error", "the model's 'actions' must be an array of real numbers")
        if actions[:steps].shape != shape:
            text = f"the robot needs actions of the shape {shape}, and not {actions.shape}"
            raise Error("model_error", text)
        with np.errstate(over="ignore"):
            return actions[:steps].astype(np.float32)

    def _describe_action(self, row: np.ndarray, recorded: list[str] | None) -> dict[str, Any]:
        action = self._describe("action", row, self._options.joints or recorded)
        if not action["names"]:
            raise _unfit(f"'joints' must name the action's {len(row)} values, in order")
        if recorded and action["names"] != recorded:
            raise _unfit(f"the policy was trained on the joints {recorded}, in that order")
        return action | {"dtype": "float32"}

    def _describe_observation(self, example: Any, joints: list[str]) -> list[dict[str, Any]]:
        if not isinstance(example, dict):
            raise _unfit("the model's example must be a dict of arrays")
        arrays = {name: each for name, each in example.items() if name not in ("task", "control")}
        features = [
            self._describe(name, array, joints if name == _STATE else [])
            for name, array in arrays.items()
        ]
        state = self._options.feature(_STATE).names or joints
        if state != joints and set(state) == set(joints):  # the robot would mix up its joints
            raise _unfit(f"{_STATE} must name the joints in the action's order")
        return features

    def _describe(self, name: str, array: Any, usual_names: list[str] | None) -> dict[str, Any]:
        shape = array.shape if isinstance(array, np.ndarray) else ()
        is_image = shape[2:] == (3,) and array.dtype == np.uint8
        if not (is_image or len(shape) == 1):
            text = f"the model's {name!r} has the shape {shape}, but LeRobot's client sends only"
            raise _unfit(f"{text} vectors and RGB images of one step, with no history")
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        if dtype not in _DTYPES:
            raise _unfit(f"LeRobot's client cannot send {name!r} as {dtype}")
        given = self._options.feature(name)
        names = (usual_names or []) if given.names is None else given.names
        if names and (len(names),) != shape:
            cure = "'joints'" if name == "action" else f'names in [lerobot.features."{name}"]'
            raise _unfit(f"{name!r} has the shape {shape} and {len(names)} names; set {cure}")
        return {
            "name": name,
            "shape": list(shape),
            "dtype": dtype,
            "kind": "rgb" if is_image else "tensor",
            "names": names,
            "semantics": given.semantics or self._options.semantics,
        }


def _check_names(names: list[str], key: str) -> None:
    if len(set(names)) < len(names) or not all(map(str.strip, names)):
        raise ValueError(f"'{key}' has a name that is empty or repeated")


def _unfit(reason: str) -> Error:
    return Error("bad_config", f"{TABLE}: {reason}")
