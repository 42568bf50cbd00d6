"""Checks the serving code against tensors recorded from a model's official implementation."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tempoact.bench.checks.golden import Golden, read_golden
from tempoact.errors import Error
from tempoact.kernels.wan import taehv


def relative_error(got: Tensor, expected: Tensor) -> float:
    """Infinite where there is a NaN, so that `max` and comparisons cannot overlook it."""
    error = (got - expected).abs().max() / expected.abs().max()
    return float(error.nan_to_num(torch.inf, torch.inf))


def _without_tf32() -> Any:
    """cuDNN would otherwise round the inputs of float32 convolutions to 10 bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def dit_errors(golden: Golden, case: str, graphs: bool = False, **overrides: Any) -> list[float]:
    """Each chunk's error, in a session that runs freely from its first."""
    with _without_tf32():
        model = golden.build(case, slots=2, **overrides)
    vars(model)["noise"] = lambda state: golden.noise(state.chunk)
    model.warm_up(1, graphs)
    # The recorded embeddings stand in for the encoder, so that texts take their usual way.
    prompts, has_event = golden.prompts(case), model.options.settings.event_len

    def encode(text: str, rows: int) -> Tensor:
        kind, index = text.split()
        return prompts[int(index)][-rows:] if kind == "event" else prompts[int(index)][:rows]

    model.conditioner.encode_text = encode
    state = model.begin(0, model.conditioner.prompt("scene 0"), golden.opening(case))
    errors = []
    chunks = zip(golden.actions(case), golden.forms(case), golden.latents(case), strict=True)
    for index, (action, form, expected) in enumerate(chunks):
        texts = {"prompt": f"scene {index}"} | ({"event": f"event {index}"} if has_event else {})
        [(state, _)] = model.step([state], [action | texts], form)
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
        for name, error in taehv_errors(golden) if golden.has_taehv else ():
            worst[f"taehv {name}"] = max(error, worst.get(f"taehv {name}", 0.0))
    return worst


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check a world model against golden data.")
    parser.add_argument("golden", type=Path, help="the folder of golden data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--graphs", action="store_true", help="run through the graph runner")
    args = parser.parse_args(argv)
    try:
        golden = read_golden(args.golden, args.device)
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
