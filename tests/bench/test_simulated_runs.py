"""The benchmark under the virtual clock, whose figures depend on nothing but the seed."""

import json
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from tempoact import Error
from tempoact.bench.analysis.metrics import summarize
from tempoact.bench.baselines import Rebalanced
from tempoact.bench.load_generator import LoadGenerator
from tempoact.bench.planning import fewest_workers
from tempoact.bench.run import Run, perform, record
from tempoact.bench.traces.events import TraceBuilder
from tempoact.bench.traces.generate import generate_trace
from tempoact.bench.traces.reader import read_trace
from tempoact.config import load_config
from tempoact.kernels.profile import read_profile

PROFILE_V1 = Path(__file__).parents[1] / "fixtures/profile-v1.json"


def run_of(trace, policy, seed=0, config="h100-published", adaptive=False, **overrides):
    return Run(trace, load_config(config, overrides), config, "sim", policy, seed, adaptive)


def simulate(*arguments, **overrides):
    logs = perform(run_of(*arguments, **overrides))
    assert logs.failures == []
    summary = summarize(logs.client, logs.dispatch, logs.rate)
    assert summary["unplayed_frames"] <= 0.08 * summary["frames_made"]
    return summary


@pytest.mark.parametrize(
    ("policy", "slo", "stalls", "action_s", "saved"),
    [
        ("reference", (0.82, 0.89), 1, 10, (0.12, 0.18)),
        ("latency", (0.90, 1), 0.007, 1.75, (0, 1)),
        ("throughput", (0.92, 1), 0.004, 2.3, (0.38, 1)),
    ],
)
def test_the_public_trace(shared, policy, slo, stalls, action_s, saved):
    summary = simulate(read_trace(shared / "traces/public-peak16.csv"), policy)
    assert (summary["admitted"], summary["rejected"]) == (300, 0)
    assert slo[0] <= summary["demand_slo"] <= slo[1]
    assert summary["stall_ratio"] <= stalls
    assert summary["action_p95_s"] <= action_s
    assert saved[0] <= summary["calls_saved"] <= saved[1]


@pytest.mark.parametrize(("handoff_s", "stalls"), [(0.5, 0.009), (8, 0.02)])
def test_the_public_trace_with_slow_handoffs(shared, tmp_path, handoff_s, stalls):
    published = read_profile(load_config("h100-published").profile)
    replace(published, handoff_s=handoff_s).write(path := tmp_path / "slow.json")
    trace = read_trace(shared / "traces/public-peak16.csv")
    assert simulate(trace, "latency", profile=str(path))["stall_ratio"] <= stalls


@pytest.mark.parametrize(
    ("config", "bounds"),
    [
        ("h100-adaptive", {"action_p50_s": 0.6, "action_p95_s": 1.6, "stall_ratio": 0.007}),
        ("h100-goal", {"action_p95_s": 0.5, "stall_ratio": 0.002, "reduced_share": 0.01}),
    ],
)
def test_the_public_trace_with_forms(shared, config, bounds):
    trace = read_trace(shared / "traces/public-peak16.csv").until(600)
    summary = simulate(trace, "latency", config=config, adaptive=True)
    for key, most in ({"reduced_share": 0.1} | bounds).items():
        assert summary[key] <= most, key


def test_skipping_idle_time_changes_no_figure(monkeypatch):
    def figures():
        seconds, limits = [], {"suspend_after_s": 5, "scale_down_after_s": 5, "max_workers": 2}
        logs = perform(run_of(trace, "latency", workers=1, **limits), seconds.append)
        assert logs.failures == []
        summary = summarize(logs.client, logs.dispatch, logs.rate)
        return len(seconds), summary.pop("batch_sizes"), summary

    builder = TraceBuilder()
    for t_s, kind in ((0, "open"), (0, "activate"), (8, "idle"), (200, "activate"), (208, "close")):
        for name in "abcd":
            builder.add(t_s, name, kind)
    trace = builder.finish("a long pause", 208)
    simulated_s, batches, summary = figures()
    monkeypatch.setattr("tempoact.bench.run._is_at_rest", lambda _: False)
    assert figures() == (208, batches, pytest.approx(summary))
    assert simulated_s < 60 and summary["handoffs"]


def test_an_overload_costs_effort_in_place_of_frames(shared):
    trace = read_trace(shared / "traces/all-active-peak16.json")
    summary = simulate(trace, "latency", config="h100-adaptive", adaptive=True)
    assert summary["stall_ratio"] <= 0.03 and summary["reduced_share"] > 0


def frames_by_form(streams, *, adaptive=True):
    """What each of so many streams on one H100 gets once they have all started."""
    trace = generate_trace(0, 90, streams, shape="all-active")
    run = run_of(trace, "latency", config="h100-adaptive", adaptive=adaptive, workers=1)
    frames = defaultdict(Counter)
    for call in perform(run).dispatch:
        for session, items in zip(call["sessions"], call["items"], strict=True):
            if 30 < call["start"] < 80:
                frames[session][items, call.get("reduced", False)] += items
    assert len(frames) == streams
    return list(frames.values())


@pytest.mark.parametrize(
    ("streams", "adaptive", "items"), [(1, True, 4), (1, False, 12), (4, False, 12)]
)
def test_only_adaptive_streams_get_short_chunks(streams, adaptive, items):
    assert all(
        list(each) == [(items, False)] for each in frames_by_form(streams, adaptive=adaptive)
    )


def test_less_effort_is_shared_fairly():
    shares = [
        sum(count for (_, reduced), count in each.items() if reduced) / each.total()
        for each in frames_by_form(4)
    ]
    assert min(shares) > 0 and max(shares) - min(shares) < 0.15


def assert_no_worse_than_reference(trace, **overrides):
    reference, latency, throughput = (
        simulate(trace, policy, **overrides) for policy in ("reference", "latency", "throughput")
    )
    assert throughput["stall_ratio"] <= reference["stall_ratio"]
    assert latency["stall_ratio"] <= 1.3 * reference["stall_ratio"]
    assert max(latency["rejected"], throughput["rejected"]) <= reference["rejected"]


def test_one_crowded_worker():
    assert_no_worse_than_reference(generate_trace(0, 900, 4), workers=1)


def test_overload(shared):
    assert_no_worse_than_reference(read_trace(shared / "traces/all-active-peak16.json"))


def test_a_run_is_reproduced_to_the_byte_and_labelled_as_simulated(tmp_path):
    trace = generate_trace(1, 60, 8)
    for name, seed in (("a", 0), ("b", 0), ("other", 1)):
        run = run_of(trace, "throughput", seed)
        record(run, perform(run), tmp_path / name)
    for log in ("client.jsonl", "dispatch.jsonl"):
        a, b, other = ((tmp_path / name / log).read_bytes() for name in ("a", "b", "other"))
        assert a == b != other
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["clock"], summary["hardware"][:9]) == ("sim", "simulated")


def test_rejections_are_logged():
    trace = generate_trace(0, 10, 6, shape="all-active")
    logs = perform(run_of(trace, "latency", max_sessions=4))
    summary = summarize(logs.client, logs.dispatch, logs.rate)
    assert (summary["admitted"], summary["rejected"], logs.failures) == (4, 2, [])


def test_plan_finds_the_fewest_workers():
    # A device streams two sessions without a stall, but not three.
    trace = generate_trace(0, 30, 10, shape="all-active")
    assert fewest_workers(run_of(trace, "latency"), 0.003, lambda *_: None) == 5


def test_a_version_1_profile_opens():
    profile = read_profile(PROFILE_V1)
    assert (profile.batch_s, profile.handoff_s) == ([0.25, 0.4], 0.05)
    assert (profile.recovery, profile.redo_share, profile.forms) == ("replay", None, [])
    assert not profile.handoff_estimated
    assert replace(profile, state_bytes=10**9).copy_s == 0.05
    assert replace(profile, state_bytes=10**9, handoff_s=8).copy_s == 0.2


def test_a_version_2_profile_opens():
    profile = read_profile(PROFILE_V1.with_name("profile-v2.json"))
    times_s = profile.forms_batch_s([(12, 4), (12, 2), (8, 4), (4, 4)])
    assert times_s == [[0.18, 0.28], [], [0.1, 0.15]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "other"}, "not a tempoact profile"),
        ({"batch_s": []}, "'batch_s'"),
        ({"rate": "12"}, "'rate'"),
        ({"recovery": "rebuild"}, "needs 'redo_share' and 'kept_records'"),
        ({"kept_records": [2]}, "'kept_records'"),
        ({"snapshot_s": -1}, "'snapshot_s'"),
        ({"handoff_path": "post"}, "'handoff_path'"),
    ],
)
def test_a_bad_profile_names_its_fault(tmp_path, change, named):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(PROFILE_V1.read_text()) | change))
    with pytest.raises(Error, match=named):
        read_profile(tmp_path / "p.json")


def test_the_seed_decides_where_a_rebalancers_rounds_fall_in_the_trace(monkeypatch):
    generators, rounds_s = [], []
    start = LoadGenerator.start

    def note_start(generator, *arguments):
        generators.append(generator)
        start(generator, *arguments)

    def note_round(*_):
        rounds_s.append(generators[-1].now - generators[-1].started_at)
        return []

    monkeypatch.setattr(LoadGenerator, "start", note_start)
    monkeypatch.setattr(Rebalanced, "rebalance", note_round)
    phases_s = set()
    for seed in range(3):
        perform(run_of(generate_trace(0, 12, 4, shape="all-active"), "rebalanced", seed))
        phases_s.add(rounds_s[-1] % Rebalanced.rebalance_every_s)
    assert 1 < max(phases_s) - min(phases_s) < 4.5
