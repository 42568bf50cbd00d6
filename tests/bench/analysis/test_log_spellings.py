"""Logs that other programs have written again give the same summary."""

import json
from pathlib import Path

import pytest

from tempoact.bench.analysis.metrics import summarize_run

V1 = Path(__file__).parents[2] / "fixtures" / "logs-v1"


def with_floats(text):
    return "".join(json.dumps(json.loads(x, parse_int=float)) + "\n" for x in text.splitlines())


def with_mixed_accents(text):
    for name in ("ann", "w1"):
        text = text.replace(f'"{name}"', f'"{name}e\u0301"', 1).replace(f'"{name}"', f'"{name}é"')
    return text


@pytest.mark.parametrize("rewrite", [with_floats, with_mixed_accents])
def test_a_rewritten_run_has_the_same_summary(tmp_path, rewrite):
    for log in V1.iterdir():
        (tmp_path / log.name).write_text(rewrite(log.read_text()), "utf-8")
    summary, expected = summarize_run(tmp_path), summarize_run(V1)
    assert summary == expected
    assert {type(summary[key]) for key in ("workers", "frames_made", "dropped_chunks")} == {int}
