"""The noise levels that a chunk passes through."""

from dataclasses import dataclass

TIMESTEPS_PER_SIGMA = 1000
# 1, 3/4, 1/2 and 1/4, shifted by 5 towards noise.
SIGMAS = tuple(5 * level / (1 + 4 * level) for level in (1, 0.75, 0.5, 0.25))
LEVELS = {4: (0, 1, 2, 3), 3: (0, 2, 3), 2: (0, 3)}  # the passes that so many steps run


@dataclass(frozen=True)
class Sampler:
    sigmas: tuple[float, ...] = SIGMAS  # of the four denoising passes
    refresh_sigma: float = 0.0  # what the pass that fills the cache is told; it adds no noise
