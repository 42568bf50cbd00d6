"""The steps of `make gpu-check`, the most valuable first, and the time that each may take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tempoact.bench.checks.gpu import encoder_steps, model_steps, runtime_steps
from tempoact.bench.checks.gpu.runner import Findings, Step
from tempoact.bench.speed import kernel_speed
from tempoact.kernels.wan import attention

TUNED = runtime_steps.CONFIG
CONFIGS = {"0": TUNED, "iris": "iris-h100"}  # that each version's checkpoint runs on
RUNTIME_STEPS = ("handoff", "trace", "profile")

SMALL_OPTIONS = {
    "dim": 32,
    "ffn_dim": 48,
    "num_layers": 2,
    "num_heads": 2,
    "text_len": 136,
    "text_dim": 8,
    "freq_dim": 8,
    "adapter_factor": 1,
    "decoder_widths": [8, 8, 8, 8],
    "encoder_width": 4,
    "height": 32,
    "width": 64,
    "window": 12,
    "reference_height": 32,
    "reference_width": 32,
}
SMALL_ENCODERS = {"text_hidden": 12, "text_heads": 2, "vae_width": 4}

_ATTENTION_PACKAGES = {"flash3": "flash_attn_interface", "flash4": "flash_attn"}
_TRACE_S = 20  # the first snapshots are taken after 16
_UNMEASURED_CHUNK_MS = 200


@dataclass(frozen=True)
class Plan:
    out: Path
    device: str
    small: bool
    compile: bool
    attention: str
    golden: str | None
    version: str
    weights: str | None
    picture: str | None

    def options(self, config: str = TUNED, weights: str | None = None) -> dict[str, Any]:
        options = kernel_speed.config_options(config) | (SMALL_OPTIONS if self.small else {})
        compiles = self.compile and options["compile"]
        return options | {
            "weights": weights or "random",
            "compile": compiles,
            "attention": self.attention,
        }

    def steps(self, found: Mapping[str, Findings]) -> Iterator[Step]:
        """`found` is read as the steps are taken: some depend on what the first one measured."""
        tuned = {"options": self.options(), "device": self.device}
        trained = tuned | {"options": self.options(CONFIGS[self.version], self.weights)}
        kernels = {"batches": [1, 3], "kernels_file": str(self.out / "kernels.txt")}
        yield Step("tuned", model_steps.speed, tuned | kernels, 180)
        yield Step("tuned_beside_plain", model_steps.beside_plain, tuned, 90)
        if self.weights:
            files = {"picture_file": self.picture, "clip_file": str(self.out / "clip.gif")}
            yield Step("clip", encoder_steps.clip, trained | files, 150)
            yield Step("weights_beside_plain", model_steps.beside_plain, trained, 120)

        first, server = found.get("tuned", {}), {"overrides": self._overrides()}
        yield Step("handoff", runtime_steps.handoff, server, 130)
        load = {
            "chunk_ms": first.get("chunk_ms") or first.get("eager_b1_ms", _UNMEASURED_CHUNK_MS),
            "duration_s": 3 if self.small else _TRACE_S,
            "folder": str(self.out / "trace"),
        }
        yield Step("trace", runtime_steps.trace, server | load, 130)

        *fast, slowest = self._attention_steps(first.get("fast_paths", {}).get("attention"))
        yield from fast
        iris = tuned | {"options": self.options(CONFIGS["iris"])}
        yield Step("iris_beside_plain", model_steps.beside_plain, iris, 120)
        widths = {"widths": SMALL_ENCODERS if self.small else {}}
        yield Step("encoders", encoder_steps.encoders, trained | widths, 100)
        bfloat16 = tuned | {"options": self.options("abot-h100"), "batches": [1]}
        yield Step("bfloat16", model_steps.speed, bfloat16, 60)
        yield Step("golden", model_steps.golden, {"folder": self.golden, "device": self.device}, 60)
        yield slowest
        file = {"file": str(self.out / "profile.json")}
        yield Step("profile", runtime_steps.profile, server | file, 150)

    def _overrides(self) -> dict[str, Any]:
        options = self.options()
        graphs = model_steps.has_graphs(options, self.device)
        few = {"max_sessions": 3} if self.small else {}
        return {"device": self.device, "cuda_graphs": graphs, "model_options": options, **few}

    def _attention_steps(self, timed: str | None) -> Iterator[Step]:
        """The last is the kernel that runs anywhere."""
        *names, anywhere = attention.preferred(torch.device(self.device), torch.bfloat16)
        absent = [name for name, package in _ATTENTION_PACKAGES.items() if not find_spec(package)]
        usable = [name for name in names if name not in (timed, *absent)]
        for name in (*usable, anywhere):
            arguments = {"options": self.options() | {"attention": name}, "device": self.device}
            yield Step(f"attention_{name}", model_steps.attention_speed, arguments, 60)
