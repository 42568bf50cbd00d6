"""Real-time chunking for a batch: a policy steers each new chunk towards the rest of the last.

LeRobot takes one delay for a whole call, and robots differ in theirs.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import torch
from lerobot.policies import RTCConfig, reanchor_relative_rtc_prefix, validate_trained_rtc_horizon
from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep

from tempoact.kernels.lerobot.options import Options

# These take their noise as an argument, and hand the prefix and the delay to their RTCProcessor.
FLOW_POLICIES = ("pi0", "pi05", "smolvla")


class Request(TypedDict):
    observation: dict[str, np.ndarray]
    task: str
    noise: np.ndarray  # a generator's state
    previous: dict[str, np.ndarray] | None  # the rest of the last chunk, from this step on
    delay: int  # how many of those rows will be played before the new chunk arrives


def enable_chunking(policy: Any, preprocessor: Any, options: Options) -> "Chunking | None":
    if options.rtc != "off" and policy.supports_rtc():
        return Chunking(policy, preprocessor, options)
    if options.rtc not in ("auto", "off"):
        raise ValueError(f"a policy of the type {policy.config.type} has no real-time chunking")
    return None


class Chunking:
    def __init__(self, policy: Any, preprocessor: Any, options: Options) -> None:
        spec = policy.chunk_inference_spec()
        saved = getattr(policy.config, "rtc_config", None) or RTCConfig()
        best = "trained" if spec.training_max_delay else "guided"
        mode = best if options.rtc == "auto" else options.rtc
        usual = min(max(saved.execution_horizon, spec.training_max_delay), spec.prediction_steps)
        self._horizon: int = options.rtc_horizon or usual
        if self._horizon > spec.prediction_steps:
            raise ValueError(f"rtc_horizon exceeds the {spec.prediction_steps} steps of a chunk")
        if mode == "trained":
            validate_trained_rtc_horizon(
                self._horizon, spec.prediction_steps, spec.training_max_delay
            )
        self._max_delay: int = spec.training_max_delay if mode == "trained" else self._horizon
        self.terms = {
            "mode": mode,
            "horizon": self._horizon,
            "execution_steps": spec.execution_steps,
            "training_max_delay": spec.training_max_delay,
        }

        changes = {"enabled": True, "mode": mode, "execution_horizon": self._horizon}
        policy.config.rtc_config = replace(saved, debug=False, **changes)
        if hasattr(policy, "init_rtc_processor"):
            policy.init_rtc_processor()
        self._trained = mode == "trained"
        self._by_row = mode == "guided" and policy.config.type in FLOW_POLICIES
        if self._by_row:
            processor = policy.rtc_processor
            processor.denoise_step = _row_by_row(processor.denoise_step)
        self._relative = find_step(preprocessor, RelativeActionsProcessorStep)
        self._normalizer = find_step(preprocessor, NormalizerProcessorStep)

    def batch_key(self, request: Request) -> int | None:
        """Requests can share a call if their keys are equal."""
        return None if self._by_row or not request["previous"] else self._delay(request)

    def arguments(self, requests: list[Request], device: torch.device) -> dict[str, Any]:
        """Call it after the preprocessor, which notes the states that actions are relative to."""
        prefixes = [self._prefix(request, row, device) for row, request in enumerate(requests)]
        delays = list(map(self._delay, requests))
        if self._by_row:
            return {"prev_chunk_left_over": prefixes, "inference_delay": delays}
        stacked = None if prefixes[0] is None else torch.stack(prefixes)
        return {"prev_chunk_left_over": stacked, "inference_delay": delays[0]}

    def _delay(self, request: Request) -> int:
        if not request["previous"]:
            return 0
        delay = min(request["delay"], self._max_delay)
        return min(delay, len(request["previous"]["actions"])) if self._trained else delay

    def _prefix(self, request: Request, row: int, device: torch.device) -> Any:
        if not (previous := request["previous"]):
            return None
        if self._relative and self._relative.enabled:
            actions, now = torch.tensor(previous["actions"]), self._relative.get_cached_state()[row]
            prefix = reanchor_relative_rtc_prefix(
                actions, now, self._relative, self._normalizer, device
            )
        else:
            prefix = torch.tensor(previous["model_actions"], device=device)
        # The last row is repeated, since zeros would steer towards the training set's mean.
        return prefix[torch.arange(self._horizon).clamp(max=len(prefix) - 1)]


def _row_by_row(guide: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Run the denoiser once for the batch, and then guide each robot by its own prefix and delay.

    That is exact because LeRobot's gradient does not pass through the denoiser.
    """

    def guide_rows(
        x_t: torch.Tensor,
        prev_chunk_left_over: list[torch.Tensor | None],
        inference_delay: list[int],
        time: float,
        original_denoise_step_partial: Callable[[torch.Tensor], torch.Tensor],
        execution_horizon: int | None,
    ) -> torch.Tensor:
        velocities = original_denoise_step_partial(x_t)
        rows = zip(x_t, velocities, prev_chunk_left_over, inference_delay, strict=True)
        guided = [
            guide(x[None], prefix, delay, time, lambda _, v=velocity: v[None], execution_horizon)
            for x, velocity, prefix, delay in rows
        ]
        return torch.cat(guided)

    return guide_rows


def find_step(pipeline: Any, kind: type) -> Any:
    return next((step for step in pipeline.steps if isinstance(step, kind)), None)
