"""`model = "lerobot"`: what a session keeps, and what its inputs must hold."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tempoact.errors import Error, require
from tempoact.kernels.example import Example
from tempoact.kernels.lerobot.options import Options, find_checkpoint, fingerprint
from tempoact.kernels.model import Model, Tree
from tempoact.validation import as_plain, parse_table

if TYPE_CHECKING:
    from tempoact.kernels.lerobot.chunking import Request
    from tempoact.kernels.lerobot.policy import Policy

_MAX_TASK_CHARACTERS = 4096
_SPACES = ("actions", "model_actions")  # after and before the postprocessor
_CONTROL_KEYS = ("episode", "step", "delay", "horizon")


class LeRobot(Model):
    recovery = "reopen"  # old observations are of no use to a robot
    steps_in_place = False
    init_fields = ("task",)

    _policy: "Policy"

    def __init__(self, **options: Any) -> None:
        self._options = parse_table(Options, as_plain(options), "model_options")

    def load(self, device: str) -> None:
        module = require("tempoact.kernels.lerobot.policy", "lerobot")
        if self._options.rate is None:
            text = "set it to the `fps` in meta/info.json of the data set that trained the policy"
            raise Error("bad_config", f"model_options: 'rate' is missing; {text}")
        self.rate = self._options.rate
        folder = find_checkpoint(self._options)
        self._policy = module.Policy(folder, self._options, device)
        self._fingerprint = fingerprint(folder, self._options)
        self._example = Example(self._policy.example)
        self.example_inputs = [self._example.value | {"task": ""}]
        [(_, output)] = self.step([self.open(None, 0)], list(self.example_inputs))
        self.chunk_items = len(output["actions"])
        self._widths = {key: output[key].shape[1] for key in _SPACES if key in output}

    def warm_up(self, max_batch: int, cuda_graphs: bool) -> None:
        """cuDNN plans, and a compiled policy compiles, anew for each batch size."""
        if self._policy.device.type != "cpu" or self._policy.is_compiled:
            for size in range(1, max_batch + 1):
                self.step([self.open(None, 0)] * size, list(self.example_inputs) * size)

    def fingerprint(self) -> str:
        return self._fingerprint

    def open(self, init: Tree, seed: int) -> Tree:
        if not isinstance(init, dict | None) or set(init or ()) - {"task"}:
            raise ValueError("init must be a dict with the one key 'task'")
        task, noise = _task(init or {}), self._policy.seed_noise(seed)
        return {"task": task, "noise": noise, "episode": 0, "step": 0, "chunk": None}

    def reseed(self, state: Tree, seed: int) -> Tree:
        return state | {"noise": self._policy.seed_noise(seed)}

    def check_input(self, value: Tree) -> None:
        self._observation(value)
        _task(value)
        _control(value)
        self._given_previous(value)

    def step(self, states: list[Tree], inputs: list[Tree]) -> list[tuple[Tree, dict[str, Any]]]:
        controls = list(map(_control, inputs))
        requests: list[Request] = [
            {
                "observation": self._observation(value),
                "task": _task(value) or state["task"],
                "noise": state["noise"],
                "previous": self._previous(state, value, control),
                "delay": control["delay"] if control else 0,
            }
            for state, value, control in zip(states, inputs, controls, strict=True)
        ]
        results = self._policy.predict(requests)
        return [
            self._advance(state, control, *result)
            for state, control, result in zip(states, controls, results, strict=True)
        ]

    def _advance(
        self, state: Tree, control: Tree, chunk: dict[str, np.ndarray], noise: np.ndarray
    ) -> tuple[Tree, dict[str, Any]]:
        state = state | {"noise": noise, "chunk": None}
        names = {"action_names": self._policy.action_names} if self._policy.action_names else {}
        if not (chunking := self._policy.chunking):
            return state, {"actions": chunk["actions"], **names}
        if control and all(np.isfinite(rows).all() for rows in chunk.values()):
            played = {name: rows[: control["horizon"]] for name, rows in chunk.items()}
            state |= {"episode": control["episode"], "step": control["step"], "chunk": played}
        return state, {**chunk, **names, "rtc": chunking.terms}

    def _observation(self, value: Tree) -> Tree:
        try:
            return self._example.conform(value, "observation")
        except ValueError as error:
            if (steps := self._policy.history) == 1:
                raise
            cure = f"this policy reads the last {steps} steps, which control(history={steps}) sends"
            raise ValueError(f"{error}; {cure}") from None

    def _previous(self, state: Tree, value: Tree, control: Tree) -> Tree:
        return self._given_previous(value) if "previous" in value else _remaining(state, control)

    def _given_previous(self, value: Tree) -> Tree:
        """The rest of the last chunk, from a robot that keeps it, as LeRobot's own client does."""
        previous = value.get("previous")
        if previous is None or not self._policy.chunking:
            return None
        actions = previous.get("actions") if isinstance(previous, dict) else None
        rows = len(actions) if isinstance(actions, np.ndarray) and actions.ndim else 0
        if not 0 < rows <= self.chunk_items:
            raise ValueError(f"previous['actions'] must have 1 to {self.chunk_items} rows")
        like = {name: np.zeros((rows, width), np.float32) for name, width in self._widths.items()}
        return Example(like).conform(previous, "previous")


def _task(value: dict[str, Any]) -> str:
    task = value.get("task", "")
    if not isinstance(task, str) or len(task) > _MAX_TASK_CHARACTERS:
        raise ValueError(f"'task' must be text of at most {_MAX_TASK_CHARACTERS} characters")
    return task


def _control(value: dict[str, Any]) -> Tree:
    """What a control loop adds to an observation, or None."""
    if (control := value.get("control")) is None:
        return None
    if not isinstance(control, dict):
        raise ValueError("'control' must be a dict")
    numbers = {key: control.get(key, 0) for key in _CONTROL_KEYS}
    if not all(type(number) is int and number >= 0 for number in numbers.values()):
        raise ValueError(f"control's {', '.join(numbers)} must be whole numbers from 0 up")
    return numbers | {"horizon": numbers["horizon"] or None, "stopped": control.get("stopped")}


def _remaining(state: Tree, control: Tree) -> Tree:
    """The rest of the session's last chunk, whose row 0 is for the observation's step."""
    if state["chunk"] is None or not control or control["episode"] != state["episode"]:
        return None
    if control["stopped"]:
        return None  # a latch has held the robot back, so it has not followed that chunk
    passed = control["step"] - state["step"]
    if not 0 <= passed < len(state["chunk"]["actions"]):
        return None
    return {name: rows[passed:] for name, rows in state["chunk"].items()}
