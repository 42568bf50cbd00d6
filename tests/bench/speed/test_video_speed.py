import json

from tempoact.bench.speed import video_speed


def test_h264_takes_a_third_of_the_bytes_within_two_decibels(tmp_path):
    status = video_speed.main(["--out", str(tmp_path), "--seconds", "3", "--players"])
    report = json.loads((tmp_path / "video.json").read_text())
    assert status == 0 and report["targets"] == {"bytes": True, "quality": True}
