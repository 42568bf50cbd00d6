"""The wide benchmark reaches every feature that it names. Its timings are not judged."""

import json
from functools import partial

from tempoact.bench.scripting import served
from tempoact.bench.speed.wide import calls, commands, models, page, sdk
from tempoact.bench.speed.wide.__main__ import main


def test_each_feature_is_timed_through_each_interface(monkeypatch, tmp_path, capsys):
    for module in (calls, commands, page, sdk):
        monkeypatch.setattr(module, "served", partial(served, isolation="thread"))
    monkeypatch.setattr(calls, "_build_cpp", lambda _: None)  # which takes ten seconds
    monkeypatch.setattr(sdk, "STATES", {"small": models.STATES["small"]})
    monkeypatch.setattr(sdk, "_VECTOR_ROWS", [2])
    monkeypatch.setattr(page, "_PICTURES", {"small": (16, 16)})
    monkeypatch.setattr(commands, "_SESSIONS", [2])
    parts = ["steps", "states", "vectors", "page", "status"]
    assert main(["--parts", *parts, "--seconds", "0", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "wide.json").read_text("utf-8"))
    interfaces = {"blocking", "asyncio", "openpi", "GR00T", "page", "command", "HTTP"}
    assert {row["interface"] for row in rows} == interfaces
    assert len({(row["feature"], row["input"], row["interface"]) for row in rows}) == len(rows)
    assert "open a name again" in capsys.readouterr().out
