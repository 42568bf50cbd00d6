"""A served model as a Gymnasium VectorEnv, in which a simple rule then balances 64 poles.

    python examples/vector_env.py

It needs `pip install gymnasium`. A model's `open` has no output, so an episode's first observation
comes from a step with the input "look", which changes nothing.
"""

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import tempoact

TICK_S = 0.02
MOST_STEPS = 200
LIMITS = np.array([2.4, np.inf, 0.21, np.inf])  # of position, speed, angle and angular speed


class Pole(tempoact.Model):
    """A pole on a cart, which action 0 pushes left and action 1 right."""

    rate = 1 / TICK_S
    example_inputs = ({"action": 0, "look": True}, {"action": 1, "look": False})

    def open(self, init, seed):
        return {"body": np.random.default_rng(seed).uniform(-0.05, 0.05, 4), "steps": 0}

    def check_input(self, value):
        if value["action"] not in (0, 1):
            raise ValueError("an action is 0 or 1")

    def step(self, states, inputs):
        bodies = np.array([state["body"] for state in states])
        _, speed, angle, turn = bodies.T
        force = np.array([20.0 * each["action"] - 10 for each in inputs])
        push = (force + 0.05 * turn**2 * np.sin(angle)) / 1.1
        twist = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - np.cos(angle) ** 2 / 22)
        change = np.stack([speed, push - twist * np.cos(angle) / 22, turn, twist], axis=1)
        return list(map(self.finish, states, inputs, bodies + TICK_S * change))

    def finish(self, state, value, body):
        if not value["look"]:
            state = {"body": body, "steps": state["steps"] + 1}
        output = {
            "observation": state["body"][None].astype(np.float32),
            "reward": float(not value["look"]),
            "terminated": bool((np.abs(state["body"]) > LIMITS).any()),
            "truncated": state["steps"] >= MOST_STEPS,
        }
        has_ended = output["terminated"] or output["truncated"]
        return state, tempoact.Final(output) if has_ended else output


class ServedEnv(VectorEnv):
    """The step after an episode's last ignores its action, and returns the next one's start."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, vector, observation_space, action_space):
        self.vector, self.num_envs = vector, vector.rows
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = batch_space(observation_space, vector.rows)
        self.action_space = batch_space(action_space, vector.rows)
        self.ended = np.zeros(vector.rows, bool)

    def reset(self, *, seed=None, options=None):
        """A whole number gives row i the seed `seed + i`. Later episodes' seeds follow from it."""
        if options:  # a row that has ended cannot show itself again, as "reset_mask" would need
            raise ValueError(f"this environment takes no options, such as {list(options)}")
        super().reset(seed=seed)
        self.ended[:] = True
        seeds = None if seed is None else seed + np.arange(self.num_envs)
        observations, *_, infos = self.advance(self.action_space.sample(), seeds)
        return observations, infos

    def step(self, actions):
        return self.advance(actions, None)

    def advance(self, actions, seeds):
        if self.ended.any():
            drawn = self.np_random.integers(2**63, size=self.ended.sum())
            self.vector.reset(self.ended, drawn if seeds is None else seeds)
        chunk = self.vector.step({"action": actions, "look": self.ended})
        self.ended = chunk.final.copy()
        for error in chunk.errors.values():  # Gymnasium has no way to fail one row
            raise error
        if chunk.reset:
            raise RuntimeError(f"a recovery has changed the episodes ({chunk.reset}): reset them")
        data = {key: column.copy() for key, column in chunk.data.items()}
        return data["observation"][:, 0], data["reward"], data["terminated"], data["truncated"], {}

    def close_extras(self, **_):
        self.vector.close()


def make_env(client, count):
    observations = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    return ServedEnv(client.open_vector(count), observations, spaces.Discrete(2))


if __name__ == "__main__":
    with (
        tempoact.serve(model=Pole, max_batch=64) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        env, falls, successes = make_env(client, 64), 0, 0
        observations, _ = env.reset(seed=0)
        for _ in range(500):
            actions = (observations[:, 2] + 0.5 * observations[:, 3] > 0).astype(int)
            observations, _, terminated, truncated, _ = env.step(actions)
            falls, successes = falls + terminated.sum(), successes + truncated.sum()
        env.close()
    print(f"{successes} poles stayed up for {MOST_STEPS} steps, and {falls} fell")
