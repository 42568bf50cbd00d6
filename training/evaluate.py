"""Measure a demo checkpoint against the renderer, through the model that serves it."""

import argparse
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

import motion
from demo_config import MODEL_OPTIONS, WEIGHTS_FOLDER
from scenery import render
from tempoact.kernels.abot.model import AbotWorld
from tempoact.kernels.model import Form
from tempoact.kernels.wan.checkpoint import STARTS_FILE
from tempoact.kernels.wan.dims import FRAMES_PER_LATENT, KEYS
from tempoact.kernels.wan.options import USUAL_FORM

MOVES = ("W", "A", "S", "D", "I", "J", "K", "L", "WJ", "WL", "SA", "WDI")
HELD_OUT_SEED = 100  # training draws its poses from other seeds


class Players:
    """Sessions of the serving model, one from each of `poses`, that step as a batch."""

    def __init__(self, folder: Path, poses: Tensor, **options: Any) -> None:
        with TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            save_file({"latents": motion.to_latents(poses).contiguous()}, Path(copy, STARTS_FILE))
            self._model = AbotWorld(**MODEL_OPTIONS | options | {"weights": copy})
            self._model.load("cpu")
        self._model.reserve(len(poses))
        self._states = [self._model.open(None, seed) for seed in range(len(poses))]

    def hold(self, moves: Sequence[str], form: Form) -> Tensor:
        """As many frames as a whole chunk has, from chunks of this form."""
        chunks = [self.press(moves, form) for _ in range(math.ceil(USUAL_FORM.items / form.items))]
        return torch.cat(chunks, 1)[:, : USUAL_FORM.items]

    def press(self, moves: Sequence[str], form: Form = USUAL_FORM) -> Tensor:
        """The next chunk of each session: [B, frames, 3, H, W] in [0, 1]."""
        results = self._model.step(self._states, [{"keys": move} for move in moves], form)
        self._states = [state for state, _ in results]
        frames = torch.stack([torch.as_tensor(output["frames"]) for _, output in results])
        self._model.commit(self._states)
        return frames.movedim(-1, 2) / 255


@dataclass(frozen=True)
class Closeness:
    """The PSNR of a chunk against the renderer's, for the model and for two baselines."""

    model_db: float
    repeated_frame_db: float
    wrong_keys_db: float


def next_chunk_closeness(
    folder: Path, starts: int, form: Form = USUAL_FORM, **options: Any
) -> Closeness:
    """Play one chunk from each held-out start, and score the 12 frames after it."""
    poses = held_out_poses(starts)
    opening, moves = random_moves(starts, seed=0), random_moves(starts, seed=1)
    wrong_moves = [
        MOVES[MOVES.index(move) - 1 - i % (len(MOVES) - 1)] for i, move in enumerate(moves)
    ]
    # A first chunk spends one of its latents on the starting view.
    reached = motion.walk(poses, _keys(opening), motion.CHUNK_FRAMES - FRAMES_PER_LATENT)[:, -1]
    truth = render(motion.walk(reached, _keys(moves), motion.CHUNK_FRAMES))

    players, misled = Players(folder, poses, **options), Players(folder, poses, **options)
    last_frame = players.press(opening)[:, -1:]
    misled.press(opening)
    chunks = players.hold(moves, form), last_frame, misled.hold(wrong_moves, form)
    return Closeness(*(psnr_db(chunk, truth) for chunk in chunks))


def late_slides_px(folder: Path, starts: int, chunks: int = 60) -> dict[str, list[int]]:
    """Wander, and then see how far right a chunk of J, of L and of no key slides each picture."""
    players = Players(folder, held_out_poses(starts))
    for chunk in range(chunks):
        players.press(random_moves(starts, seed=chunk))
    for _ in range(3):  # the view levels itself, after which only turning moves it
        before = players.press([""] * starts)[:, -1]
    slides = {}
    for move in ("J", "L", ""):
        players.press([move] * starts)
        after = players.press([""] * starts)[:, -1]  # at rest, as a moving picture lags a little
        slides[move], before = _slide_px(before, after), after
    return slides


def save_picture(folder: Path, path: Path, zoom: int = 2) -> None:
    """One walk, a frame from each chunk: the renderer's above, and the served model's below."""
    pose = torch.tensor([[-2.6, -0.3, -0.5, 0]])
    players = Players(folder, pose)
    columns = []
    for move in ("", "WL", "L", "WL", "WL", "WLI", "WL"):
        pose = motion.walk(pose, _keys([move]), motion.CHUNK_FRAMES)[:, -1]
        columns.append(torch.cat([render(pose)[0], players.press([move])[0, -1]], 1))
    picture = Image.fromarray((255 * torch.cat(columns, 2)).byte().movedim(0, -1).numpy())
    picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.BICUBIC).save(
        path
    )


def held_out_poses(count: int) -> Tensor:
    with torch.random.fork_rng([]):
        torch.manual_seed(HELD_OUT_SEED)
        return motion.random_poses(count)


def random_moves(count: int, seed: int) -> list[str]:
    generator = torch.Generator().manual_seed(seed)
    return [MOVES[index] for index in torch.randint(len(MOVES), (count,), generator=generator)]


def psnr_db(frames: Tensor, truth: Tensor) -> float:
    return -10 * (frames - truth).square().mean().log10().item()


def _keys(moves: Sequence[str]) -> Tensor:
    return torch.tensor([[float(key in move) for key in KEYS] for move in moves])


def _slide_px(before: Tensor, after: Tensor) -> list[int]:
    """The shift to the right that best turns each picture of `before` into that of `after`."""
    width = motion.SIZE_PX
    shifts = torch.arange(-width // 2, width // 2 + 1)
    errors = [
        (after - before.roll(shift, -1))[..., max(shift, 0) : width + shift]
        .square()
        .mean((1, 2, 3))
        for shift in shifts.tolist()
    ]
    return shifts[torch.stack(errors).argmin(0)].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=WEIGHTS_FOLDER, help="a checkpoint folder")
    parser.add_argument("--picture", type=Path, help="where to save a picture of one walk")
    arguments = parser.parse_args()
    closeness = next_chunk_closeness(arguments.weights, starts=128)
    print(f"next chunk:          {closeness.model_db:.1f} dB")
    tuned = next_chunk_closeness(arguments.weights, starts=128, dtype="fp8", compile=True)
    print(f"in FP8, compiled:    {tuned.model_db:.1f} dB")
    print(f"repeated last frame: {closeness.repeated_frame_db:.1f} dB")
    print(f"wrong keys:          {closeness.wrong_keys_db:.1f} dB")
    for move, slides in late_slides_px(arguments.weights, starts=16).items():
        print(f"after 60 chunks, {move or 'no key'} slides by {min(slides)} to {max(slides)} px")
    for form in AbotWorld(**MODEL_OPTIONS).options.forms[1:]:
        model_db = next_chunk_closeness(arguments.weights, starts=128, form=form).model_db
        print(f"{form.items:2} frames in {form.effort} steps: {model_db:.1f} dB")
    if arguments.picture:
        save_picture(arguments.weights, arguments.picture)


if __name__ == "__main__":
    main()
