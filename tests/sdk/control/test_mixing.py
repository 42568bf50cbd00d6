"""Properties of interpolated and blended actions. Rotation matrices are the judge."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tempoact.actors.messages.client import Assigned
from tempoact.sdk.control.options import Cadence, ControlOptions
from tempoact.sdk.control.plan import ActionChunk, ActionPlan, ActionPlanner

COLUMNS = [("linear", 1), ("angle", 1), ("rotation_vector", 3), ("quaternion", 4), ("discrete", 1)]
ROWS, TOLERANCE = 3, 1e-5
QUICK = settings(deadline=None, database=None, max_examples=60)
SEAMS = st.sampled_from([0.0, 1.0, -1.0, math.pi, -math.pi, math.tau, 1e-12])


@st.composite
def chunks(draw):
    rows = draw(arrays(float, (ROWS, 10), elements=st.floats(-7, 7) | SEAMS))
    lengths = np.linalg.norm(rows[:, 5:9], axis=1, keepdims=True)
    rows[:, 5:9] = np.where(lengths > 0.01, rows[:, 5:9] / lengths.clip(0.01), [0, 0, 0, -1])
    rows[:, 5:9] *= draw(st.floats(0.95, 1.05))
    return rows.astype(draw(st.sampled_from(["f4", "f8"])))


def plan(*rows, **options):
    """The actions of the last of these chunks, which all begin at step 0."""
    chosen, made = ControlOptions(actions=COLUMNS, **options), ActionPlan()
    assigned = Assigned("s", 1, "open", "w0", 0, 1.0, ROWS)
    planner = ActionPlanner(chosen, Cadence(chosen, assigned), {})
    for each in rows:
        made = planner.make(ActionChunk(0, 0, 0, "", None, None, {"actions": each}), made, 0, 1)
    return made.actions


def cross(x, y, z):
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def from_vector(vector):
    angle = np.linalg.norm(vector)
    axis = cross(*vector / (angle or 1))
    return np.eye(3) + math.sin(angle) * axis + (1 - math.cos(angle)) * axis @ axis


def matrices(action):
    action = action.astype(float)
    real, *others = action[5:9] / np.linalg.norm(action[5:9])
    turned = np.eye(3) + 2 * real * cross(*others) + 2 * cross(*others) @ cross(*others)
    return from_vector(np.array([0, 0, action[1]])), from_vector(action[2:5]), turned


def apart(first, second):
    """The angle of the shortest turn from one to the other."""
    turn = first.T @ second
    return math.atan2(np.linalg.norm(turn - turn.T) / math.sqrt(2), np.trace(turn) - 1)


def assert_between(action, start, end, share):
    assert min(start[0], end[0]) - TOLERANCE <= action[0] <= max(start[0], end[0]) + TOLERANCE
    assert abs(action[0] - (1 - share) * start[0] - share * end[0]) < TOLERANCE
    assert abs(np.linalg.norm(action[5:9]) - 1) < TOLERANCE
    for at, first, last in zip(*map(matrices, (action, start, end)), strict=True):
        whole = apart(first, last)
        assert abs(apart(first, at) - share * whole) < TOLERANCE
        assert abs(apart(at, last) - (1 - share) * whole) < TOLERANCE
    assert action[9] == start[9] and action.dtype == start.dtype


@QUICK
@given(chunks(), st.sampled_from([2, 2.5, 7]))
def test_interpolated_rotations_are_valid_and_take_the_short_way_evenly(rows, servo_rate):
    for tick, action in enumerate(plan(rows, servo_rate=servo_rate)):
        step, share = divmod(tick, servo_rate)
        step = int(step)
        assert_between(action, rows[step], rows[min(step + 1, ROWS - 1)], share / servo_rate)


@QUICK
@given(chunks(), chunks(), st.floats(0.01, 0.99))
def test_blended_rotations_are_too_and_discrete_columns_are_the_new_chunks(old, new, blend):
    for action, start, end in zip(plan(old, new, blend=blend), new, old, strict=True):
        assert_between(action, start, end, blend)


@QUICK
@given(chunks())
def test_mixing_keeps_to_the_policys_own_range(rows):
    rows[:, 1] = np.clip(rows[:, 1], -math.pi, math.pi)
    rows[:, 2:5] *= math.pi / np.linalg.norm(rows[:, 2:5], axis=1, keepdims=True).clip(math.pi)
    actions = np.array(plan(rows, rows[::-1], servo_rate=5, blend=0.3))
    assert abs(actions[:, 1]).max() <= math.pi + TOLERANCE
    assert np.linalg.norm(actions[:, 2:5], axis=1).max() <= math.pi + TOLERANCE
    assert rows[:, 0].min() <= actions[:, 0].min() and actions[:, 0].max() <= rows[:, 0].max()
    assert set(actions[:, 9]) <= set(rows[:, 9])
