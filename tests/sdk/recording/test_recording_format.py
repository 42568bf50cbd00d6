"""The fixtures are of version 1, and must never be made again."""

from pathlib import Path

import msgpack
import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import Writer
from video_fixtures import Viewer

import tempoact

FIXTURES = Path(__file__).parents[2] / "fixtures" / "recording-v1"
EPISODE = (FIXTURES / "episode.mcap").read_bytes()
ACTIONS = [[10, 20], [11, 21], [12, 22], [13, 23], [0, 0]]


def read(path, data):
    path.write_bytes(data)
    return tempoact.read_recording(path)


def actions(recording):
    return [row.action.tolist() for row in recording]


def test_an_episode_of_version_1_reads():
    recording = tempoact.read_recording(FIXTURES / "episode.mcap")
    assert (recording.kind, recording.episode, recording.rate) == ("episode", 0, 1)
    assert (recording.init, recording.seed, recording.label) == ({"task": "wave"}, 4, "arm")
    assert actions(recording) == ACTIONS
    *played, starved = recording
    assert [row.observation["joints"].tolist() for row in recording] == [[n, -n] for n in range(5)]
    assert all(row.chunk.data["actions"].tolist() == ACTIONS[:4] for row in played)
    assert (starved.starved, starved.chunk, starved.age_s) == (True, None, np.inf)
    assert (starved.reason, starved.error.code) == ("unanswered", "timeout")


def test_a_session_of_version_1_reads():
    recording, viewer = tempoact.read_recording(FIXTURES / "session.mcap"), Viewer()
    assert (recording.init, recording.seed, recording.encoding) == ({"place": "wall"}, 3, "h264")
    inputs = [{"keys": "W"}, {"keys": "A"}, {"events": [{"tap": 1}]}]
    assert [row.input for row in recording] == inputs
    assert [row.chunk.form for row in recording] == [(4, 1), (1, 1), (4, 1)]
    for row in recording:
        viewer.check(row.chunk)


def test_any_mcap_reader_finds_its_index_and_its_messages():
    with (FIXTURES / "episode.mcap").open("rb") as file:
        found = list(make_reader(file, validate_crcs=True).iter_messages(topics=["tick"]))
    assert [msgpack.unpackb(message.data)["step"] for *_, message in found] == [0, 1, 2, 3, 4]


def test_a_file_that_is_cut_anywhere_reads_up_to_the_cut(tmp_path):
    counts = []
    for size in range(0, len(EPISODE), 5):
        try:
            recording = read(tmp_path / "cut", EPISODE[:size])
        except tempoact.Error as error:
            assert "ends before its recording begins" in error.message and not counts
        else:
            counts.append(len(recording))
            assert actions(recording) == ACTIONS[: len(recording)]
            assert len(recording) == 5 or not recording.complete
    assert counts == sorted(counts) and len(set(counts)) > 2 and counts[-1] == 5


def test_zeros_in_place_of_its_end_are_a_cut(tmp_path):
    half = EPISODE[: len(EPISODE) // 2]
    assert len(read(tmp_path / "zeros", half + bytes(9000))) == len(read(tmp_path / "half", half))


def test_a_changed_byte_never_changes_or_hides_a_row(tmp_path):
    refusals = 0
    for at in range(0, len(EPISODE) - 8, 5):
        changed = bytearray(EPISODE)
        changed[at] ^= 0x14
        try:
            assert actions(read(tmp_path / "changed", changed)) == ACTIONS, at
        except tempoact.Error as error:
            assert error.code == "bad_recording"
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("version", "reason"), [("2", "has version '2'"), (None, "not one of tempoact's")]
)
def test_another_version_or_another_programs_file_is_refused(tmp_path, version, reason):
    writer = Writer(str(tmp_path / "other"))
    writer.start()
    if version:
        writer.add_metadata("tempoact", {"version": version})
    writer.finish()
    with pytest.raises(tempoact.Error, match=reason):
        tempoact.read_recording(tmp_path / "other")


def test_what_is_no_recording_is_named(tmp_path):
    for path, reason in [
        (tmp_path, "is a folder"),
        (tmp_path / "missing", "No such file"),
        (__file__, "is not an MCAP file"),
    ]:
        with pytest.raises(tempoact.Error, match=rf"{reason}.*bad_recording"):
            tempoact.read_recording(path)
