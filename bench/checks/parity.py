"""Checks the serving code against tensors recorded from the official ABot-World implementation.

python -P -m tempoact.bench.parity GOLDEN_FOLDER [--device cuda] [--graphs]
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tempoact.errors import Error
from tempoact.kernels.abot import checkpoint, taehv
from tempoact.kernels.abot.dims import CHUNK_LATENTS, FRAMES_PER_LATENT, KEYS, PIXELS_PER_LATENT
from tempoact.kernels.abot.engine import Opening
from tempoact.kernels.abot.model import AbotWorld, State
from tempoact.kernels.abot.options import USUAL_FORM
from tempoact.kernels.model import Form

_SAME_NAMES = ("dim", "ffn_dim", "num_heads", "num_layers", "freq_dim", "text_len", "text_dim")
_IRIS_EVENT_SHARE = 4  # of the text's rows, a quarter are the event's, as in the released model
_SAMPLER = {
    "num_frame_per_block": CHUNK_LATENTS,
    "denoising_step_list": [1000, 750, 500, 250],
    "timestep_shift": 5.0,
    "context_noise": 0,
    "key_order": KEYS,
}


class Golden:
    """A folder of weights, inputs and the outputs expected of them."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self.folder, self.device = folder, device
        self.config = json.loads((folder / "config.json").read_text())
        if self.config["sampler"] != _SAMPLER:
            raise Error("bad_checkpoint", f"{folder} was made with another sampler than {_SAMPLER}")
        self.tolerance: float = self.config["tolerance"]["float32"]
        self.inputs = self.tensors("inputs")
        self._iris, self._plans = map(self._optional, ("expected_iris", "expected_plans"))
        iris_cases = [x.removesuffix(".latents") for x in self._iris if x.endswith(".latents")]
        self.cases = [*self.config["cases"], *(f"iris {case}" for case in iris_cases)]
        # Cases such as "mixed.sinks", whose chunks take the forms that their plan lists.
        self.planned_cases = [x for x in self._plans if x.partition(".")[2] in self.config["cases"]]

    def tensors(self, name: str) -> dict[str, Tensor]:
        stored = checkpoint.read(self.folder / f"{name}.safetensors")
        return {key: x.to(self.device, torch.float32) for key, x in stored.items()}

    def options(self, case: str) -> dict[str, Any]:
        config, chosen = self.config, self._settings(case)
        height, width = self.inputs["first_frame_latent"].shape[-2:]
        reference_height, reference_width = self.inputs["ref_latents"].shape[-2:]
        options = {name: config[name] for name in _SAME_NAMES} | {
            "weights": str(self.folder.resolve()),
            "text_encoder": "none",
            "image_encoder": "none",
            "dtype": "float32",
            "eps": config["eps"],
            "latent_channels": config["in_dim"],
            "adapter_factor": config["downscale_factor_control_adapter"],
            "decoder_widths": config["taehv"]["decoder_widths"],
            "encoder_width": config["taehv"]["encoder_width"],
            "height": height * PIXELS_PER_LATENT,
            "width": width * PIXELS_PER_LATENT,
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
            return [USUAL_FORM] * len(self.inputs["keys"])
        plan = self._plans[f"{case.partition('.')[0]}.plan"].int().tolist()
        return [Form(length * FRAMES_PER_LATENT, steps) for length, steps in plan]

    def opening(self, case: str) -> Opening:
        mask = torch.tensor(self._settings(case)["ref_mask"] or [], device=self.device)
        references = self.inputs["ref_latents"][: len(mask)]
        return Opening(self.inputs["first_frame_latent"][0], references, mask.float())

    def prompts(self, case: str) -> list[Tensor]:
        """Each chunk's text embedding."""
        if case == "iris switch":
            return list(self._iris["switch.prompt_embeds"][self._iris["switch.prompt_index"].int()])
        return [self.inputs["prompt_embeds"]] * len(self.forms(case))

    def latents(self, case: str) -> list[Tensor]:
        """Each chunk's."""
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


class _RecordedNoise(AbotWorld):
    recorded: Tensor

    def noise(self, state: State) -> Tensor:
        return self.recorded[state.chunk % len(self.recorded)]  # plans and the warm-up run past it


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Infinite where there is a NaN, so that `max` and comparisons cannot overlook it."""
    error = (got - expected).abs().max() / expected.abs().max()
    return float(error.nan_to_num(torch.inf, torch.inf))


def _without_tf32() -> Any:
    """cuDNN would otherwise round the inputs of float32 convolutions to 10 bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def dit_errors(golden: Golden, case: str, graphs: bool = False, **overrides: Any) -> list[float]:
    """Each chunk's error, in a session that runs freely from its first."""
    model = _RecordedNoise(**golden.options(case) | overrides)
    model.recorded = golden.inputs["noise"]
    with _without_tf32():
        model.load(golden.device)
    model.reserve(2)
    model.warm_up(1, graphs)
    # The recorded embeddings stand in for the encoder, so that texts take their usual way.
    prompts, is_iris = golden.prompts(case), case.startswith("iris ")

    def encode(text: str, rows: int) -> Tensor:
        kind, index = text.split()
        return prompts[int(index)][-rows:] if kind == "event" else prompts[int(index)][:rows]

    model.conditioner.encode_text = encode
    state = model.begin(0, model.conditioner.prompt("scene 0"), golden.opening(case))
    errors = []
    chunks = zip(golden.forms(case), golden.latents(case), strict=True)
    for index, (form, expected) in enumerate(chunks):
        keys = golden.inputs["keys"][index % len(golden.inputs["keys"])].tolist()
        pressed = "".join(key for key, is_down in zip(KEYS, keys, strict=True) if is_down)
        texts = {"prompt": f"scene {index}"} | ({"event": f"event {index}"} if is_iris else {})
        [(state, _)] = model.step([state], [{"keys": pressed, **texts}], form)
        model.commit([state])
        errors.append(relative_error(model.latents(state), expected))
    if model.graphs.fallbacks:
        raise Error("model_error", f"case {case} was to run in graphs, but fell back to eager")
    return errors


def taehv_errors(golden: Golden) -> Iterator[tuple[str, float]]:
    weights, expected = golden.tensors("taew2_2"), golden.tensors("expected_taehv")
    memory = None
    for chunk, latents in enumerate(expected["decoder_latents"]):
        frames, memory = taehv.decode(weights, latents[None], memory)
        frames = frames[0, 0 if chunk else taehv.LEAD_IN_FRAMES :].clamp(0, 1)
        yield "decoder", relative_error(frames, expected[f"decoder_frames_{chunk}"])
    pictures, memory = expected["encoder_frames"] / 255, None
    for frames, wanted in zip(pictures, expected["encoder_latents"], strict=True):
        latents, memory = taehv.encode(weights, frames[None], memory)
        yield "encoder", relative_error(latents[0], wanted)
    latents, _ = taehv.encode(weights, pictures[:1, :1])
    yield "encoder, one frame", relative_error(latents[0], expected["encoder_single_latent"])


def worst_errors(golden: Golden, graphs: bool = False) -> dict[str, float]:
    cases = *golden.cases, *golden.planned_cases
    worst = {case: max(dit_errors(golden, case, graphs)) for case in cases}
    with _without_tf32():
        for name, error in taehv_errors(golden):
            worst[f"taehv {name}"] = max(error, worst.get(f"taehv {name}", 0.0))
    return worst


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check ABot-World against golden data.")
    parser.add_argument("golden", type=Path, help="the folder of golden data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--graphs", action="store_true", help="run through the graph runner")
    args = parser.parse_args(argv)
    try:
        golden = Golden(args.golden, args.device)
        worst = worst_errors(golden, args.graphs)
    except (Error, OSError, KeyError, ValueError) as error:
        print(
            f"cannot check against {args.golden}: {type(error).__name__}: {error}", file=sys.stderr
        )
        return 2
    print(f"Largest relative error in any chunk (tolerance {golden.tolerance:.0e}):")
    for name, value in worst.items():
        print(f"  {name:26}{value:9.1e}  {'ok' if value <= golden.tolerance else 'FAILED'}")
    return int(max(worst.values()) > golden.tolerance)


if __name__ == "__main__":
    sys.exit(main())
