"""A MuJoCo arm follows a ball. A 10 Hz camera policy aims, and a 500 Hz policy gives the torques.

    python examples/arm.py                    follows the ball
    python examples/arm.py --kill reflex      brakes, and says why. Or name the pool `camera`
    python examples/arm.py --freeze camera    the same, when the worker only falls silent

Each policy has a pool and a process of its own. Needs `mujoco`.
"""

import argparse
import os
import signal
import time

import numpy as np

import tempoact

RATE, CAMERA_RATE, HORIZON = 500, 10, 10
LINK_M, MAX_TORQUE = 0.3, 6.0
PIXELS, VIEW_M = 96, 0.6
MOST_MISSES = 25  # in a row. Through fewer, the arm only brakes for a moment
PLACES = (np.arange(PIXELS) + 0.5) * VIEW_M / PIXELS

SCENE = f"""
<mujoco>
  <option timestep="{1 / RATE}"/>
  <default>
    <joint axis="0 0 1" damping="0.05" armature="0.02"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 {LINK_M} 0 0" contype="0"/>
  </default>
  <worldbody>
    <body><joint name="shoulder"/><geom/>
      <body pos="{LINK_M} 0 0"><joint name="elbow"/><geom/><site pos="{LINK_M} 0 0"/></body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


def aim(pictures):
    """From [batch, height, width, 3] to the joint angles that reach the ball, for each step."""
    time.sleep(0.05)  # stands in for a large network
    red = pictures[..., 0] + 1e-9
    x, y = (red.sum(axis) @ PLACES / red.sum((1, 2)) for axis in (1, 2))
    elbow = 2 * np.arccos(np.clip(np.hypot(x, y) / (2 * LINK_M), 0, 1))
    angles = np.stack([np.arctan2(y, x) - elbow / 2, elbow], axis=1)
    return np.repeat(angles[:, None], HORIZON, axis=1)


def track(batch):
    """One action: [batch, 1, 2]."""
    torques = 30 * (batch["goal"] - batch["angles"]) - 3 * batch["speeds"]
    return torques.clip(-MAX_TORQUE, MAX_TORQUE)[:, None]


def brake(observation):
    return (-3 * observation["speeds"]).clip(-MAX_TORQUE, MAX_TORQUE)


def draw(ball):
    picture = np.zeros((PIXELS, PIXELS, 3), np.uint8)
    picture[np.hypot(PLACES - ball[0], PLACES[:, None] - ball[1]) < 0.02, 0] = 255
    return picture


JOINTS = dict.fromkeys(("angles", "speeds", "goal"), np.zeros(2))
camera = tempoact.wrap(aim, draw((0.3, 0.3)), rate=CAMERA_RATE, actions=[("angle", 2)])
reflex = tempoact.wrap(track, JOINTS, rate=RATE, bounds=(-MAX_TORQUE, MAX_TORQUE))
POOLS = {name: {"model": f"arm:{name}", "max_batch": 1} for name in ("reflex", "camera")}


class Robot:
    def __init__(self, client, wait_s=1 / RATE, **camera_options):
        import mujoco  # which the workers do without

        self._step = mujoco.mj_step
        self._scene = mujoco.MjModel.from_xml_string(SCENE)
        self.arm = mujoco.MjData(self._scene)
        self.arm.qpos[:] = 0, 1.5
        self.faults = {}  # for which it has stopped for good: a pool's last starved tick
        self._misses = 0
        self.reflex = client.control(model="reflex", wait_s=wait_s, fallback=brake)
        self.camera = client.control(model="camera", servo_rate=RATE, latch=True, **camera_options)
        self._picture = draw(self.ball)
        self.camera.prime(self._picture)

    @property
    def ball(self):
        return 0.3 + 0.1 * np.array([np.cos(self.arm.time / 2), np.sin(self.arm.time / 2)])

    @property
    def distance_m(self):
        return np.linalg.norm(self.arm.site_xpos[0, :2] - self.ball)

    def tick(self):
        if self.camera.counters.ticks % (RATE // CAMERA_RATE) == 0:
            self._picture = draw(self.ball)
        aimed = self.camera.tick(self._picture)
        goal = self.arm.qpos if aimed.starved else aimed.action
        joints = {"angles": self.arm.qpos, "speeds": self.arm.qvel, "goal": goal}
        moved = self.reflex.tick(joints)

        self._misses = self._misses + 1 if moved.starved else 0
        is_explained = "reflex" in self.faults and self.faults["reflex"].reason == "dead_worker"
        if self._misses > MOST_MISSES and not is_explained:
            self.faults["reflex"] = moved
        if aimed.starved:
            self.faults["camera"] = aimed
        self.arm.ctrl[:] = brake(joints) if self.faults else moved.action
        self._step(self._scene, self.arm)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--kill", choices=POOLS, help="this pool's worker, after 2 s")
    parser.add_argument("--freeze", choices=POOLS, help="this pool's worker, after 2 s")
    args = parser.parse_args()

    with (
        tempoact.serve(models=POOLS, isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        pids = {each["model"]: each["pid"] for each in client.status()["workers"]}
        robot, due_at = Robot(client), time.monotonic()
        try:
            for step in range(round(args.seconds * RATE)):
                if step == 2 * RATE and (pool := args.kill or args.freeze):
                    os.kill(pids[pool], signal.SIGKILL if args.kill else signal.SIGSTOP)
                robot.tick()
                due_at = max(due_at + 1 / RATE, time.monotonic() - 0.01)
                time.sleep(max(0, due_at - time.monotonic()))
        finally:
            if args.freeze and not args.kill:
                os.kill(pids[args.freeze], signal.SIGKILL)
        print("the fast loop:", robot.reflex.counters)
    for pool, tick in robot.faults.items():
        print(f"braked to {abs(robot.arm.qvel).max():.3f} rad/s for the pool {pool}")
        print(f"{tick.reason}: {tick.error}")
    if not robot.faults:
        print(f"followed the ball, {100 * robot.distance_m:.0f} cm behind it")


if __name__ == "__main__":
    main()
