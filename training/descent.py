"""Gradient descent on a dict of weights: Muon for the hidden matrices, Adam for the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle

import torch
from torch import Tensor
from tqdm import trange

from tempoact.kernels.wan.weights import Weights

WARM_UP_STEPS = 30
MOMENTUM = 0.9
WEIGHT_DECAY = 0.02
# Muon gives every direction an equal step, which suits neither end of a network.
ADAM_LAYERS = ("patch_embedding.", "time_embedding.", "head.", "decoder.22.", "encoder.17.")


def descend(
    title: str, weights: Weights, losses: Iterator[Tensor], steps: int, rate: float
) -> None:
    """Change `weights` in place, one step for each loss, at a rate that falls linearly to zero."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in weights.items():
        is_matrix = name.endswith("weight") and weight.ndim > 1 and not name.startswith(ADAM_LAYERS)
        (matrices if is_matrix else others).append(weight.requires_grad_())
    muon, adam = _Muon(matrices), torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)
    progress = trange(steps, desc=title, mininterval=1)
    for step, loss in zip(progress, losses, strict=False):
        torch.autograd.backward(loss)
        step_rate = rate * min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
        muon.step(step_rate)
        adam.param_groups[0]["lr"] = step_rate
        adam.step()
        for weight in weights.values():
            weight.grad = None
        progress.set_postfix(loss=loss.item(), refresh=False)
    for weight in weights.values():
        weight.requires_grad_(False)


def interleave(start: Callable[[], Iterator[Tensor]], count: int = 12) -> Iterator[Tensor]:
    """Take losses from several walks in turn, since one walk's next view is much like its last."""
    return map(next, cycle([start() for _ in range(count)]))


class _Muon:
    """Unlike torch's, it takes convolution kernels, and stacks like shapes to save on calls."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            self._groups[weight.shape].append(weight)
        self._momenta = [torch.stack(group).detach() * 0 for group in self._groups.values()]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self._groups.values(), self._momenta, strict=True):
            gradients = torch.stack(
                [torch.zeros_like(w) if w.grad is None else w.grad for w in group]
            )
            momentum.lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalise(gradients.lerp_(momentum, MOMENTUM).flatten(2))
            size = 0.2 * max(updates.shape[1:]) ** 0.5  # that of Adam's steps, so one rate serves
            for weight, update in zip(group, updates, strict=True):
                weight.mul_(1 - rate * WEIGHT_DECAY).sub_(update.view_as(weight), alpha=rate * size)


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of matrices [n, rows, columns] near 1, by Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    x = x / x.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
    for _ in range(4):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
