import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from tempoact import Error
from tempoact.bench.analysis.plots import Series, distribution
from tempoact.bench.analysis.report import write_report
from tempoact.logs import CLIENT_LOG, DISPATCH_LOG, encode_log, read_log

V1 = Path(__file__).parents[2] / "fixtures" / "logs-v1"
CLIENT_HEADER, CLIENT_ROWS = read_log(V1 / "client.jsonl", CLIENT_LOG)
_, CALLS = read_log(V1 / "dispatch.jsonl", DISPATCH_LOG)
REAL_CALLS = [call | {"mode": "eager"} for call in CALLS]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self.texts = html, [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def spans_s(self, style, length_s=5):
        """The times at which a style is drawn on the timelines."""
        outlines = "".join(a.get("d", "") for _, a in self.elements if a.get("class") == style)
        edges = re.findall(r"M(\d+) \d+H(\d+)", outlines)
        return sorted(tuple(round(int(x) / 64_000 * length_s, 2) for x in pair) for pair in edges)


@pytest.fixture
def report(tmp_path):
    def report(*directories):
        write_report(directories, tmp_path / "out" / "report.html")
        return Page((tmp_path / "out" / "report.html").read_text(encoding="utf-8"))

    return report


def write_run(directory, calls=CALLS, client_rows=CLIENT_ROWS, **facts):
    directory.mkdir(exist_ok=True)
    (directory / "dispatch.jsonl").write_bytes(encode_log(DISPATCH_LOG, calls))
    if client_rows is not None:
        log = encode_log(CLIENT_LOG, client_rows, **CLIENT_HEADER | facts)
        (directory / "client.jsonl").write_bytes(log)
    return directory


def test_a_call_is_as_high_as_its_chunks_are_long_and_less_effort_is_marked(report, tmp_path):
    calls = [CALLS[0] | {"items": [1], "reduced": True}, *CALLS[1:]]
    page = report(write_run(tmp_path / "run", calls))
    paths = (a for _, a in page.elements if {"class", "d"} <= a.keys())
    heights = {a["class"]: re.search(r"v(\d+)", a["d"]) for a in paths}
    assert (heights["batch0"][1], heights["batch1"][1]) == ("11", "22")
    assert page.spans_s("reduced") == [(0, 0.5)]
    assert not report(V1).spans_s("reduced")


def test_calls_stalls_and_handoffs_are_drawn_when_they_happened(report):
    page = report(V1)
    assert page.spans_s("batch0") == [(0, 0.5)]
    assert page.spans_s("batch1") == [(1.5, 2.25)]
    assert page.spans_s("failed") == [(3, 3.25)]
    assert page.spans_s("active") == [(0, 3.5), (1, 2.5)]
    assert page.spans_s("stall") == [(1.5, 2.25), (2, 2.25), (3.25, 3.5)]
    assert page.spans_s("handoff") == [(1.5, 1.5)]
    assert page.spans_s("rejected") == [(2, 2)]
    assert "ann\n0:00 to 0:05\nstalls: 2, 1.00 s in all\nhandoffs: 1" in page.texts
    assert {"41.67%", "Action latency", "Time to first frame"} <= set(page.texts)


def test_a_curve_steps_up_at_each_sample():
    drawing = distribution([Series("", "run0", [1.0, 2.0, 2.0, 4.0])])
    path = re.search(r'class="run0">\s*<path d="([^"]+)"', drawing)[1]
    xs, ys = np.array(re.findall(r"([\d.]+) ([\d.]+)", path), float).T
    label_x = {s: float(re.search(rf' x="([\d.]+)"[^>]*>{s} s<', drawing)[1]) for s in (0, 4)}
    times_s = 4 * (xs - label_x[0]) / (label_x[4] - label_x[0])
    shares = (ys[0] - ys) / (ys[0] - ys[-1])
    reached = dict(zip(times_s.round(3), shares.round(3), strict=True))
    assert reached == {1: 0.25, 2: 0.75, 4: 1}


def test_the_same_logs_give_the_same_page(report):
    assert report(V1).html == report(V1).html


def test_the_page_loads_nothing_and_runs_nothing(report):
    assert not re.search(r"<script|src=|href=|url\((?!#)|@import", report(V1).html)


def test_names_stay_text(report, tmp_path):
    name = "\"'></title></svg><marquee>&amp;"
    calls = [call | {"worker": name, "sessions": [name]} for call in CALLS]
    rows = [row | {"session": name} for row in CLIENT_ROWS if row["session"] == "ann"]
    facts = dict.fromkeys(["policy", "config", "trace", "seed"], name)
    run = write_run(tmp_path / "run", calls, rows, hardware={name: name}, **facts)
    page = report(run, write_run(tmp_path / "<marquee>", client_rows=None))
    assert {name, "<marquee>"} <= set(page.texts)
    assert "marquee" not in {tag for tag, _ in page.elements}


def test_simulated_runs_are_labelled_and_kept_apart_from_measured_ones(report, tmp_path):
    fifo = write_run(tmp_path / "a", policy="fifo")
    real = write_run(tmp_path / "b", REAL_CALLS, clock="real", policy="throughput")
    simulated, measured = map(Page, report(V1, real, fifo).html.split("<section>")[1:3])
    assert {"latency", "fifo", "simulated"} <= set(simulated.texts)
    assert "throughput" not in simulated.texts
    assert "throughput" in measured.texts
    assert not {"latency", "fifo", "simulated"} & set(measured.texts)


def test_runs_of_one_policy_go_by_their_folders(report, tmp_path):
    page = report(write_run(tmp_path / "seed-0"), write_run(tmp_path / "seed-1"))
    assert {"seed-0", "seed-1"} <= set(page.texts)


def test_a_live_servers_log_is_enough(report, tmp_path):
    late = [call | {"start": call["start"] + 900, "end": call["end"] + 900} for call in REAL_CALLS]
    run = write_run(tmp_path / "live", late, client_rows=None)
    with (run / "dispatch.jsonl").open("a") as file:
        file.write('{"worker":"w0","sta')
    page = report(run)
    assert page.spans_s("batch1", length_s=3.25) == [(1.5, 2.25)]
    assert page.spans_s("handoff", length_s=3.25) == [(1.5, 1.5)]
    assert "calls saved" in page.texts
    assert not {"stall ratio", "stall", "simulated"} & set(page.texts)


@pytest.mark.parametrize("client_rows", [None, []])
def test_a_run_with_no_rows_says_so(report, tmp_path, client_rows):
    assert "The logs have no rows yet." in report(write_run(tmp_path, [], client_rows)).texts


def test_calls_too_close_to_tell_apart_share_a_bar(report, tmp_path):
    calls = [CALLS[0] | {"start": k / 100, "end": k / 100 + 0.009} for k in range(5000)]
    calls.append(CALLS[0] | {"start": 9999, "end": 10_000})
    page = report(write_run(tmp_path, calls, client_rows=None))
    crowd, straggler = page.spans_s("batch0", length_s=10_000)
    assert (*crowd, *straggler) == pytest.approx((0, 50, 9999, 10_000), abs=0.2)


def test_bad_paths_are_coded_errors(report, tmp_path):
    with pytest.raises(Error, match=r"cannot read .*dispatch\.jsonl"):
        report(tmp_path)
    with pytest.raises(Error, match="at least one run"):
        report()
    with pytest.raises(Error, match="cannot write"):
        write_report([V1], tmp_path)
