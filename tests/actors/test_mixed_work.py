"""Adaptive streams, robots and rebuilds on one worker, and clients whose numbers are absurd."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from simulated_rig import FAST, Rig

from tempoact.actors.messages.client import Control, Input, Observed, Report
from tempoact.actors.messages.local import Need, Offer, Playback, Task
from tempoact.actors.policies.builtin import BUILTIN
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import can_share
from tempoact.actors.worker.scheduler import Scheduler
from tempoact.kernels.profile import FormCosts
from tempoact.sdk.control.options import ControlOptions
from tempoact.sim.fleet import PolicyStandIn, Robot
from tempoact.sim.stand_in import RecordingStandIn, StandIn
from tempoact.transport.wire.payload import pack

SHORT_S = [0.05, 0.07, 0.09]
WITH_FORMS = replace(FAST, effort=4, forms=[FormCosts(4, 4, SHORT_S)], state_bytes=1000)


class Versatile(PolicyStandIn, RecordingStandIn):
    recovery, kept_records = "rebuild", (2, 12)


def offer(name, deadline, *, chunk_s=1.0, **options):
    playback = Playback(deadline + 0.05, 0.05)
    return Offer(Task(name, name), "step", deadline, chunk_s, False, playback=playback, **options)


def scheduler_of(policy, offers, batch_s=FAST.batch_s):
    costs = Costs(3, batch_s)
    costs.add_forms([(12, 4), (4, 4), (4, 2)], [SHORT_S if batch_s else ()])
    scheduler = Scheduler(BUILTIN[policy](), costs, 1.0)
    for each in offers:
        scheduler.add(each)
    return scheduler


@pytest.mark.parametrize("policy", BUILTIN)
@pytest.mark.parametrize("beside", [[], [offer("viewer", 5.0, adaptive=True)]])
def test_robots_are_chosen_by_their_needs_also_beside_an_adaptive_stream(policy, beside):
    def robot(name, deadline, left_s):
        return offer(name, deadline, need=Need(1.0, 1.0, True, 0.0, left_s, 0.0))

    robots = [robot("fed", 0.01, 0.95), robot("starved", 0.02, 0.0), robot("too", 0.03, 0.0)]
    batch, _ = scheduler_of(policy, robots + beside).plan(0.0)
    assert [each.task.session for each in batch] == ["starved", "too"]


@pytest.mark.parametrize("policy", BUILTIN)
def test_a_stream_keeps_its_lead_beside_an_adaptive_one(policy):
    def start_at(*, adaptive):
        streams = [offer("plain", 1.0), offer("other", 5.0, adaptive=adaptive)]
        return scheduler_of(policy, streams).plan(0.0).wake_at

    assert start_at(adaptive=True) == start_at(adaptive=False) < 1.0 - 1.5 * FAST.batch_s[0]


@pytest.mark.parametrize(
    ("policy", "priority"), [("latency", "high"), ("latency", "normal"), ("throughput", "normal")]
)
def test_adaptive_streams_robots_and_rebuilds_share_a_worker(policy, priority):
    rig = Rig(WITH_FORMS, Versatile, workers=0, policy=policy)
    rig.start_workers("shared")
    viewers = [rig.open(adaptive=True) for _ in range(2)]
    options = ControlOptions(priority=priority)
    robots = [Robot(rig.cluster, options, rig.world.now + n * 0.37) for n in range(2)]
    rig.run(5)
    rig.hub.policy.place = lambda loads: loads[-1]
    rig.hub.policy.rebalance = lambda loads: []
    rig.start_workers("doomed")
    displaced = rig.open(adaptive=True)
    rig.run(15)
    assert displaced.assigned.worker == "doomed"
    for robot in robots:
        robot.ticks = robot.starved = 0
    rig.cluster.workers["doomed"].kill()
    made = displaced.received
    rig.run(20)

    assert displaced.assigned.rebuilt and displaced.received > made + 10
    assert {each.assigned.worker for each in (*viewers, displaced)} == {"shared"}
    assert all(robot.ticks and not robot.starved for robot in robots)
    for viewer in viewers:
        assert min(rig.credits_s(viewer)[20:]) > 0
        assert fmean(chunk.items == 4 for chunk in rig.actor.chunks[viewer.id]) > 0.5


@pytest.mark.parametrize("policy", BUILTIN)
def test_steps_at_a_very_slow_rate_do_not_cut_in_before_a_stream(policy):
    rig = Rig(policy=policy)
    neighbour, slow = rig.open(), rig.open(stream=False, rate=0.001)
    for _ in range(200):
        while slow.can_queue_step:
            slow.answers[rig.submit(slow, "step")] = None
        rig.run(0.1)
    assert slow.received > 100 and min(rig.credits_s(neighbour)) > 0


@st.composite
def offers(draw):
    seconds, flag = st.floats(0, 3) | st.floats(0, 1e9), st.booleans()
    work = draw(st.sampled_from(["step"] * 6 + ["open", "restore", "redo"]))
    chunk_s = draw(st.floats(1e-6, 1e5) | st.just(1.0))
    made = offer("", draw(seconds) - 1, chunk_s=chunk_s, rank=draw(st.integers(0, 2)))
    made.work, made.on_probation = work, draw(flag)
    made.batch_key = draw(st.sampled_from("aab"))
    if work == "redo" or (work == "step" and not draw(st.integers(0, 5))):
        made.task.output = "discard"
    made.eager = work != "step" or made.is_rebuild or draw(flag)
    if work == "step":
        made.form = draw(st.integers(0, 2))
    if work == "step" and not made.is_rebuild:
        made.earliest, made.lost_effort = draw(seconds | st.just(0)), draw(st.floats(0, 2))
        made.adaptive, made.adapts_later, made.wants_credit = draw(flag), draw(flag), draw(flag)
        past = seconds.map(lambda ago_s: -ago_s)
        need = st.builds(Need, st.just(chunk_s), st.floats(0.01, 100), flag, past, seconds, past)
        made.need = draw(st.none() | need)
    return made


@pytest.mark.filterwarnings("error")
@settings(deadline=None)
@given(st.sampled_from(list(BUILTIN)), st.lists(offers(), min_size=1, max_size=7), st.booleans())
def test_any_offers_all_run_once_and_in_batches_that_the_model_can_take(policy, queue, is_timed):
    for number, each in enumerate(queue):
        each.task.address = str(number)
    scheduler = scheduler_of(policy, queue, FAST.batch_s if is_timed else ())
    now, ran = 1.0, []
    for _ in range(20 * len(queue)):
        batch, wake_at = scheduler.plan(now)
        if not batch:
            assert now < wake_at < math.inf
            now = wake_at
            continue
        assert len(batch) <= 3 and all(can_share(batch[0], each) for each in batch)
        ran += [int(each.task.address) for each in batch]
        scheduler.start(batch)
        if not scheduler:
            break
    assert sorted(ran) == list(range(len(queue)))


numbers = st.floats(allow_nan=False, allow_infinity=False) | st.floats(0, 3)
counts = st.integers(-(2**63), 2**64 - 1) | st.integers(0, 20)
specs = st.fixed_dictionaries(
    {
        "rate": st.none() | st.floats(0.001, 1e6),
        "adaptive": st.booleans(),
        "priority": st.sampled_from(["high", "normal", "bulk"]),
        "control": st.none()
        | st.builds(Control, st.integers(1, 2**63), st.floats(0.01, 100), st.booleans()),
    }
)
turns = st.tuples(
    st.integers(0, 2),
    st.none() | numbers,
    st.none() | numbers,
    st.booleans(),
    st.sampled_from(["hold", "once", "step", "event", "pause"]),
    st.none() | st.builds(Observed, numbers, counts, counts, st.none() | numbers),
    st.sampled_from([0, 0.01, 0.3]),
)


@pytest.mark.filterwarnings("error")
@settings(deadline=None)
@given(st.sampled_from(list(BUILTIN)), st.lists(specs, min_size=1, max_size=3), st.lists(turns))
@example(
    "latency",
    [{"rate": 1000.0, "control": Control()}],
    [(0, 1.0, None, False, "once", Observed(0.0, 0, 10), 0.3)],
)
def test_no_numbers_of_a_client_stop_its_worker(policy, specs, turns):
    rig = Rig(WITH_FORMS, StandIn, policy=policy)
    sessions = [rig.open(stream=False, **spec) for spec in specs]
    rig.run(0.1)
    for input_id, (at, credit_s, clock_s, hungry, mode, observed, wait_s) in enumerate(turns, 1):
        session = sessions[at % len(sessions)]
        received = session.received
        rig.send(Report(session.id, received, received + 9, credit_s, hungry, True, clock_s))
        rig.send(Input(session.id, session.epoch, input_id, mode, pack({}), 0, None, observed))
        rig.run(wait_s)
    neighbour = rig.open(priority="high", adaptive=True)
    rig.run(4)
    assert neighbour.received > 1 and not rig.hub.counters["worker_failures"]


def test_a_batch_key_that_commit_changes_keeps_sessions_apart():
    batches = []

    class Growing(StandIn):
        def open(self, init, seed):
            return {"length": 0}

        def batch_key(self, state):
            return state["length"]

        def step(self, states, inputs):
            batches.append([state["length"] for state in states])
            return super().step(states, inputs)

        def commit(self, states):
            for state in states:
                state["length"] += 1

    rig = Rig(model=Growing, workers=1)
    old, *new = (rig.open(stream=False) for _ in range(4))
    rig.run(3)
    rig.submit(old, "step")
    rig.run(1)
    for session in (*new, old):
        rig.submit(session, "step")
    rig.run(2)
    assert sorted(batches) == [[0], [0], [0, 0], [1]]
