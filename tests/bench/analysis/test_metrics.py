import math
from fractions import Fraction
from pathlib import Path
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempoact import Error
from tempoact.bench.analysis.metrics import format_table, percentile, summarize, summarize_run
from tempoact.logs import CLIENT_LOG, encode_log

V1 = Path(__file__).parents[2] / "fixtures" / "logs-v1"


def row(t, event, input_id=None, session="a"):
    return {"t": t, "session": session, "event": event, "input": input_id}


def call(worker, start, *sessions, **changes):
    usual = {"items": [12] * len(sessions), "mode": "graph", "outcome": "ok"}
    times = {"start": start, "end": start + 0.5}
    return {"worker": worker, "sessions": list(sessions), **times, **usual, **changes}


def test_a_small_run_worked_out_on_paper():
    assert summarize_run(V1) == {
        "format": "tempoact.summary",
        "version": 1,
        "rate": 2,
        "clock": "sim",
        "config": "tiny",
        "policy": "latency",
        "seed": 0,
        "workers": 2,
        "hardware": "none",
        "trace": "three-users",
        "duration_s": 5.0,
        "demand_slo": None,  # nobody stays for 15 s
        "active_fps": pytest.approx((2 + 0 + 2) / 3),  # ann, at 1, 2 and 3 s
        "stall_ratio": pytest.approx((0.75 + 0.25 + 0.25) / (2.5 + 0.5)),
        "first_frame_p95_s": 1.25,
        "action_p50_s": 1.0,  # of 0.5, 1.0 and 1.25
        "action_p95_s": 1.25,
        "unanswered_inputs": 1,  # ann's third; the rejected session has none
        "calls_saved": 0.0,  # three calls, one of them failed, for three chunks
        "reduced_share": 0.0,
        "batch_sizes": {"1": 2, "2": 1},
        "device_seconds": 1.5,
        "chunks": 3,
        "frames_made": 6,
        "unplayed_frames": 1,
        "handoffs": 1,
        "graph_fallbacks": 0,
        "admitted": 2,
        "rejected": 1,
        "dropped_chunks": 1,
    }


def test_an_empty_run_has_counts_but_no_ratios():
    summary = summarize([], [], 12)
    assert {key for key, value in summary.items() if value is None} == {
        *("demand_slo", "active_fps", "stall_ratio", "calls_saved"),
        *("first_frame_p95_s", "action_p50_s", "action_p95_s"),
    }
    assert not any(summary.values())


@pytest.mark.parametrize("rate", [10, 12, 30])
def test_half_an_hour_of_float_error_is_still_perfect_playback(rate):
    rows, t = [row(0, "input", 1), row(1800, "close")], 1.0
    while t < 1800:
        rows.append(row(t, "frame", 1))
        t += 1 / rate
    summary = summarize(rows, [], rate)
    assert (summary["demand_slo"], summary["stall_ratio"]) == (1, 0)


def test_a_resume_costs_a_sample_but_no_stall():
    frames = [row(t / 2, "frame", 1) for t in range(1, 36)]
    frames += [row(20.25 + t / 2, "frame", 2) for t in range(5)]
    inputs = [row(0, "input", 1), row(17.5, "pause"), row(19.5, "input", 2), row(22.5, "close")]
    summary = summarize(inputs + frames, [], 2)
    assert summary["demand_slo"] == 5 / 6  # 15, 16, 17, 21 and 22 s hit; 20 s misses
    assert summary["stall_ratio"] == 0


def test_an_input_is_answered_after_a_pause_but_never_by_the_next_burst():
    rows = [row(0, "input", 1), row(1, "input", 2), row(2, "input", 3), row(2.5, "pause")]
    rows += [row(3, "frame", 2), row(4, "input", 4), row(4.5, "frame", 4)]
    summary = summarize(rows, [], 2)
    assert (summary["action_p50_s"], summary["action_p95_s"]) == (2, 3)  # of 3, 2 and 0.5
    assert summary["unanswered_inputs"] == 1


def test_calls_are_counted_in_time_order():
    calls = [call("w0", 2, "a", mode="fallback"), call("w0", 0, "a", "b"), call("w1", 1, "a")]
    summary = summarize([], calls, 12)
    assert (summary["handoffs"], summary["graph_fallbacks"]) == (2, 1)
    assert (summary["calls_saved"], summary["frames_made"]) == (0.25, 48)


def test_frames_made_are_unknown_without_item_counts():
    summary = summarize([], [call("w0", 0, "a", items=None)], 12)
    assert (summary["chunks"], summary["frames_made"], summary["unplayed_frames"]) == (
        1,
        None,
        None,
    )


def test_percentiles_are_nearest_rank():
    assert [percentile(range(100, 0, -1), p) for p in (0, 7, 50, 95, 100)] == [1, 7, 50, 95, 100]
    assert percentile(range(1, 22), 95) == 20


def test_a_client_log_needs_its_rate(tmp_path):
    (tmp_path / "client.jsonl").write_bytes(encode_log(CLIENT_LOG, []))
    with pytest.raises(Error, match="line 1: the header needs a positive 'rate'"):
        summarize_run(tmp_path)


def test_the_table_is_aligned_and_marks_simulated_runs():
    simulated = summarize_run(V1)
    lines = format_table([simulated, simulated | {"clock": "real", "policy": "fifo"}]).splitlines()
    assert len({len(line) for line in lines}) == 1
    words = [line.split() for line in lines]
    assert words[:2] == [["policy", "latency", "fifo"], ["clock", "simulated", "real"]]
    assert ["stall", "ratio", "41.67%", "41.67%"] in words
    assert ["demand", "SLO", "-", "-"] in words


# The property test puts every event on a grid of twelfths of a second, where the definitions can
# be followed word for word in exact arithmetic, and where boundaries are hit all the time.
TICK = Fraction(1, 12)
STEPS = st.tuples(st.integers(0, 40), st.sampled_from(["input", "input", "pause", "play", "play"]))


@st.composite
def session_rows(draw, name, rate):
    t, sent, rows = Fraction(0), 0, []
    for ticks, step in draw(st.lists(STEPS, min_size=10, max_size=25)):
        t += ticks * TICK
        if step == "play" and sent:
            applied = draw(st.integers(max(1, sent - 2), sent))
            count = draw(st.integers(1, 3 * rate))
            rows += [row(t + Fraction(k, rate), "frame", applied, name) for k in range(count)]
        elif step == "pause":
            rows.append(row(t, "pause", session=name))
        else:
            rows.append(row(t, "input", sent := sent + 1, name))
    rows = sorted((r for r in rows if r["t"] <= t), key=lambda r: r["t"])
    return [*rows, row(t, "close", session=name)]


def naive_bursts(rows):
    inputs = []
    for r in rows:
        if r["event"] == "input":
            inputs.append(r)
        elif r["event"] in ("pause", "close") and inputs:
            yield inputs[0]["t"], r["t"], inputs
            inputs = []


def naive_summary(sessions, rate):
    hits, fps, dark, firsts, actions, unanswered = [], {}, [], [], [], 0
    for rows in sessions:
        frames = [r for r in rows if r["event"] == "frame"]
        shown = {f["t"] + k * TICK for f in frames for k in range(12 // rate)}
        bursts = list(naive_bursts(rows))
        firsts += [frames[0]["t"] - bursts[0][0]] if frames else []
        for start, end, inputs in bursts:
            for second in range(math.ceil(start), math.ceil(end)):
                played = sum(second - 1 < f["t"] <= second for f in frames)
                if second - bursts[0][0] >= 15:
                    hits.append(played >= rate - 0.25)
                if any(f["t"] <= second for f in frames):
                    fps.setdefault(second, []).append(played)
            dark += [k * TICK not in shown for k in range(int((start + 1) * 12), int(end * 12))]
            for sent in inputs:
                later = {r["input"] for r in inputs if r["input"] >= sent["input"]}
                waits = [f["t"] - sent["t"] for f in frames if f["input"] in later]
                actions += waits[:1]
                unanswered += not waits

    def rank(values, share):
        return float(sorted(values)[math.ceil(len(values) * share) - 1]) if values else None

    return {
        "demand_slo": mean(hits) if hits else None,
        "active_fps": mean(map(mean, fps.values())) if fps else None,
        "stall_ratio": mean(dark) if dark else None,
        "first_frame_p95_s": rank(firsts, Fraction(95, 100)),
        "action_p50_s": rank(actions, Fraction(50, 100)),
        "action_p95_s": rank(actions, Fraction(95, 100)),
        "unanswered_inputs": unanswered,
    }


@settings(max_examples=100, deadline=None, derandomize=True)
@given(data=st.data(), rate=st.sampled_from([2, 3, 12]), count=st.integers(1, 3))
def test_the_metrics_follow_their_definitions(data, rate, count):
    sessions = [data.draw(session_rows(f"s{i}", rate)) for i in range(count)]
    # Latest first, to show that only rows of one instant need to keep their order.
    rows = [r | {"t": float(r["t"])} for own in sessions for r in own]
    summary = summarize(sorted(rows, key=lambda r: -r["t"]), [], rate)
    expected = naive_summary(sessions, rate)
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
