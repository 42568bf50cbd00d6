"""`make figures` writes what was measured, and only that."""

import re
import shutil

import pytest
from manual import DOCS

from tempoact.bench.speed.figures.__main__ import main
from tempoact.bench.speed.figures.page import with_table
from tempoact.bench.speed.figures.parts import PARTS, show

PAGE = DOCS / "benchmarks.md"


def tables(page):
    found = re.findall(r"<!-- figures: (\w+) on (.*?)<!-- end -->", page.read_text("utf-8"), re.S)
    return dict(found)


def test_the_page_has_a_table_for_each_part():
    assert list(tables(PAGE)) == list(PARTS)


@pytest.mark.parametrize(
    ("values", "unit", "shown"),
    [
        (18_049.5, "", "18,000"),
        (0.00071, "%", "0.071%"),
        (1e-9, "s", "0 s"),
        ([1.834, 1.4, 1.6], "s", "1.4 to 1.83 s"),
        ([1.6401, 1.6402], "s", "1.64 s"),
    ],
)
def test_a_figure_has_three_digits(values, unit, shown):
    assert show(values, unit) == shown


def test_each_table_is_credited_to_its_own_machine():
    page = PAGE.read_text("utf-8")
    for name in PARTS:
        page = with_table(page, name, [("a", "b"), ("1", "2")], "one")
    assert "Every table was measured on one." in page
    page = with_table(page, "web", [("a", "b")], "two")
    assert "`kernels`: measured on one.\n\n`web`: measured on two." in page
    assert "Every table" not in page


def test_a_part_that_fails_keeps_its_table_and_the_next_is_written(tmp_path, monkeypatch, capsys):
    page = shutil.copy(PAGE, tmp_path / "page.md")
    (trace := tmp_path / "short.csv").write_text(
        "offset_seconds,session,event,input_enabled\n"
        "0,ann,session_arrival,true\n"
        "5,ann,session_departure,\n"
    )
    (stale := tmp_path / "figures/kernels/kernels.json").parent.mkdir(parents=True)
    stale.write_text('{"plain_ms": 1, "b1_ms": 1, "plain_b8_ms": 1, "b8_ms": 1}')
    for name, command in {"kernels": "missing", "simulated": f"simulated --trace {trace}"}.items():
        monkeypatch.setitem(PARTS, name, PARTS[name]._replace(commands=[command]))
    assert main(["kernels", "simulated", "--page", str(page), "--out", str(tmp_path)]) == 1
    assert 'make figures PARTS="kernels"' in capsys.readouterr().out
    before, after = tables(PAGE), tables(page)
    assert [name for name in PARTS if before[name] != after[name]] == ["simulated"]
    assert "Simulated on `short.csv`" in after["simulated"]
    assert "| `latency` | 0% |" in after["simulated"]
