"""The steps of `make gpu-check`, in groups that each fit one time budget."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tempoact.bench.checks.gpu import encoder_steps, model_steps, runtime_steps
from tempoact.bench.checks.gpu.runner import Findings, Step
from tempoact.config import load_config
from tempoact.kernels.wan import attention

# For each group. With the start-up, that is within the ten minutes that shared GPUs often allow.
BUDGET_S = 540.0

TUNED = runtime_steps.CONFIG
CONFIGS = {"0": TUNED, "iris": "iris-h100", "dreamx": "dreamx-h100"}  # by a checkpoint's version

SMALL_OPTIONS = {
    "dim": 32,
    "ffn_dim": 48,
    "num_layers": 2,
    "num_heads": 2,
    "text_len": 136,
    "text_dim": 8,
    "freq_dim": 8,
    "decoder_widths": [8, 8, 8, 8],
    "encoder_width": 4,
    "height": 32,
    "width": 64,
    "window": 12,
    "reference_height": 32,
    "reference_width": 32,
}
SMALL_FAMILIES: dict[str, dict[str, int]] = {
    "abot-world": {"adapter_factor": 1},
    "dreamx-world": {"attn_compress": 2},
}
SMALL_ENCODERS = {"text_hidden": 12, "text_heads": 2, "vae_width": 4}

_OTHER_CONFIGS = ("abot-h100", "iris-h100", "dreamx-h100", "abot-official", "iris-official")
_TRACE_S = 20  # the first snapshots are taken after 16
_UNMEASURED_CHUNK_MS = 200


class LeftOut(NamedTuple):
    """A step that cannot apply here."""

    name: str
    why: str


Group = list[Step | LeftOut]


@dataclass(frozen=True)
class Plan:
    out: Path
    device: str
    small: bool
    compile: bool
    attention: str
    golden: list[str]
    version: str
    weights: list[str]  # the checkpoint, and then where to find the files that it lacks
    picture: str | None
    config: str = TUNED

    def subject(self, config: str | None = None) -> dict[str, Any]:
        """What every step on a model is given: here that of `config`, with random weights."""
        loaded = load_config(config or self.config)
        small = SMALL_OPTIONS | SMALL_FAMILIES[loaded.model] if self.small else {}
        chosen = {"weights": "random", "compile": self.compile, "attention": self.attention}
        options = loaded.model_options | small | chosen
        if options.get("dtype") == "fp8" and not self.compile and self.device != "cpu":
            options["dtype"] = "bfloat16"  # a GPU's server refuses FP8 that is not compiled
        return {"model": loaded.model, "options": options, "device": self.device}

    def timed(self, config: str | None = None) -> dict[str, Any]:
        """A subject, and whether it runs in graphs. A CPU's cannot record compiled code."""
        can_record = self.device != "cpu" or not self.compile
        graphs = can_record and load_config(config or self.config).cuda_graphs
        return self.subject(config) | {"graphs": graphs}

    def trained(self) -> dict[str, Any]:
        subject = self.subject(CONFIGS[self.version] if self.config == TUNED else None)
        first, *extra = self.weights or ["random"]
        subject["options"] |= {"weights": first} | ({"extra_weights": extra} if extra else {})
        return subject

    def groups(self) -> dict[str, Group]:
        """No group needs another's results, and the first step of each has time to compile."""
        return {
            "model": [*self._model_steps()],
            "runtime": [*self._runtime_steps()],
            "families": [*self._family_steps()],
            "configs": [*self._config_steps()],
            "attention": [*self._attention_steps()],
            "weights": [*self._weights_steps()],
        }

    def _model_steps(self) -> Iterator[Step]:
        tuned = self.subject()
        kernels = {"batches": [1, 3], "kernels_file": str(self.out / "kernels.txt")}
        yield Step("tuned", model_steps.speed, self.timed() | kernels, 200)
        yield Step("tuned_beside_plain", model_steps.beside_plain, tuned, 100)
        widths = {"widths": SMALL_ENCODERS if self.small else {}}
        yield Step("encoders", encoder_steps.encoders, tuned | widths, 120)
        golden = {"folders": self.golden, "device": self.device}
        yield Step("golden", model_steps.golden, golden, 120)

    def _runtime_steps(self) -> Iterator[Step | LeftOut]:
        tuned = self.timed()
        overrides = {key: tuned[key] for key in ("model", "device")}
        overrides |= {"cuda_graphs": tuned["graphs"], "model_options": tuned["options"]}
        server = {"overrides": overrides | ({"max_sessions": 3} if self.small else {})}
        file = {"file": str(self.out / "profile.json")}
        yield Step("profile", runtime_steps.profile, server | file, 240)
        load = {
            "chunk_ms": _UNMEASURED_CHUNK_MS,
            "duration_s": 3 if self.small else _TRACE_S,
            "folder": str(self.out / "trace"),
        }
        yield Step("trace", runtime_steps.trace, server | load, 140)
        step = Step("handoff", runtime_steps.handoff, server, 160)
        yield _unless(step, runtime_steps.find_obstacle_to_handoff(**server))

    def _family_steps(self) -> Iterator[Step]:
        for name in ("dreamx", "iris"):
            subject = self.subject(CONFIGS[name])
            yield Step(f"{name}_beside_plain", model_steps.beside_plain, subject, 270)

    def _config_steps(self) -> Iterator[Step]:
        for name in _OTHER_CONFIGS:
            limit_s = BUDGET_S / len(_OTHER_CONFIGS)
            yield Step(name, model_steps.speed, self.timed(name) | {"batches": [1]}, limit_s)

    def _attention_steps(self) -> Iterator[Step | LeftOut]:
        kernels = attention.preferred(torch.device(self.device), torch.bfloat16)
        for index, (name, kernel) in enumerate(kernels.items()):
            subject = self.timed()
            subject["options"]["attention"] = name
            limit_s = 90 if index else 180
            step = Step(f"attention_{name}", model_steps.attention_speed, subject, limit_s)
            yield _unless(
                step, None if kernel.is_installed() else f"{kernel.module} is not installed"
            )

    def _weights_steps(self) -> Iterator[Step | LeftOut]:
        trained = self.trained()
        files = {"picture_file": self.picture, "clip_file": str(self.out / "clip.gif")}
        for step in (
            Step("clip", encoder_steps.clip, trained | files, 220),
            Step("weights_beside_plain", model_steps.beside_plain, trained, 140),
            Step("weights_encoders", encoder_steps.encoders, trained | {"widths": {}}, 180),
        ):
            yield _unless(step, None if self.weights else "no weights were given")


def with_measured_load(step: Step, found: Mapping[str, Findings]) -> Step:
    """The trace asks for as much as the profile before it found the device to carry."""
    if step.name == "trace" and (batch_s := found.get("profile", {}).get("batch_s")):
        return step._replace(arguments={**step.arguments, "chunk_ms": 1000 * batch_s[0]})
    return step


def _unless(step: Step, obstacle: str | None) -> Step | LeftOut:
    return LeftOut(step.name, obstacle) if obstacle else step
