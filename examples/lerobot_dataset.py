"""Make a LeRobot data set of the episodes that `client.control(record="episodes/")` wrote.

    python examples/lerobot_dataset.py episodes/ data/arm --state joints --task "Pick up the cube"

It needs `pip install 'tempoact[record]' 'lerobot[dataset]'`. LeRobot takes an episode's frames to
be evenly spaced. So an episode is cut in two wherever a tick is missing, starved or not finite.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from lerobot.datasets import LeRobotDataset

import tempoact


def leaves(value, name=""):
    if not isinstance(value, dict):
        yield name or "state", value
        return
    for key, each in value.items():
        yield from leaves(each, f"{name}.{key}" if name else key)


def is_image(array):
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3


def feature_name(key, array, state_key):
    if key == state_key:
        return "observation.state"
    if key.startswith("observation."):
        return key
    return f"observation.{'images.' * is_image(array)}{key.replace('/', '.')}"


def make_frame(row, task, state_key):
    """None if the tick is of no use for training."""
    if row.starved:
        return None
    # Actions with several outputs go side by side, in the order of their names.
    action = [np.ravel(each) for _, each in sorted(leaves(row.action), key=lambda pair: pair[0])]
    frame = {"action": np.concatenate(action).astype(np.float32)}
    observation = dict(leaves(row.observation))
    if state_key and state_key not in observation:
        raise ValueError(f"--state must be one of {list(observation)}")
    for key, value in observation.items():
        array = np.atleast_1d(value)
        if array.dtype.kind in "biuf":
            if (name := feature_name(key, array, state_key)) in frame:
                raise ValueError(f"two keys of the observation would both be {name}")
            frame[name] = array if is_image(array) else array.astype(np.float32)
    if not all(np.isfinite(each).all() for each in frame.values()):
        return None
    if not (task := observation.get("task", task)):
        raise ValueError("neither its observations nor its init has a task, so give --task")
    return frame | {"task": task}


def describe_features(frame, joints):
    features = {}
    for name, array in frame.items():
        if name != "task":
            has_joints = name in ("action", "observation.state") and array.shape == (len(joints),)
            names = ["height", "width", "channels"] if is_image(array) else None
            features[name] = {
                "dtype": "video" if is_image(array) else "float32",
                "shape": array.shape,
                "names": joints if has_joints else names,
            }
    if joints and not features["action"]["names"]:
        raise ValueError(f"--joints must name the action's {len(frame['action'])} values")
    return features


class Export:
    def __init__(self, args):
        self.args = args
        self.dataset = None
        self.left_out = 0

    def add(self, recording):
        if recording.kind != "episode":
            raise ValueError("it is a session's recording, and not a control loop's")
        fps = self.dataset.fps if self.dataset is not None else round(recording.rate)
        if recording.rate != fps:
            raise ValueError(f"it has {recording.rate:g} ticks a second, and the data set {fps}")
        init = recording.init if isinstance(recording.init, dict) else {}
        self.left_out += recording.dropped
        for row in recording:
            frame = make_frame(row, init.get("task", self.args.task), self.args.state)
            if frame is None or row.dropped:
                self.end_episode()
            if frame is None:
                self.left_out += 1
                continue
            if self.dataset is None:
                features = describe_features(frame, self.args.joints)
                self.dataset = LeRobotDataset.create(self.args.name, fps, features, self.args.out)
            self.dataset.add_frame(frame)
        self.end_episode()

    def end_episode(self):
        if self.dataset is not None and self.dataset.has_pending_frames():
            self.dataset.save_episode()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("episodes", type=Path, help="the folder that the loop recorded in")
    parser.add_argument("out", type=Path, help="a new folder for the data set")
    parser.add_argument("--name", default="local/episodes", help="its repo_id")
    parser.add_argument("--state", help="the key of the observation that is observation.state")
    parser.add_argument("--joints", nargs="+", default=[], help="the names of the action's values")
    parser.add_argument("--task", help="the instruction, for episodes that have none")
    args = parser.parse_args()
    if args.out.exists():
        sys.exit(f"{args.out} exists already")
    export = Export(args)
    try:
        for path in sorted(args.episodes.glob("*.mcap")):
            export.add(tempoact.read_recording(path))
    except (tempoact.Error, ValueError) as error:
        sys.exit(f"stopped at {path}: {error}")
    finally:
        if export.dataset is not None:
            export.dataset.finalize()
    if export.dataset is None:
        sys.exit(f"{args.episodes} has no recorded tick with an action")
    made = f"{export.dataset.num_episodes} episodes of {export.dataset.num_frames} frames in all"
    print(f"{args.out} has {made}; {export.left_out} ticks are left out")


if __name__ == "__main__":
    main()
