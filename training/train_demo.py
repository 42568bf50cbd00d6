"""Train the demo world from nothing, and write its checkpoint."""

import argparse
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import motion
from demo_config import MODEL_OPTIONS, WEIGHTS_FOLDER
from fit_dit import fit_dit
from fit_taehv import fit_decoder, fit_encoder
from tempoact.kernels.abot.model import Abot, AbotWorld
from tempoact.kernels.wan.checkpoint import STARTS_FILE, TAEHV_FILES
from tempoact.kernels.wan.weights import Weights

STARTS = 64
GOLDEN_ANGLE_RAD = math.pi * (3 - math.sqrt(5))


def train(folder: Path, effort: float = 1) -> None:
    """Each network has a seed of its own, so a change to one leaves the others as they were."""

    def steps(count: int) -> int:
        return math.ceil(effort * count)

    options = AbotWorld(**MODEL_OPTIONS).options
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(1)
    encoder = fit_encoder(options.dims, steps(1500))
    torch.manual_seed(2)
    dit = fit_dit(options, steps(1600), steps(700))
    torch.manual_seed(3)
    decoder = fit_decoder(options.dims, steps(8000), steps(6000))
    torch.manual_seed(4)
    _save({"latents": motion.to_latents(_starts())}, folder / STARTS_FILE)
    _save(dit, folder / Abot.dit_file)
    _save({**encoder, **decoder}, folder / TAEHV_FILES[0])


def _starts() -> Tensor:
    """Level views. Seed 0 faces the sun, and neighbouring seeds face far apart."""
    poses = motion.random_poses(STARTS)
    poses[:, 2] = GOLDEN_ANGLE_RAD * torch.arange(STARTS)
    poses[:, 3] = 0
    return poses


def _save(tensors: Weights, path: Path) -> None:
    save_file({name: tensor.half().contiguous() for name, tensor in tensors.items()}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=WEIGHTS_FOLDER, help="the checkpoint's folder")
    parser.add_argument("--effort", type=float, default=1, help="a factor on the number of steps")
    arguments = parser.parse_args()
    if not 0 < arguments.effort < math.inf:
        parser.error("--effort must be a positive number")
    torch.set_num_threads(1)  # the weights would otherwise depend on the number of cores
    torch.set_flush_denormal(True)  # the momentum of an idle unit decays into slow arithmetic
    train(arguments.out, arguments.effort)


if __name__ == "__main__":
    main()
