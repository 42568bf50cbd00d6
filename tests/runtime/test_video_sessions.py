"""Video through real sockets and processes."""

import io
import os
import resource
import signal
import sys
from contextlib import nullcontext
from itertools import islice

import av
import numpy as np
import pytest
from support import Adder, wait_for
from video_fixtures import MOST_ERROR, Pan, Viewer, error, expected, pan

import tempoact
from tempoact.transport.wire import h264


@pytest.fixture(scope="module")
def client():
    with tempoact.serve(model=Pan()) as runtime, tempoact.connect(runtime.address) as client:
        yield client


def read_mp4(file):
    with av.open(file) as mp4:
        frames = list(mp4.decode(video=0))
        duration_s = mp4.duration / av.time_base
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), duration_s


def test_the_picture_stays_right_through_a_handoff_a_kill_and_a_dropped_chunk(tmp_path):
    with (
        tempoact.serve(model="video_fixtures:Pan", workers=2, isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
        client.open(encoding="h264") as session,
    ):
        session.send(None)
        stream, chunks = session.chunks(timeout=30), []

        def read_until(condition):
            while not condition():
                chunks.append(next(stream))
            made = client.status()["sessions"][0]["next_index"]
            while not chunks or chunks[-1].index < made + 2:
                chunks.append(next(stream))

        read_until(lambda: True)
        client.migrate(session.id, {"w0": "w1", "w1": "w0"}[session.worker])
        read_until(lambda: session.epoch == 2)
        [owner] = [each for each in client.status()["workers"] if each["id"] == session.worker]
        os.kill(owner["pid"], signal.SIGKILL)
        read_until(lambda: session.epoch > 2)
        dropped = session.dropped_chunks
        wait_for(lambda: session.dropped_chunks > dropped)
        read_until(lambda: True)
    viewer = Viewer()
    for chunk in chunks:
        viewer.check(chunk)
    assert len(chunks) <= chunks[-1].index and not all(chunk.key for chunk in chunks)
    tempoact.write_mp4(tmp_path / "a.mp4", (chunk.videos["frames"] for chunk in chunks), 40)
    frames, _ = read_mp4(str(tmp_path / "a.mp4"))
    assert error(frames, np.concatenate(list(map(expected, chunks)))) < MOST_ERROR


def test_steps_of_any_form_follow_each_other_and_a_stream_needs_none_of_them(client):
    with client.open(encoding="h264", delivery="lossless") as session:
        steps = [session.step(None, form=(items, 1)) for items in (4, 1, 4, 1)]
        session.send(None)
        streamed = list(islice(session.chunks(), 2))
        steps.append(session.step(None))
        session.request_key_frame()
        steps += [session.step(None), session.step(None)]
    assert [chunk.key for chunk in steps] == [True, False, False, False, True, True, False]
    for chunks in (steps, streamed):
        viewer = Viewer()
        for chunk in chunks:
            viewer.check(chunk)


def test_a_fork_and_a_restored_session_start_at_a_key_chunk(client, tmp_path):
    with client.open(encoding="h264") as session:
        session.step(None)
        session.save(tmp_path / "world")
        for copy in (
            session.fork(),
            client.restore(tmp_path / "world", encoding="h264", quality=90),
        ):
            with copy:
                Viewer().check(copy.step(None))


@pytest.mark.parametrize("encoding", ["jpeg", "h264"])
def test_quality_sets_the_size_of_what_is_handed_over(client, encoding):
    sizes = []
    for quality in (10, None, 100):
        with client.open(encoding=encoding, quality=quality) as session:
            [video] = session.step(None).videos.values()
        assert (video.height, video.width, video.key, len(video.frames)) == (32, 48, True, 4)
        assert video.frames[0].startswith(b"\xff\xd8") == (video.codec == "jpeg" == encoding)
        sizes.append(sum(map(len, video.frames)))
    assert sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("quality", [0, 101, 0.5, "high", True])
def test_a_bad_quality_is_refused(client, quality):
    with pytest.raises(tempoact.Error, match="quality"):
        client.open(encoding="h264", quality=quality)


def test_without_pyav_a_client_still_gets_the_bytes_and_a_worker_refuses(client, monkeypatch):
    with client.open(encoding="h264") as session:
        chunk = session.step(None)
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(chunk.videos["frames"].frames) == 4
    with pytest.raises(tempoact.Error, match=r"av is not installed.*'video' extra"):
        _ = chunk.data
    with pytest.raises(tempoact.Error, match=r"worker has no av.*'video' extra.*missing_extra"):
        client.open(encoding="h264")
    with client.open(encoding="jpeg") as session:
        assert session.step(None).items == 4


def test_a_model_without_video_streams_as_usual():
    with tempoact.serve(model=Adder()) as runtime, tempoact.connect(runtime.address) as client:
        session = client.open(encoding="h264")
        session.send({"add": 1})
        wait_for(lambda: session.dropped_chunks)
        chunk = next(session.chunks())
        assert not chunk.videos and chunk.data["values"][0] == chunk.index + 1


@pytest.fixture(scope="module")
def videos(client):
    """Six of four frames, of which the first and the third are key ones."""
    with client.open(encoding="h264") as session:
        chunks = [session.step(None) for _ in range(2)]
        session.request_key_frame()
        chunks += [session.step(None) for _ in range(4)]
    return [chunk.videos["frames"] for chunk in chunks]


def test_an_mp4_holds_the_very_frames_from_the_first_key_one_on(videos):
    file, viewer = io.BytesIO(), Viewer()
    assert tempoact.write_mp4(file, videos[1:], 12.5) == 16
    frames, duration_s = read_mp4(io.BytesIO(file.getvalue()))
    assert np.array_equal(frames, np.concatenate([viewer.show(each) for each in videos[2:]]))
    assert duration_s == pytest.approx(16 / 12.5, abs=0.01)


def test_an_interrupted_recording_plays(videos, tmp_path):
    def interrupted():
        yield from videos[:3]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tempoact.write_mp4(tmp_path / "12:30 é.mp4", interrupted(), np.float32(12))
    with (tmp_path / "12:30 é.mp4").open("rb") as file:
        assert error(read_mp4(file)[0], pan(0, 12)) < MOST_ERROR


def test_a_recording_plays_up_to_its_last_second_at_any_moment(videos, tmp_path):
    """A kill leaves just what is in the file by then."""
    (path := tmp_path / "a.mp4").write_bytes(b"older")

    def watched():
        for count, video in enumerate(videos * 3):
            if (frames := 4 * count) > 12:
                assert len(read_mp4(io.BytesIO(path.read_bytes()))[0]) > frames - 12
                assert [each.read_bytes() for each in tmp_path.glob("a.older-*")] == [b"older"]
            yield video

    assert tempoact.write_mp4(path, watched(), 12) == 72
    assert list(tmp_path.iterdir()) == [path]
    with av.open(path) as finished:
        assert finished.streams.video[0].frames == 72  # which only an ordinary MP4 says


@pytest.mark.parametrize("given", ["name", "file", "name of an older file"])
def test_a_recording_plays_up_to_where_the_disk_was_full(videos, tmp_path, given):
    tempoact.write_mp4(whole := io.BytesIO(), videos * 3, 12)
    size, before = len(whole.getvalue()), resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit, least_frames in [(size // 2, 24), (size - 1, 61)]:  # the last is in the index
        path = tmp_path / f"{limit}.mp4"
        if "older" in given:
            path.write_bytes(b"older")
        with path.open("wb") if given == "file" else nullcontext(path) as file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
            try:
                with pytest.raises(tempoact.Error, match="File too large") as raised:
                    tempoact.write_mp4(file, videos * 3, 12)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, before)
        if "older" in given:
            assert path.read_bytes() == b"older"
            path = raised.value.message.partition("what was recorded is in ")[2]
        frames = read_mp4(path)[0]
        assert len(frames) >= least_frames and error(frames[:24], pan(0, 24)) < MOST_ERROR


def test_a_pyav_with_the_wrong_colours_is_refused(client, monkeypatch):
    with client.open(encoding="h264") as session:
        chunk = session.step(None)
    monkeypatch.setattr(av, "__version__", "16.1.0")
    monkeypatch.setattr(h264, "_version", lambda _: av.__version__)
    for call in (lambda: chunk.data, lambda: client.open(encoding="h264")):
        with pytest.raises(tempoact.Error, match=r"'video' extra.*missing_extra"):
            call()


def test_what_cannot_become_an_mp4_is_refused_before_the_file_is_touched(videos, tmp_path):
    path, picture = tmp_path / "a.mp4", tempoact.Video("jpeg", 48, 32, True, [b""])
    for given, rate, text in [
        ([picture], 12, 'encoding="h264"'),
        ([{"frames": videos[0]}], 12, "values of `chunk.videos`"),
        (videos[3:], 12, "none of the videos is a key one"),
        (videos, 0, "rate must be"),
    ]:
        with pytest.raises(tempoact.Error, match=text):
            tempoact.write_mp4(path, given, rate)
    assert not path.exists()
    with pytest.raises(tempoact.Error, match=r"cannot write .*a\.mp4: No such file"):
        tempoact.write_mp4(tmp_path / "missing" / "a.mp4", videos, 12)
    with pytest.raises(tempoact.Error, match="from 48×32 to 64×32"):
        tempoact.write_mp4(path, [videos[0], tempoact.Video("avc1", 64, 32, True, [])], 12)
