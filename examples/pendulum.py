"""Hold Gymnasium's pendulum at a lean, by the wall clock, under a policy that takes 0.3 s.

    python examples/pendulum.py                  stays up
    python examples/pendulum.py --disturb        stays up through a handoff and a killed worker
    python examples/pendulum.py --prefetch 0     falls while it waits for its second chunk

Leaning takes constant torque, so a gap in the actions drops the pendulum. Needs `gymnasium`.
"""

import argparse
import math
import os
import signal
import threading
import time

import gymnasium
import numpy as np

import tempoact

RATE = 20  # Pendulum-v1 steps by 0.05 s
HORIZON = 40
GRAVITY = 5.0
MAX_TORQUE = 2.0
LEAN_RAD = 0.6
FALLEN_RAD = 1.2  # beyond 0.93 rad, gravity is stronger than the motor
INFERENCE_S = 0.3
MOTOR_OFF = np.zeros(1)
# A worker tries every batch size as it starts, and one pendulum needs only the first.
CONFIG = {"workers": 2, "isolation": "process", "max_batch": 1}


def advance(angle, speed, torque):
    """The pendulum's equations, for one step."""
    speed = speed + (1.5 * GRAVITY * np.sin(angle) + 3 * torque) / RATE
    return angle + speed / RATE, speed


def policy(observations, control):
    """Roll a feedback law out through the equations: [batch, 3] to [batch, HORIZON, 1]."""
    time.sleep(INFERENCE_S)  # stands in for a large network
    angle, speed = np.arctan2(observations[:, 1], observations[:, 0]), observations[:, 2]

    # Real-time chunking: what the robot will do while this call runs is already decided.
    torques = np.full((len(observations), HORIZON), np.nan)
    for row, previous, delay in zip(torques, control["previous"], control["delay"], strict=True):
        if previous is not None:
            decided = previous[:delay, 0]
            row[: len(decided)] = decided

    for column in torques.T:
        wanted = -0.5 * GRAVITY * np.sin(angle) - 3 * (angle - LEAN_RAD) - 2 * speed
        column[:] = np.where(np.isnan(column), wanted.clip(-MAX_TORQUE, MAX_TORQUE), column)
        angle, speed = advance(angle, speed, column)
    return torques[:, :, None]


model = tempoact.wrap(policy, example=np.zeros(3), rate=RATE, with_control=True)


class Plant:
    """The pendulum, with a slightly noisy motor."""

    def __init__(self, seed=0):
        self._env = gymnasium.make("Pendulum-v1", g=GRAVITY, max_episode_steps=-1)
        self._env.reset(seed=seed)
        self._noise = np.random.default_rng(seed)
        self._env.unwrapped.state = np.array([LEAN_RAD - 0.1, 0.0])
        self.step(MOTOR_OFF)

    @property
    def angle(self):
        return math.atan2(self.observation[1], self.observation[0])

    @property
    def fallen(self):
        return abs(self.angle) > FALLEN_RAD

    def step(self, torque):
        self.observation, *_ = self._env.step(torque + self._noise.normal(0, 0.005))


def balance(loop, plant, keep_going, show=None):
    """Tick by the wall clock while `keep_going(step)`. Return whether the plant stayed up."""
    loop.prime(plant.observation)
    started_at, step = time.monotonic(), 0
    while keep_going(step) and not plant.fallen:
        tick = loop.tick(plant.observation)
        if tick.error:  # the plant does not wait, and the tick still has an action for it
            print(tick.error)
        plant.step(tick.action)
        if show:
            show(tick, plant)
        step += 1
        time.sleep(max(0, started_at + step / RATE - time.monotonic()))
    return not plant.fallen


def disturb(client, loop):
    """Move the session to the other worker, and then kill that one."""
    time.sleep(1)
    other = next(each for each in client.status()["workers"] if each["id"] != loop.worker)
    client.migrate(loop.id, other["id"])
    print(f"moved to {other['id']}")
    time.sleep(1)
    os.kill(other["pid"], signal.SIGKILL)
    print(f"killed {other['id']}")


def draw(tick, plant):
    if tick.step % 4 == 0 or tick.starved:
        gauge = "o".rjust(round(20 + 20 * plant.angle)).ljust(46)
        print(f"{tick.step / RATE:5.2f} s |{gauge}| {'STARVED' if tick.starved else ''}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--prefetch", type=int, default=HORIZON // 2, help="actions in reserve")
    parser.add_argument("--disturb", action="store_true")
    args = parser.parse_args()

    with (
        tempoact.serve(model="pendulum:model", **CONFIG) as runtime,
        tempoact.connect(runtime.address) as client,
        client.control(prefetch=args.prefetch, fallback=MOTOR_OFF) as loop,
    ):
        if args.disturb:
            threading.Thread(target=disturb, args=(client, loop), daemon=True).start()
        upright = balance(loop, Plant(), lambda step: step < args.seconds * RATE, draw)
        print("stayed up" if upright else "fell", loop.counters)


if __name__ == "__main__":
    main()
