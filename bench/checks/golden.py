"""Folders of weights, inputs, and the outputs that an official implementation made of them."""

import json
from abc import ABC, abstractmethod
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from torch import Tensor

from tempoact.bench.checks.gpu import random_checkpoint
from tempoact.bench.speed import kernel_speed
from tempoact.errors import Error
from tempoact.kernels.model import Form
from tempoact.kernels.wan import checkpoint, taehv
from tempoact.kernels.wan.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, KEYS, PIXELS_PER_LATENT
from tempoact.kernels.wan.engine import Opening
from tempoact.kernels.wan.model import WanWorld
from tempoact.kernels.wan.options import USUAL_FORM

_SAME_NAMES = (
    *("dim", "ffn_dim", "num_heads", "num_layers"),
    *("freq_dim", "text_len", "text_dim", "eps"),
)
_IRIS_EVENT_SHARE = 4  # of the text's rows, a quarter are the event's, as in the released model


class Golden(ABC):
    """Where a method gives a list, that has an entry for each of the case's chunks."""

    model: ClassVar[str]
    has_taehv: ClassVar[bool]

    def __init__(self, folder: Path, config: dict[str, Any], device: str) -> None:
        self.folder, self.config, self.device = folder, config, device
        self.tolerance: float = config["tolerance"]["float32"]
        self.inputs = self.tensors("inputs")
        self.cases = [*config["cases"]]
        self.planned_cases: list[str] = []  # whose chunks take other forms than the usual one

    def tensors(self, name: str) -> dict[str, Tensor]:
        stored = checkpoint.read(self.folder / f"{name}.safetensors")
        return {key: x.to(self.device, torch.float32) for key, x in stored.items()}

    def options(self, case: str) -> dict[str, Any]:
        height, width = self.inputs["first_frame_latent"].shape[-2:]
        return {name: self.config[name] for name in _SAME_NAMES} | {
            "weights": str(self.folder.resolve()),
            "text_encoder": "none",
            "image_encoder": "none",
            "dtype": "float32",
            "latent_channels": self.config["in_dim"],
            "height": height * PIXELS_PER_LATENT,
            "width": width * PIXELS_PER_LATENT,
        }

    def build(self, case: str, slots: int, **overrides: Any) -> WanWorld:
        return kernel_speed.build(self.options(case) | overrides, slots, self.device, self.model)

    def forms(self, case: str) -> list[Form]:
        return [USUAL_FORM] * len(self.latents(case))

    @abstractmethod
    def opening(self, case: str) -> Opening: ...

    @abstractmethod
    def noise(self, chunk: int) -> Tensor:
        """It repeats, since plans and the warm-up run past what was recorded."""

    @abstractmethod
    def actions(self, case: str) -> list[dict[str, Any]]:
        """The inputs, without their texts."""

    @abstractmethod
    def prompts(self, case: str) -> list[Tensor]:
        """The texts' embeddings."""

    @abstractmethod
    def latents(self, case: str) -> list[Tensor]: ...

    def _require(self, found: dict[str, Any], **sampler: Any) -> None:
        if differing := {key: found[key] for key, value in sampler.items() if found[key] != value}:
            text = f"{self.folder} was made with {differing}, but {self.model} has {sampler}"
            raise Error("bad_checkpoint", text)


class AbotGolden(Golden):
    model = "abot-world"
    has_taehv = True

    def __init__(self, folder: Path, config: dict[str, Any], device: str) -> None:
        super().__init__(folder, config, device)
        self._require(
            config["sampler"],
            num_frame_per_block=CHUNK_LATENTS,
            denoising_step_list=[1000, 750, 500, 250],
            timestep_shift=5.0,
            context_noise=0,
            key_order=KEYS,
        )
        self._iris, self._plans = map(self._optional, ("expected_iris", "expected_plans"))
        iris_cases = [x.removesuffix(".latents") for x in self._iris if x.endswith(".latents")]
        self.cases += [f"iris {case}" for case in iris_cases]
        # Such as "mixed.sinks": the name of a plan, and of a case.
        self.planned_cases = [x for x in self._plans if x.partition(".")[2] in config["cases"]]

    def options(self, case: str) -> dict[str, Any]:
        config, chosen = self.config, self._settings(case)
        reference_height, reference_width = self.inputs["ref_latents"].shape[-2:]
        options = super().options(case) | {
            "adapter_factor": config["downscale_factor_control_adapter"],
            "decoder_widths": config["taehv"]["decoder_widths"],
            "encoder_width": config["taehv"]["encoder_width"],
            "window": chosen["local_attn_size"],
            "sinks": chosen["sink_size"],
            "positions": chosen["rope_mode"],
            "rebase_limit": chosen["rebase_limit"] or 0,
            "references": len(chosen["ref_mask"] or ()),
            "reference_height": reference_height * PIXELS_PER_LATENT,
            "reference_width": reference_width * PIXELS_PER_LATENT,
        }
        if case.startswith("iris "):
            event_len = max(1, config["text_len"] // _IRIS_EVENT_SHARE)
            options |= {"version": "iris", "positions": "window", "event_len": event_len}
        if case in self.planned_cases:
            frames, steps = (
                sorted(set(x)) for x in zip(USUAL_FORM, *self.forms(case), strict=True)
            )
            options |= {"chunk_frames": frames, "denoising_steps": steps}
        return options

    def forms(self, case: str) -> list[Form]:
        if case not in self.planned_cases:
            return super().forms(case)
        plan = self._plans[f"{case.partition('.')[0]}.plan"].int().tolist()
        return [Form(length * FRAMES_PER_LATENT, steps) for length, steps in plan]

    def opening(self, case: str) -> Opening:
        mask = torch.tensor(self._settings(case)["ref_mask"] or [], device=self.device)
        references = self.inputs["ref_latents"][: len(mask)]
        return Opening(self.inputs["first_frame_latent"][0], references, mask.float())

    def noise(self, chunk: int) -> Tensor:
        return self.inputs["noise"][chunk % len(self.inputs["noise"])]

    def actions(self, case: str) -> list[dict[str, Any]]:
        keys = islice(cycle(self.inputs["keys"]), len(self.forms(case)))
        return [{"keys": _pressed(flags, KEYS)} for flags in keys]

    def prompts(self, case: str) -> list[Tensor]:
        if case == "iris switch":
            return list(self._iris["switch.prompt_embeds"][self._iris["switch.prompt_index"].int()])
        return [self.inputs["prompt_embeds"]] * len(self.forms(case))

    def latents(self, case: str) -> list[Tensor]:
        if case in self.planned_cases:
            lengths = [form.items // FRAMES_PER_LATENT for form in self.forms(case)]
            return list(self._plans[case].split_with_sizes(lengths))
        if case.startswith("iris "):
            return list(self._iris[f"{case.removeprefix('iris ')}.latents"])
        return list(self.tensors(f"expected_{case}")["latents"])

    def _optional(self, name: str) -> dict[str, Tensor]:
        return self.tensors(name) if (self.folder / f"{name}.safetensors").exists() else {}

    def _settings(self, case: str) -> Any:
        case = case.partition(".")[2] if case in self.planned_cases else case
        return self.config["cases"]["refs" if case == "iris switch" else case.removeprefix("iris ")]


class DreamXGolden(Golden):
    model = "dreamx-world"
    has_taehv = False

    def __init__(self, folder: Path, config: dict[str, Any], device: str) -> None:
        super().__init__(folder, config, device)
        self._require(config, timestep_shift=5.0, context_noise=0.1)

    def options(self, case: str) -> dict[str, Any]:
        chosen = {key: self.config["cases"][case][key] for key in ("window", "sinks", "positions")}
        own = {"attn_compress": self.config["attn_compress"], "decoder_widths": [4] * 4}
        return super().options(case) | chosen | own

    def build(self, case: str, slots: int, **overrides: Any) -> WanWorld:
        """The folder has no decoder. A random one serves, since no latent depends on it."""
        with TemporaryDirectory() as extra:
            dims = kernel_speed.parse_options(self.options(case), self.model).dims
            random_checkpoint.write_taehv(Path(extra), dims)
            return super().build(case, slots, extra_weights=extra, **overrides)

    def opening(self, case: str) -> Opening:
        first = self.inputs["first_frame_latent"]
        return Opening(first[0], first[:0], first.new_zeros(0))

    def noise(self, chunk: int) -> Tensor:
        by_chunk = torch.unflatten(self.inputs["noise"], 1, (-1, CHUNK_LATENTS))
        return by_chunk[:, chunk % by_chunk.shape[1]]

    def actions(self, case: str) -> list[dict[str, Any]]:
        chosen, items = self.config["cases"][case], USUAL_FORM.items
        keys: list[Any] = [
            _pressed(x, self.config["key_order"]) for x in self.inputs[chosen["input"]]
        ]
        chunks = range(len(self.latents(case)))
        if chosen["input"] == "frame_keys":
            starts = [items * chunk - taehv.LEAD_IN_FRAMES for chunk in chunks]
            keys = [keys[max(0, start) : start + items] for start in starts]
        return [{"keys": keys[chunk], "speed": chosen["speed"]} for chunk in chunks]

    def prompts(self, case: str) -> list[Tensor]:
        switches, number, prompts = self.config["cases"][case]["switches"], 0, []
        for chunk in range(len(self.latents(case))):
            number = switches.get(str(chunk), number)
            prompts.append(self.inputs["prompt_embeds"][number])
        return prompts

    def latents(self, case: str) -> list[Tensor]:
        frames = self.tensors(f"expected_{case}")["latents"]
        return list(torch.unflatten(frames, 0, (-1, CHUNK_LATENTS)))


def read_golden(folder: Path, device: str = "cpu") -> Golden:
    config = json.loads((folder / "config.json").read_bytes())
    return (DreamXGolden if "attn_compress" in config else AbotGolden)(folder, config, device)


def _pressed(flags: Tensor, order: str) -> str:
    return "".join(key for key, is_down in zip(order, flags.tolist(), strict=True) if is_down)
