import re
from collections import defaultdict
from importlib.resources import files
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempoact import Error
from tempoact.bench.traces.generate import generate_trace, main, write_trace
from tempoact.bench.traces.reader import read_trace

SHIPPED = files("tempoact.bench") / "traces"


def lengths_s(trace, start, ends):
    since, lengths = {}, []
    for t_s, session, kind in trace.events:
        if kind == start:
            since[session] = t_s
        elif kind in ends and session in since:
            lengths.append(t_s - since.pop(session))
    return lengths


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixed-peak16.csv", "--seed 2"),
        ("short-peak8.csv", "--seed 2 --duration 30 --peak 8 --shape steady"),
        ("all-active-16.csv", "--duration 30 --shape all-active"),
    ],
)
def test_the_generator_reproduces_the_shipped_traces(tmp_path, name, options):
    main([str(tmp_path / name), *options.split()])
    assert (tmp_path / name).read_text() == (SHIPPED / name).read_text()


def test_the_short_traces_are_busy_within_two_seconds():
    assert read_trace(SHIPPED / "all-active-16.csv").until(2).peak_active == 16
    start = read_trace(SHIPPED / "short-peak8.csv").until(2)
    assert start.peak_open == 8
    assert start.peak_active >= 4


@pytest.mark.parametrize("peak", [16, 160])
def test_habits_are_like_the_public_traces_at_any_size(peak):
    trace = generate_trace(1, 1800, peak)
    lifetimes_s = lengths_s(trace, "open", {"close"})
    bursts_s = lengths_s(trace, "activate", {"idle", "close"})
    assert sum(lifetimes_s) / 1800 == pytest.approx(7.0 * peak / 16, rel=0.1)
    assert sum(bursts_s) / 1800 == pytest.approx(3.4 * peak / 16, rel=0.1)
    assert median(lifetimes_s) == pytest.approx(21, rel=0.15)
    assert median(bursts_s) == pytest.approx(8.3, rel=0.15)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    duration_s=st.integers(1, 2000),
    peak=st.integers(1, 12),
    shape=st.sampled_from(["waves", "steady", "all-active"]),
)
def test_any_trace_is_valid_and_survives_a_file(tmp_path_factory, seed, duration_s, peak, shape):
    trace = generate_trace(seed, duration_s, peak, shape)
    assert (trace.duration_s, trace.peak_open) == (duration_s, peak)
    lives = defaultdict(str)
    for _, session, kind in trace.events:
        lives[session] += kind[0]
    assert all(re.fullmatch("o(ai)*a?c", life) for life in lives.values())

    path = tmp_path_factory.mktemp("trace") / f"{trace.name}.csv"
    write_trace(trace, path)
    assert read_trace(path) == trace


def test_seeds_differ():
    assert generate_trace(0, 60, 4).events != generate_trace(1, 60, 4).events


@pytest.mark.parametrize(
    ("args", "cause"), [((0, 4), "duration"), ((60, 0), "peak"), ((60, 4, "square"), "shape")]
)
def test_impossible_arguments_are_refused(args, cause):
    with pytest.raises(Error, match=cause):
        generate_trace(0, *args)


def test_the_command_names_a_path_that_it_cannot_write(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([str(tmp_path)])
    assert f"cannot write {tmp_path}" in capsys.readouterr().err
