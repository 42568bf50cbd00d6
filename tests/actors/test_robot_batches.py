"""Which robots share a call, and what a worker takes them to have left."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated_rig import FAST, Rig

from tempoact.actors.messages.client import Control, Observed
from tempoact.actors.messages.local import Need
from tempoact.actors.policies.robots import best_batch
from tempoact.actors.worker.robot import Robot

CALLS_S = [0.073, 0.11, 0.142, 0.178, 0.211]


def need(left_s=0.0, horizon_s=1 / 3, weight=1.0, waits=True, starved_at=0.0):
    return Need(horizon_s, weight, waits, 0.0, left_s, starved_at)


def choose(*needs):
    return best_batch(0.0, needs, CALLS_S[: len(needs)])


def test_robots_that_have_nothing_fill_the_batch_in_their_order():
    assert choose(*[need()] * 7) == [0, 1, 2, 3, 4]


def test_a_robot_that_would_gain_little_is_not_worth_a_longer_call():
    assert choose(need(0.25), need(), need(), need(0.25), need()) == [1, 2, 4]


def test_robots_that_do_not_wait_get_shorter_calls():
    assert len(choose(*[need(waits=False)] * 5)) == 2


def test_a_heavy_robot_goes_first_and_its_call_ends_before_it_starves():
    slow = [need(horizon_s=2 / 3)] * 6
    assert 6 not in choose(*slow, need(0.15))
    assert choose(*slow, need(0.15, weight=5))[0] == 6
    assert choose(*slow, need(0.15, weight=20)) == [6, 0, 1]


def test_a_robot_that_gains_little_gets_its_turn_once_it_has_starved_for_long():
    slow = [need(horizon_s=2 / 3)] * 6
    assert choose(*slow, need(starved_at=-0.5))[0] == 6


seconds = st.integers(0, 60).map(lambda ticks: ticks / 30)
needs = st.builds(need, seconds, st.floats(0.01, 2), st.floats(0.01, 100), st.booleans())


@given(st.lists(needs, min_size=1, max_size=9), st.sampled_from([1 / 64, 4, 1024]))
def test_the_choice_depends_on_no_unit_of_time_or_of_weight(needs, scale):
    calls_s = CALLS_S[: len(needs)]
    batch = best_batch(0.0, needs, calls_s)
    assert 1 <= len(set(batch)) == len(batch) <= len(calls_s)
    heavier = [each._replace(weight=each.weight * scale) for each in needs]
    slower = [x._replace(horizon_s=x.horizon_s * scale, left_s=x.left_s * scale) for x in needs]
    assert best_batch(0.0, heavier, calls_s) == batch
    assert best_batch(0.0, slower, [call_s * scale for call_s in calls_s]) == batch


@pytest.mark.parametrize(
    ("step", "left", "crossed", "actions"),
    [
        (103, 7, False, 7),
        (103, 0, True, 7),  # it has yet to see the chunk that begins at step 100
        (0, 0, True, 0),  # a new episode
        (103, 2**62, False, 10),
        (103, -5, False, 0),
    ],
)
def test_what_a_robot_has_left(step, left, crossed, actions):
    robot = Robot(Control(horizon=10), chunk_items=20, rate=1.0)
    robot.note_chunk(Observed(0.0, 100, 0), now=0.0)
    assert robot.need(Observed(0.0, step, left), 0.0, 0.0, crossed=crossed).left_s == actions


@pytest.mark.parametrize(("horizon", "admitted"), [(None, 8), (6, 4), (3, 2), (1000, 8)])
def test_admission_counts_the_chunks_that_a_horizon_needs(horizon, admitted):
    rig = Rig(replace(FAST, batch_s=[0.11, 0.22, 0.33]), admit_by_compute=True)
    robots = [rig.open(stream=False, control=Control(horizon)) for _ in range(10)]
    rig.run(1)
    assert sum(not each.closed for each in robots) == admitted
