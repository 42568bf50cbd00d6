"""The comparison with peers judges right. The peers are not installed for the tests."""

import json

from tempoact.bench.speed.peers.__main__ import judge, main


def test_each_ratio_is_judged_the_right_way_round():
    ours = {"small": 7, "images": 2, "many": 40, "vector": 300}
    assert judge({"tempoact, processes": ours, "Mosec": {"images": 9, "many": 100}}) == {
        "64 sessions' calls, over Mosec's, is 0.40, of at least 0.5": False,
        "a vector's row steps, over Mosec's calls, is 3.00, of at least 2": True,
        "Mosec's time for images, over ours, is 4.50, of at least 4": True,
    }


def test_our_own_server_takes_every_load_and_nothing_unmeasured_is_judged(tmp_path):
    options = "--peers --ways threads --turns 1 --seconds 0.001"
    assert main([*options.split(), "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "peers.json").read_text("utf-8"))
    assert report["servers"]["tempoact, threads"].keys() == {"small", "images", "many", "vector"}
    assert not report["targets"]


def test_missing_peers_are_named(tmp_path, capsys):
    assert main(["--python", str(tmp_path / "python"), "--out", str(tmp_path)]) == 1
    assert "`make bench-peers` installs it" in capsys.readouterr().err
