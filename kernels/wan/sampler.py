"""The noise levels that a chunk passes through."""

TIMESTEPS_PER_SIGMA = 1000
# 1, 3/4, 1/2 and 1/4, shifted by 5 towards noise.
SIGMAS = tuple(5 * level / (1 + 4 * level) for level in (1, 0.75, 0.5, 0.25))
LEVELS = {4: (0, 1, 2, 3), 3: (0, 2, 3), 2: (0, 3)}  # the passes that so many steps run
