"""A LeRobot policy and its processors, called for a batch of robots at a time."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType
from lerobot.policies.utils import populate_queues
from lerobot.processor import (
    RelativeActionsProcessorStep,
    policy_output_to_transition,
    transition_to_policy_action,
)
from lerobot.utils.constants import ACTION, OBS_IMAGES
from lerobot.utils.feature_spec import FeatureSpec

from tempoact.errors import Error
from tempoact.kernels.lerobot import checkpoint
from tempoact.kernels.lerobot.chunking import (
    FLOW_POLICIES,
    Chunking,
    Request,
    enable_chunking,
    find_step,
)
from tempoact.kernels.lerobot.options import Options
from tempoact.kernels.lerobot.statistics import find_gaps, supply_statistics

# These read their observations from queues, which `select_action` fills.
_QUEUEING_POLICIES = ("diffusion", "multi_task_dit", "vqbet")

Result = tuple[dict[str, np.ndarray], np.ndarray]  # a chunk, and the noise generator's next state


class Policy:
    def __init__(self, folder: Path, options: Options, device: str) -> None:
        self.device = torch.device(device)
        self._robot_type = options.robot_type
        self._policy, self._before, self._after = checkpoint.load(folder, options, device)
        self._config = self._policy.config
        self.history: int = self._config.n_obs_steps
        self.is_compiled: bool = getattr(self._config, "compile_model", False)
        self.action_names = list(getattr(self._config, "action_feature_names", None) or ())
        self.chunking: Chunking | None = None
        self._rows: int | None = None  # of a prediction, those that make the chunk
        try:
            if getattr(self._config, "temporal_ensemble_coeff", None) is not None:
                raise ValueError("temporal ensembling needs a call at every step; set action_steps")
            features = _features(self._config, options)
            self._policy.validate_chunk_input_features(features)
            _name_relative_actions(self._before, self.action_names)
            if self._config.type not in _QUEUEING_POLICIES:
                self._rows = self._policy.chunk_inference_spec().execution_steps
            if chunking := enable_chunking(self._policy, self._before, options):
                self.chunking, self._rows = chunking, None
        except ValueError as error:
            raise Error("bad_config", f"cannot serve {folder}: {error}") from None
        steps = (self.history,) if self.history > 1 else ()
        self.example = {each.name: np.zeros(steps + each.shape, each.dtype) for each in features}
        supply_statistics((self._before, self._after), options)
        if fault := find_gaps(self._config, self._before, self._after, self.example):
            raise Error("bad_checkpoint", f"cannot serve {folder}: {fault}")

    def seed_noise(self, seed: int) -> np.ndarray:
        """A session draws the numbers that it would draw alone after `torch.manual_seed`."""
        return torch.Generator().manual_seed(seed).get_state().numpy()

    def predict(self, requests: list[Request]) -> list[Result]:
        groups: dict[object, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[self.chunking and self.chunking.batch_key(request)].append(index)
        results: dict[int, Result] = {}
        mixed_precision = self._config.use_amp and self.device.type == "cuda"
        # Not inference_mode, because real-time chunking takes a gradient.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=mixed_precision):
            for group in groups.values():
                batch = self._predict_batch([requests[index] for index in group])
                results.update(zip(group, batch, strict=True))
        return [results[index] for index in range(len(requests))]

    def _predict_batch(self, requests: list[Request]) -> list[Result]:
        for part in (self._policy, self._before, self._after):
            part.reset()  # or it would remember other robots
        batch = self._prepare(requests)
        generators = [torch.Generator().set_state(torch.tensor(r["noise"])) for r in requests]
        arguments = self._noise_arguments(generators)
        if self.chunking:
            arguments |= self.chunking.arguments(requests, self.device)
        output = self._policy.predict_action_chunk(batch, **arguments)
        predicted = transition_to_policy_action(policy_output_to_transition(output))
        if self._config.type == "pi0_fast" and not predicted.flatten(1).any(1).all():
            # LeRobot puts zeros in their place, which would send the arm to the data set's mean.
            raise Error("model_error", "the policy's tokens cannot be decoded as actions")
        # Copied first, because a postprocessor may write to its argument.
        model_actions = predicted.float().numpy(force=True).copy()
        actions = self._after(predicted).float().numpy(force=True)
        rows = self._rows
        return [
            ({"actions": own[:rows], "model_actions": raw[:rows]}, generator.get_state().numpy())
            for own, raw, generator in zip(actions, model_actions, generators, strict=True)
        ]

    def _prepare(self, requests: list[Request]) -> dict[str, Any]:
        """Preprocess each step of the history in turn, as a loop around `select_action` does."""
        arrays = {name: [each["observation"][name] for each in requests] for name in self.example}
        tensors = {name: self._as_tensor(np.stack(rows)) for name, rows in arrays.items()}
        text = {"task": [each["task"] for each in requests], "robot_type": self._robot_type}
        for step in range(self.history):
            frame = {name: steps[:, step].contiguous() for name, steps in tensors.items()}
            batch: dict[str, Any] = self._before(frame | text)
            if self._config.type in _QUEUEING_POLICIES:
                batch.pop(ACTION, None)
                if images := [batch[name] for name in self._config.image_features]:
                    batch[OBS_IMAGES] = torch.stack(images, dim=-4)
                populate_queues(self._policy._queues, batch)
        return batch

    def _as_tensor(self, array: np.ndarray) -> torch.Tensor:
        """[batch, history, ...]. Images cross to the device as bytes, a quarter of their floats."""
        tensor = torch.from_numpy(array if self.history > 1 else array[:, None]).to(self.device)
        return tensor.movedim(-1, -3) / 255 if tensor.dtype == torch.uint8 else tensor

    def _noise_arguments(self, generators: list[torch.Generator]) -> dict[str, Any]:
        """Give each robot noise of its own, so that its actions do not depend on its batch."""
        config = self._config
        if config.type == "diffusion":
            # Its scheduler adds noise at every step, and takes a generator for each row.
            sampler = self._policy.diffusion
            sample = type(sampler).conditional_sample
            sampler.conditional_sample = partial(sample, sampler, generator=generators)
        if config.type in ("diffusion", "multi_task_dit"):
            shape = (config.horizon, *config.action_feature.shape)
        elif config.type in FLOW_POLICIES:
            shape = (config.chunk_size, config.max_action_dim)
        else:
            return {}
        noise = torch.stack([torch.randn(shape, generator=each) for each in generators])
        return {"noise": noise.to(self.device)}


def _name_relative_actions(preprocessor: Any, action_names: list[str]) -> None:
    """Without names, the joints that are meant to stay absolute would be relative too."""
    step = find_step(preprocessor, RelativeActionsProcessorStep)
    if step and step.enabled and step.exclude_joints and not step.action_names:
        if not action_names:
            raise ValueError("it keeps some joints absolute, but config.json has no names for them")
        step.action_names = action_names


def _features(config: Any, options: Options) -> tuple[Any, ...]:
    """What one step's observation holds."""
    saved = {
        name: feature.shape[1:]
        for name, feature in config.image_features.items()
        if "empty_camera" not in name  # a slot that the policy fills itself
    }
    cameras = [
        FeatureSpec(name, (*size, 3), "uint8", "rgb", semantics=name)
        for name, size in (options.cameras or saved).items()
    ]
    others = [
        FeatureSpec(name, feature.shape, "float32", semantics=name)
        for name, feature in config.input_features.items()
        if feature.type != FeatureType.VISUAL
    ]
    return (*others, *cameras)
