"""examples/ros2_node.py between a served policy and an arm's topics, over real DDS.

By default DDS announces itself by multicast. Here it may look only at the loopback of a network
namespace of the test's own.
"""

import array
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import rclpy
from namespaces import lone_host
from sensor_msgs.msg import Image, JointState

import tempoact

NODE = Path(__file__).parents[2] / "examples/ros2_node.py"
JOINTS = ["shoulder", "elbow"]
HEIGHT, WIDTH, PADDING = 480, 640, 16
PATIENCE_S = 90


def policy(batch):
    """Go half of the way to the angles that the picture shows in red and blue."""
    assert set(batch["task"]) == {"reach"}
    target = batch["observation.images.front"].mean(axis=(1, 2))[:, [0, 2]] / 100
    return np.repeat((batch["observation.state"] + target)[:, None] / 2, 20, axis=1)


def serve(bind):
    example = {
        "observation.state": np.zeros(2, np.float32),
        "observation.images.front": np.zeros((HEIGHT, WIDTH, 3), np.uint8),
        "task": "reach",
    }
    return tempoact.serve(model=tempoact.wrap(policy, example, rate=20), bind=bind)


class Arm:
    """It is at once where it is told to be."""

    def __init__(self):
        self.node = rclpy.create_node("arm")
        self.angles, self.commands, self.image = [0.0, 0.0], 0, None
        self._states = self.node.create_publisher(JointState, "joint_states", 1)
        self._images = self.node.create_publisher(Image, "/camera/image_raw", 1)
        self.node.create_subscription(JointState, "joint_commands", self._obey, 1)
        self.node.create_timer(0.05, self._publish)

    def show(self, red, blue):
        rows = np.zeros((HEIGHT, 3 * WIDTH + PADDING), np.uint8)
        rows[:, : 3 * WIDTH] = [blue, 0, red] * WIDTH
        layout = {"height": HEIGHT, "width": WIDTH, "step": rows.shape[1], "encoding": "bgr8"}
        self.image = Image(data=array.array("B", rows.tobytes()), **layout)

    def is_at(self, *angles):
        return np.allclose(self.angles, angles, atol=0.03)

    def _obey(self, command):
        assert command.name == JOINTS
        self.angles, self.commands = list(command.position), self.commands + 1

    def _publish(self):
        positions = [9.0, *reversed(self.angles)]
        self._states.publish(JointState(name=["wheel", *reversed(JOINTS)], position=positions))
        if self.image:
            self._images.publish(self.image)


@pytest.fixture
def arm(monkeypatch, tmp_path):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.delenv("ROS_STATIC_PEERS", raising=False)
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    with (
        lone_host() as host,
        host,
        rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO),
    ):
        yield Arm()


@pytest.mark.timeout(600)
def test_the_node_follows_the_policy_through_a_restart_and_stops_when_blind(arm, tmp_path):
    address, log = "tcp://127.0.0.1:5870", tmp_path / "node.log"
    parameters = [f"joints:={JOINTS}", "cameras:=[front]", "task:=reach", f"address:={address}"]
    command = [sys.executable, NODE, "--ros-args", "-r", "front:=/camera/image_raw"]
    command += [word for each in parameters for word in ("-p", each)]

    def spin_until(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            rclpy.spin_once(arm.node, timeout_sec=0.05)

    def stays_quiet():
        heard, since = arm.commands, time.monotonic()
        spin_until(lambda: arm.commands != heard or time.monotonic() > since + 1.5)
        return arm.commands == heard

    with log.open("w") as output, ExitStack() as stack:
        with serve(address):
            node = stack.enter_context(subprocess.Popen(command, stderr=output))
            stack.callback(node.kill)
            arm.show(red=150, blue=40)
            spin_until(lambda: arm.is_at(1.5, 0.4))
        arm.show(red=20, blue=200)
        spin_until(stays_quiet)
        with serve(address):
            spin_until(lambda: arm.is_at(0.2, 2.0))
            arm.image = None
            spin_until(stays_quiet)
            arm.show(red=100, blue=100)
            spin_until(lambda: arm.is_at(1.0, 1.0))
            node.send_signal(signal.SIGINT)
            assert node.wait() == 0, log.read_text()
