"""A ROS 2 node that drives an arm from a served policy. See docs/integrations.md#ros-2.

    python examples/ros2_node.py --ros-args -p address:=tcp://127.0.0.1:5870 \
        -p "joints:=[shoulder, elbow]" -p "cameras:=[front]" -r front:=/camera/image_raw
"""

import time
from contextlib import suppress
from functools import partial

import numpy as np
import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image, JointState

import tempoact

NEWEST_ONLY = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
CHANNELS = {"rgb8": slice(None), "bgr8": slice(None, None, -1)}


class PolicyNode(Node):
    def __init__(self) -> None:
        super().__init__("tempoact_policy")
        self.joints = self.parameter("joints", ["joint1"])
        self.cameras = [name for name in self.parameter("cameras", [""]) if name]
        self.sensor_timeout_s = self.parameter("sensor_timeout_s", 0.5)
        self.readings: dict[str, tuple[float, object]] = {}  # by name: when it came, and its value
        self.was_blind = False

        address = self.parameter("address", "tcp://127.0.0.1:5870")
        self.client = tempoact.connect(address, key=self.parameter("key", "") or None)
        self.task = self.parameter("task", "")
        self.loop = self.client.control(
            model=self.parameter("model", "") or None,
            encoding=self.parameter("encoding", "jpeg"),
            history=self.parameter("history", 0) or None,
            fallback=np.zeros(len(self.joints)),  # never published, but it fixes an action's size
            reopen=True,
        )

        self.create_subscription(JointState, "joint_states", self.on_joints, NEWEST_ONLY)
        for name in self.cameras:
            self.create_subscription(Image, name, partial(self.on_image, name), NEWEST_ONLY)
        self.commands = self.create_publisher(JointState, "joint_commands", 1)
        self.create_timer(1 / self.loop.rate, self.on_timer)

    def parameter(self, name, default):
        return self.declare_parameter(name, default).value

    def warn(self, text: str) -> None:
        self.get_logger().warning(text, throttle_duration_sec=2.0)

    def on_joints(self, message: JointState) -> None:
        # A message may have any joints, in any order.
        for name, position in zip(message.name, message.position, strict=False):
            if name in self.joints:
                self.readings[name] = (time.monotonic(), position)

    def on_image(self, name: str, message: Image) -> None:
        if message.encoding not in CHANNELS:
            self.warn(f"{name} sends {message.encoding}, and not {' or '.join(CHANNELS)}")
            return
        rows = np.frombuffer(message.data, np.uint8).reshape(message.height, message.step)
        pixels = rows[:, : 3 * message.width].reshape(message.height, message.width, 3)
        self.readings[name] = (time.monotonic(), pixels[..., CHANNELS[message.encoding]])

    def on_timer(self) -> None:
        oldest = time.monotonic() - self.sensor_timeout_s
        fresh = {name: value for name, (at, value) in self.readings.items() if at > oldest}
        if silent := [name for name in (*self.joints, *self.cameras) if name not in fresh]:
            self.warn(f"waiting for {', '.join(silent)}")
            self.was_blind = True
            return
        if self.was_blind:
            self.loop.reset()  # its plan is for a world that may have changed since
            self.was_blind = False
        observation = {f"observation.images.{name}": fresh[name] for name in self.cameras}
        observation["observation.state"] = np.float32([fresh[name] for name in self.joints])
        observation["task"] = self.task

        tick = self.loop.tick(observation)  # which never waits for the server
        if tick.error:
            self.warn(str(tick.error))
        if not tick.starved:  # otherwise the arm's controller holds its last target
            command = JointState(name=self.joints, position=tick.action.tolist())
            command.header.stamp = self.get_clock().now().to_msg()
            self.commands.publish(command)


if __name__ == "__main__":
    rclpy.init()
    node = PolicyNode()
    with node.client, node.loop, suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
    rclpy.try_shutdown()
