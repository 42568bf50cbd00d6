"""What a control loop must make of its options and its chunks, in Python and in C++ alike."""

import math
import threading
from dataclasses import dataclass, field

import numpy as np
from support import PATIENCE_S

import tempoact

PI, NAN, ROWS, RATE = math.pi, math.nan, 4, 10
HALF = math.sqrt(0.5)
POSE = [("linear", 1), ("quaternion", 4), ("discrete", 1)]


class Puppet(tempoact.Model):
    """Its `init` is a list of chunks, of which the observation's "x" picks one."""

    rate, chunk_items, recovery = RATE, ROWS, "reopen"

    def open(self, init, seed):
        return init

    def step(self, states, inputs):
        pairs = zip(states, inputs, strict=True)
        return [(chunks, {"actions": chunks[int(each["x"])]}) for chunks, each in pairs]


class Poser(Puppet):
    actions = POSE


class Reflex(tempoact.Model):
    """Its one action is [the observation's "x", its step]. A negative "x" waits for the gate."""

    rate, chunk_items, recovery = 500, 1, "reopen"

    def __init__(self):
        self.seen, self.gate = [], threading.Event()

    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        self.seen += [each["x"] for each in inputs]
        if any(each["x"] < 0 for each in inputs):
            assert self.gate.wait(PATIENCE_S)
        rows = ([[x["x"], x["control"]["step"]]] for x in inputs)
        return [({}, {"actions": np.array(each)}) for each in rows]


@dataclass
class Case:
    options: dict
    chunks: list = field(default_factory=list)  # the loop is primed with each in turn
    played: list = field(default_factory=list)  # by the ticks after that, until one starves
    fault: str = ""  # for which the last chunk is refused
    refusal: str = ""  # of the options, as the loop opens
    model: str = "puppet"


def servo(actions, rows, played, **options):
    """Two ticks for each step. The last row holds."""
    options |= {"servo_rate": 2 * RATE} | ({"actions": actions} if actions else {})
    return Case(options, [rows], [*played, played[-1]], model="puppet" if actions else "poser")


def spoilt(rows, fault, **options):
    """The chunk before plays on."""
    return Case(options, [[[0.5, 0.5]], rows], [[0.5, 0.5]], fault)


def first(rows, fault, **options):
    return Case(options, [rows], fault=fault)


def refused(words, model="puppet", **options):
    return Case(options, refusal=words, model=model)


CASES = {
    "rows play in turn": Case({}, [[[1.0], [2.0], [3.0]]], [[1], [2], [3]]),
    "the model's own rate": Case({"rate": RATE}, [[[1.0]]], [[1]]),
    "speed mixes nothing": Case({"speed": 2}, [[[1.0], [2.0]]], [[1], [2]]),
    "linear": servo("linear", [[0.0, 3], [1, -3]], [[0, 3], [0.5, 0], [1, -3]]),
    "whole numbers hold": servo("linear", [[0], [5]], [[0], [0], [5]]),
    "discrete": servo(
        [("linear", 1), ("discrete", 1)], [[0.0, 0], [1, 1]], [[0, 0], [0.5, 0], [1, 1]]
    ),
    "an angle crosses pi": servo("angle", [[3.1], [-3.0]], [[3.1], [0.05 - PI], [-3]]),
    "an angle crosses 0": servo("angle", [[6.2], [0.2]], [[6.2], [3.2 - PI], [0.2]]),
    "an angle counts turns": servo("angle", [[9.0], [10.0]], [[9], [9.5], [10]]),
    "a quaternion changes sign": servo(
        "quaternion", [[0.0, 0, 0, 1], [0, 0, 0, -1]], [[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, -1]]
    ),
    "a rotation vector changes sign": servo(
        "rotation_vector", [[0, 0, 3.1], [0, 0, -3.0]], [[0, 0, 3.1], [0, 0, 0.05 - PI], [0, 0, -3]]
    ),
    "a long rotation vector stays long": servo(
        "rotation_vector", [[3.0, 0, 0], [4, 0, 0]], [[3, 0, 0], [3.5, 0, 0], [4, 0, 0]]
    ),
    "no rotation": servo("rotation_vector", [[0.0] * 3] * 2, [[0] * 3] * 3),
    "the model's columns": servo(
        None,
        [[0, 1.05, 0, 0, 0, 0], [2, 0, 1, 0, 0, 1]],
        [[0, 1, 0, 0, 0, 0], [1, HALF, HALF, 0, 0, 0], [2, 0, 1, 0, 0, 1]],
    ),
    "a float clipped to its bound": Case({"bounds": (0, 0.1)}, [np.float32([[0.1]])], [[0.1]]),
    "rows beyond the horizon": Case({"horizon": 2}, [[[1], [2], [NAN]]], [[1], [2]]),
    "NaN": spoilt([[0, 0], [0, NAN]], "NaN or infinite"),
    "infinity": spoilt([[math.inf, 0]], "NaN or infinite", bounds=(-math.inf, math.inf)),
    "narrower": spoilt([[0.0]], "shape"),
    "another shape": spoilt([[[0.0], [0.0]]], "shape"),
    "no rows": spoilt(np.zeros((0, 2)), "no actions"),
    "above": spoilt([[0, 0], [0, 2.5]], "in column 1, outside its bounds", bounds=(0, [9, 2])),
    "below": spoilt([[-1, 0]], "in column 0, outside its bounds", bounds=(0, 1)),
    "not the fallback's width": first([0.0] * ROWS, "the fallback has 7", fallback=[0] * 7),
    "flat and short": first([0.0, 0.0], "[1, 2] for one action"),
    "not the bounds' width": first([[0.0]], "`bounds` has 2", bounds=([0, 0], [1, 1])),
    "not the declared width": first([[0.0]], "`actions` has 3", actions=[("angle", 3)]),
    "half a quaternion": first([[0.0, 1]], "cannot all be of quaternions", actions="quaternion"),
    "a quaternion of length 0": first([[0.0] * 4], "quaternion of length 0", actions="quaternion"),
    "the short way is out of bounds": first(
        [[3.0], [-3.0]], "outside its bounds", actions="angle", bounds=(-3, 3), servo_rate=2 * RATE
    ),
    "angles in degrees": first(
        [[179.0], [-179.0]], "cannot be radians", actions="angle", servo_rate=2 * RATE
    ),
    "a rotation vector in degrees": first(
        [[0, 0, 45.0]] * 2, "cannot be radians", actions="rotation_vector", servo_rate=2 * RATE
    ),
    "another rate": refused("servo_rate", rate=4 * RATE),
    "a slower rate": refused("speed", rate=RATE / 2),
    "no speed": refused("speed", speed=0),
    "no columns": refused("what the columns", servo_rate=2 * RATE),
    "an unknown kind": refused("'euler'", actions=[("euler", 3)]),
    "a part of a rotation": refused("multiple of 3", actions=[("rotation_vector", 4)]),
    "against the model's kinds": refused("the model declares", "poser", actions="linear"),
    "against the model's width": refused("the model declares", "poser", actions=[("discrete", 5)]),
    "crossed bounds": refused("no low above its high", bounds=(1, 0)),
    "a NaN bound": refused("bounds", bounds=(NAN, 1)),
    "widths that differ": refused("has 2 numbers", actions=[("linear", 3)], fallback=[0, 0]),
    "a NaN fallback": refused("the fallback has a NaN", fallback=[0, NAN]),
    "a fallback out of bounds": refused("outside its bounds", fallback=[0], bounds=(1, 2)),
    "a fallback that is no rotation": refused("quaternion of length 0", "poser", fallback=[0] * 6),
    "one action": refused("wait_s", "reflex"),
    "a horizon of one": refused("wait_s", horizon=1),
    "no wait": refused("wait_s", wait_s=0),
}
