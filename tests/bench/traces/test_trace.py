import json

import pytest

from tempoact import Error
from tempoact.bench.traces.generate import generate_trace
from tempoact.bench.traces.reader import read_trace
from tempoact.cli import main

HEADER = "offset_seconds,session,event,input_enabled\n"
ROWS = """\
0.5,zoë,session_arrival,true
1.25,bob,session_arrival,false
2,bob,user_active,true
3.125,zoë,user_idle,false
1200.5,bob,session_departure,
"""
PLAIN = HEADER + ROWS
EVENTS = (
    (0.5, "zoë", "open"),
    (0.5, "zoë", "activate"),
    (1.25, "bob", "open"),
    (2.0, "bob", "activate"),
    (3.125, "zoë", "idle"),
    (1200.5, "bob", "close"),
    (1200.5, "zoë", "close"),
)
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="sample.csv"):
        if isinstance(content, dict):
            content, name = json.dumps(content), "sample.json"
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / name)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*args):
        with pytest.raises(Error) as caught:
            read(*args)
        assert caught.value.code == "bad_trace"
        return caught.value.message

    return refusal


def each_row(change):
    return "\n".join(",".join(change(line.split(","))) for line in PLAIN.splitlines())


def times(trace, kind):
    return [(t_s, int(session[-3:])) for t_s, session, own in trace.events if own == kind]


def test_a_trace_lists_its_events_and_closes_what_is_left_open(read):
    trace = read(PLAIN)
    assert (trace.name, trace.duration_s, trace.events) == ("sample", 1200.5, EVENTS)
    assert (trace.peak_open, trace.peak_active, trace.active_s) == (2, 2, 2.625 + 1198.5)


def test_until_cuts_and_closes(read):
    trace = read(PLAIN)
    cut = trace.until(2)
    assert cut.events == (*EVENTS[:3], (2, "zoë", "close"), (2, "bob", "close"))
    assert (cut.duration_s, cut.peak_active) == (2, 1)
    assert trace.until(9999) == trace
    with pytest.raises(Error, match="positive"):
        trace.until(0)


SAME_TRACE = {
    **{code: PLAIN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": each_row(lambda cells: [f'"{c.replace(".", ",")}"' for c in cells]),
    "thousands": PLAIN.replace("1200.5", '"1,200.5"'),
    "european thousands": EUROPEAN.replace("1200,5", "1.200,5"),
    "spaced thousands": EUROPEAN.replace("1200,5", "1\u202f200,5"),
    "exponent": PLAIN.replace("1200.5", "1.2005E+03"),
    "translated booleans": EUROPEAN.replace("true", "WAHR").replace("false", "FALSCH"),
    "upper case": PLAIN.upper().replace("ZOË", "zoë").replace("BOB", "bob"),
    "words": PLAIN.replace("_", " "),
    "title": 'sep=;\n"Monday\'s sessions, by event";;;\n\n' + EUROPEAN,
    "blank rows": PLAIN.replace("\n", "\n,,,\n\n"),
    "comment": PLAIN + "# exported on Monday, by Bob\n",
    "padding": PLAIN.replace(",", " , "),
    "short rows": PLAIN.replace(",\n", "\n"),
    "reordered columns": each_row(reversed),
    "extra columns": each_row(lambda cells: ["note", *cells, "", ""]),
    "repeated header": PLAIN.replace("2,bob", HEADER + "2,bob"),
    "repeated state": PLAIN.replace("2,bob", "1.5,bob,user_idle,false\n2,bob"),
}


@pytest.mark.parametrize("content", SAME_TRACE.values(), ids=SAME_TRACE)
def test_other_spellings_give_the_same_trace(read, content):
    assert read(content).events == EVENTS


@pytest.mark.parametrize(
    ("rows", "last_s"),
    [
        (["1.250;a"], 1.25),
        (["1,250;a"], 1.25),
        (["0,5;a", "1.250;b"], 1250),
        (["0.5;a", "1,250;b"], 1250),
    ],
)
def test_the_rest_of_the_file_settles_a_two_faced_number(read, rows, last_s):
    text = HEADER.replace(",", ";") + "".join(f"{row};session_arrival;true\n" for row in rows)
    assert read(text).duration_s == last_s


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3,a,session_arrival,true", "'a' arrives twice"),
        ("3,b,user_idle,false", "'b' has not arrived"),
        ("3,gone,user_active,true", "'gone' has already left"),
        ("1,a,user_idle,false", "time order"),
        ("-3,a,user_idle,false", "not between 0 and"),
        ("1700000000,a,user_idle,false", "not between 0 and"),
        ("nan,a,user_idle,false", "not a number"),
        (",a,user_idle,false", "not a number"),
        ("3.837.163,a,user_idle,false", "not a number"),
        ('"3,250",a,user_idle,false', "write 3.25 or 3250"),
        ("3,5,a,user_idle,false", "5 cells under a header of 4"),
        ("3,,session_arrival,true", "no name"),
        ("3,a,user_sleeps,", "unknown event 'user_sleeps'"),
        ("3,b,session_arrival,", "needs input_enabled"),
        ("3,b,session_arrival,maybe", "input_enabled is 'maybe'"),
        ("3,a,user_idle,true", "contradicts"),
    ],
)
def test_an_impossible_row_is_refused_with_its_number_and_cause(refusal, row, cause):
    before = "1,gone,session_arrival,no\n1,gone,session_departure,\n\n2,a,session_arrival,yes\n"
    message = refusal("A title\n" + HEADER + before + row)
    assert "sample.csv: row 7: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected a header"),
        (HEADER, "no sessions"),
        (PLAIN.replace(",event", ",what"), "row 1: expected a header with the columns event"),
        (PLAIN.replace(",event", ",event,Event"), "row 1: expected one event column"),
        (b"PK\x03\x04", "save the trace as CSV"),
        (b"\x89PNG\0\0", "not text"),
        ('{\n"phases": ]', "line 2, column 11: not valid JSON"),
        ({}, "expected lifecycle_trace.events or phases"),
        ({"phases": 3}, "phases must be a list"),
        ({"phases": [3]}, "phases[0] must be a JSON object"),
    ],
)
def test_a_file_that_is_no_trace_is_refused(refusal, content, cause):
    assert cause in refusal(content)


def test_a_missing_file_is_a_coded_error(tmp_path):
    with pytest.raises(Error, match="cannot read"):
        read_trace(tmp_path / "absent.csv")


def lifecycle(duration_s=9, **changes):
    arrival = {"offset_seconds": 1, "trace_session_id": "a", "event": "session_arrival"}
    events = [{**arrival, "input_enabled": True, **changes}]
    return {"lifecycle_trace": {"duration_seconds": duration_s, "events": events}}


def test_json_events_take_precedence_over_phases(read):
    trace = read({**lifecycle(), "phases": [{"duration_seconds": 5, "target_users": 3}]})
    assert trace.events == ((1, "a", "open"), (1, "a", "activate"), (9, "a", "close"))
    assert read(lifecycle(offset_seconds="1,0", input_enabled="TRUE")) == trace
    assert read(json.dumps(lifecycle()).encode("utf-16"), "sample.txt") == trace


def test_an_impossible_json_event_is_refused_with_its_place(refusal):
    assert "events[0]: session 'a' has not arrived" in refusal(lifecycle(event="user_active"))
    assert "events[0].offset_seconds is missing" in refusal(lifecycle(offset_seconds=None))
    assert "lifecycle_trace.duration_seconds is 0.5" in refusal(lifecycle(duration_s=0.5))


def phase(users, **more):
    return {"duration_seconds": 10, "target_users": users, **more}


def test_phases_spread_changes_over_their_windows_and_the_newest_leave_first(read):
    phases = [
        phase(4, arrival_window_seconds=6),
        phase(4, active_input_fraction=0.5, input_transition_window_seconds=3),
        phase(3),
        phase(1, departure_window_seconds=5),
    ]
    trace = read({"phases": phases})
    assert times(trace, "open") == [(0, 0), (2, 1), (4, 2), (6, 3)]
    assert times(trace, "idle") == [(10, 2), (13, 3)]
    assert times(trace, "activate") == [*times(trace, "open"), (20, 2)]
    assert times(trace, "close") == [(20, 3), (30, 2), (35, 1), (40, 0)]


def test_users_take_breaks_drawn_from_their_own_seeds(read):
    control = {"idle_probability": 0.3, "idle_min_seconds": 1, "idle_max_seconds": 2}

    def toggles(seed, user):
        trace = read({"seed": seed, "session": {"control": control}, "phases": [phase(2)] * 9})
        return [t_s for t_s, name, _ in trace.events if name == f"user-{user:03d}"][2:-1]

    times_s = toggles(seed=5, user=1)
    breaks_s = [end - start for start, end in zip(times_s[::2], times_s[1::2], strict=False)]
    assert len(breaks_s) > 10
    assert all(1 <= length <= 2 for length in breaks_s)
    assert times_s == toggles(seed=6, user=0) != toggles(seed=5, user=0)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (phase(-1), "target_users is -1"),
        (phase(1.5), "target_users must be a whole number"),
        (phase(2, arrival_window_seconds=11), "arrival_window_seconds is 11"),
        (phase(2, active_input_fraction=50), "active_input_fraction is 50"),
    ],
)
def test_an_impossible_phase_is_refused_with_its_place(refusal, bad, cause):
    assert f"phases[1].{cause}" in refusal({"phases": [phase(1), bad]})


@pytest.mark.parametrize(
    ("name", "duration_s", "peak_open", "peak_active"),
    [
        ("public-peak16.csv", 1800, 16, 12),
        ("wave.json", 255, 12, 12),
        ("all-active-peak16.json", 330, 16, 16),
    ],
)
def test_the_public_traces_have_their_peaks(shared, name, duration_s, peak_open, peak_active):
    trace = read_trace(shared / "traces" / name)
    assert trace.duration_s == duration_s
    assert (trace.peak_open, trace.peak_active) == (peak_open, peak_active)


def test_the_public_trace_is_the_same_in_both_formats(shared):
    path = shared / "traces" / "public-peak16.csv"
    assert read_trace(path) == read_trace(path.with_suffix(".json"))


def test_a_name_is_the_same_however_its_accent_is_encoded(read):
    assert read(PLAIN.replace("zoë", "zoe\u0308", 1)).events == EVENTS


def test_a_session_numbered_by_a_data_frame_keeps_its_name(read):
    arrival = {"offset_seconds": 0, "event": "session_arrival", "input_enabled": 0.0}
    departure = {"offset_seconds": 1, "event": "session_departure"}
    events = [arrival | {"trace_session_id": 17.0}, departure | {"trace_session_id": 17}]
    assert read({"lifecycle_trace": {"events": events}}).events == (
        (0, "17", "open"),
        (1, "17", "close"),
    )


def restless(interval_s, idle_s):
    control = {"idle_probability": 1, "idle_min_seconds": idle_s, "idle_max_seconds": idle_s}
    return {"session": {"control": control | {"interval_seconds": interval_s}}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"phases": [phase(1_000_000)]}, "target_users is 1e+06"),
        ({"phases": [phase(20_000), phase(0)] * 20}, "over 500,000 events"),
        (
            {"phases": [phase(20_000), phase(20_000, active_input_fraction=0)] * 20},
            "over 500,000 events",
        ),
        (restless(1, 0) | {"phases": [phase(1, duration_seconds=600_000)]}, "over 500,000 events"),
        (restless(0.001, 1) | {"phases": [phase(1, duration_seconds=600_000)]}, "10,000,000 turns"),
    ],
)
def test_a_small_file_that_describes_too_much_is_refused(refusal, content, cause):
    assert cause in refusal(content)


def test_the_generator_refuses_too_much():
    with pytest.raises(Error, match="over 500,000 events"):
        generate_trace(0, 1800, 10**9, "all-active")


@pytest.mark.parametrize("command", [["plan"], ["bench", "--out=out"]])
def test_a_run_that_would_not_fit_is_refused_unless_it_is_cut(
    tmp_path, monkeypatch, capsys, command
):
    monkeypatch.chdir(tmp_path)
    rows = "0,a,session_arrival,true\n600000,a,session_departure,\n"
    (tmp_path / "week.csv").write_text(HEADER + rows)
    command = [*command, "week.csv", "--config=h100-published"]
    assert main(command) == 1
    assert "7,200,000 frames" in capsys.readouterr().err
    assert main([*command, "--until=2"]) == 0


def test_a_fleet_that_would_warm_up_for_years_is_refused(tmp_path, capsys):
    (tmp_path / "fleet.toml").write_text("[[robots]]\ncount = 1\nrate = 1e-9\n")
    assert main(["plan", str(tmp_path / "fleet.toml"), "--config=l40s-published"]) == 1
    assert "'rate' must be at least 0.001" in capsys.readouterr().err
