"""LeRobot's own `lerobot-rollout`, with an arm that stands still and writes down its commands."""

import json
from dataclasses import dataclass
from pathlib import Path

from lerobot.robots import Robot, RobotConfig
from lerobot.scripts.lerobot_rollout import main
from lerobot_policies import CAMERAS, JOINTS, STATE, observe


@RobotConfig.register_subclass("still_arm")
@dataclass(kw_only=True)
class StillArmConfig(RobotConfig):
    seed: int
    log: Path


class StillArm(Robot):
    config_class, name = StillArmConfig, "still_arm"
    supports_position_hold = is_calibrated = True
    is_connected = observation_features = None
    # In another order than the policy's, which the client must put right.
    action_features = dict.fromkeys(reversed(JOINTS), float)

    def __init__(self, config):
        super().__init__(config)
        seen = observe(config.seed)
        images = {name.rpartition(".")[2]: seen[name] for name in CAMERAS}
        self._observation = dict(zip(JOINTS, seen[STATE].tolist(), strict=True)) | images
        shapes = {name: image.shape for name, image in images.items()}
        self.observation_features = self.action_features | shapes
        self._log = config.log

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        return dict(self._observation)

    def send_action(self, action):
        with self._log.open("a") as log:
            print(json.dumps([float(action[name]) for name in JOINTS]), file=log)
        return action


if __name__ == "__main__":
    main()
