"""The comparison with peers judges right. The peers are not installed for the tests."""

import json

from tempoact.bench.speed.peers.__main__ import judge, main


def test_each_ratio_is_judged_the_right_way_round():
    rows = judge(
        {
            "tempoact, threads": {"small": 1},
            "release, threads": {"small": 4},
            "tempoact, processes": {"small": 7, "images": 2, "many": 40, "vector": 300},
            "release, processes": {"small": 10, "images": 3, "many": 20},
            "Mosec": {"small": 1, "images": 9, "many": 100},
        }
    )
    assert [(row["release"], row["now"], row["met"]) for row in rows] == [
        (1, 0.25, True),
        (1, 0.7, False),
        (0.2, 0.4, False),
        (None, 3, True),
        (3, 4.5, True),
    ]


def test_our_own_server_takes_every_load_and_nothing_unmeasured_is_judged(tmp_path):
    options = "--peers --ways threads --turns 1 --seconds 0.001 --transformer-seconds 0"
    assert main([*options.split(), "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "peers.json").read_text("utf-8"))
    assert report["servers"]["tempoact, threads"].keys() == {"small", "images", "many", "vector"}
    assert not report["targets"]


def test_missing_peers_are_named(tmp_path, capsys):
    assert main(["--python", str(tmp_path / "python"), "--out", str(tmp_path)]) == 1
    assert "`make bench-peers` installs it" in capsys.readouterr().err
