import asyncio
import os
import random
import time
from contextlib import suppress

import numpy as np
import pytest
from support import wait_for
from video_fixtures import Viewer

import tempoact
from tempoact.actors.messages import client as messages
from tempoact.sdk.recording import inputs
from tempoact.transport.wire.payload import pack, unpack

MODELS = {"adder": "support:Adder", "mirror": f"{__name__}:Mirror", "pan": "video_fixtures:Pan"}


class Mirror(tempoact.Model):
    """Its output is the input that it got. It is slow enough for inputs to replace each other."""

    rate, chunk_items = 500, 1

    def open(self, init, seed):
        return 0

    def check_input(self, value):
        if "bad" in str(value):
            raise ValueError("it is bad")

    def step(self, states, inputs):
        time.sleep(0.003)
        return [(0, {"got": each}) for each in inputs]


@pytest.fixture(scope="module")
def client():
    models = {name: {"model": model} for name, model in MODELS.items()}
    with (
        tempoact.serve(models=models) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        client.address = runtime.address
        yield client


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "wälk 1.mcap"


def totals(recording):
    return [row.chunk.data["values"][0] for row in recording]


def test_a_recorded_demo_session_replays_to_the_same_frames(path):
    with (
        tempoact.serve("demo", workers=1, max_batch=1, max_sessions=4) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        with client.open(seed=3, adaptive=True, delivery="lossless", record=path) as session:
            shown, chunks = [session.step({"keys": "W"})], session.chunks()
            shown.append(session.step({"keys": "A"}, form=(4, 4)))
            for keys in "WJL":
                session.send({"keys": keys})
                last_id = session.emit({"keys": "D"})
                while shown[-1].event_id < last_id:
                    shown.append(next(chunks))
        recording = tempoact.read_recording(path)
        assert (recording.seed, recording.version) == (3, session.version)
        with client.open(recording.init, seed=recording.seed) as again:
            replayed = [again.step(row.input, form=row.chunk.form) for row in recording]
    assert len({row.chunk.form for row in recording}) > 1
    for chunks in (shown, replayed):
        for chunk, row in zip(chunks, recording, strict=False):
            np.testing.assert_array_equal(chunk.data["frames"], row.chunk.data["frames"])
    assert len(replayed) == len(recording) >= len(shown)


def test_a_recording_has_what_the_session_began_from(client, path):
    init = {"picture": np.arange(6).reshape(2, 3)}
    with client.open(init, model="mirror", seed=7, label="one", record=path) as session:
        began_s = time.time()
        session.step({"depth": np.array([np.nan], "f2"), "note": b"\0" * 5000})
    recording = tempoact.read_recording(path)
    assert (recording.kind, recording.model, recording.label) == ("session", "mirror", "one")
    assert (recording.seed, recording.rate, recording.complete) == (7, 500, True)
    np.testing.assert_equal(recording.init, init)
    [row] = recording
    np.testing.assert_equal(row.input, row.chunk.data["got"])
    assert row.time_s == pytest.approx(began_s, abs=60)


@pytest.mark.parametrize("seed", range(3))
def test_each_row_has_the_input_that_the_model_got(client, path, seed):
    chance = random.Random(seed)
    with client.open(model="mirror", record=path) as session:
        for number in range(150):
            value = dict.fromkeys(chance.sample("abcd", chance.randint(0, 3)), number)
            value |= {"bad": 1} if chance.random() < 0.1 else {}
            call = chance.choice([*[session.send] * 8, *[session.emit] * 2, session.step, None])
            with suppress(tempoact.Error):
                call(value if chance.random() < 0.9 else None) if call else session.pause()
            time.sleep(chance.choice([0, 0, 0.002]))
        session.step({})
    rows = list(tempoact.read_recording(path))
    assert [row.chunk.index for row in rows] == list(range(session.next_index))
    assert [row.input for row in rows] == [row.chunk.data["got"] for row in rows]
    assert any("events" in (row.input or {}) for row in rows)


def test_an_input_that_the_client_no_longer_has_is_not_guessed(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_WAITING_BYTES", 2500)

    def applied(values, input_id):
        sent = inputs.SentInputs()
        for number, value in enumerate(values, 1):
            sent.add(messages.Input("s", 1, number, "hold", pack(value)))
        found = sent.take(messages.Chunk("s", 1, 0, input_id, 0, 1, pack({}), 0, 0, 1))
        return found and unpack(found.join())

    assert applied([{"a": 1}, {"b": 2}], 2) == {"a": 1, "b": 2}
    assert applied([{"b": 1}, {"b": 2}, {"b": 3}], 3) == {"b": 3}
    assert applied([{"b": 1}, {"b": 2}, {"b": 3}], 1) is None
    assert applied([{"a": 1}, {"b": 2}, {"b": 3}], 3) is None


@pytest.mark.parametrize("encoding", ["jpeg", "h264"])
def test_video_is_kept_as_it_was_compressed(client, path, encoding):
    with client.open(model="pan", encoding=encoding, record=path) as session:
        chunks = [session.step(None) for _ in range(4)]
    for chunk, row in zip(chunks, tempoact.read_recording(path), strict=True):
        assert row.chunk.videos == chunk.videos
        np.testing.assert_array_equal(row.chunk.data["frames"], chunk.data["frames"])


def test_a_session_that_goes_on_does_not_claim_an_init(client, tmp_path):
    with client.open("a", seed=5, name="kept") as session:
        session.step({"add": 1})
        session.save(tmp_path / "save")
    with client.open("b", seed=9, name="kept", record=tmp_path / "named") as session:
        session.step({"add": 1})
    with client.restore(tmp_path / "save", record=tmp_path / "restored") as session:
        session.step({"add": 1})
    for name in ("named", "restored"):
        recording = tempoact.read_recording(tmp_path / name)
        assert (recording.init, recording.seed, totals(recording)) == (None, None, [7])


def test_closing_an_asyncio_session_or_only_its_client_finishes_the_file(client, tmp_path):
    async def play():
        async with tempoact.connect_async(client.address) as other:
            async with await other.open(record=tmp_path / "one") as session:
                await session.step({"add": 1})
            assert tempoact.read_recording(tmp_path / "one").complete
            await (await other.open(record=tmp_path / "two")).step({"add": 2})

    asyncio.run(play())
    with tempoact.connect(client.address) as other:
        other.open(record=tmp_path / "three").step({"add": 3})
    for total, name in enumerate(["one", "two", "three"], 1):
        recording = tempoact.read_recording(tmp_path / name)
        assert (totals(recording), recording.complete) == ([total], True)


def test_a_bad_path_opens_no_session_and_replaces_nothing(client, tmp_path):
    (tmp_path / "old").write_text("precious")
    os.mkfifo(tmp_path / "pipe")
    with client.open(record=tmp_path / "busy"):
        admitted = client.status()["counters"]["admitted"]
        for path, reason in [
            (tmp_path / "old", "never replaces a file"),
            (tmp_path / "busy", "being recorded"),
            (tmp_path / "old" / "below", "cannot record in"),
            (tmp_path / "pipe", "cannot record in"),
            (tmp_path / ("x" * 300), "too long"),
            (tmp_path, "Is a directory"),
            (f"{tmp_path}/folder/", "is a folder"),
            *((odd, "needs a path") for odd in ("", True, 3, "a\0b", "\ud800")),
        ]:
            with pytest.raises(tempoact.Error, match=reason):
                client.open(record=path)
        assert client.status()["counters"]["admitted"] == admitted
    assert (tmp_path / "old").read_text() == "precious"


def test_a_refused_session_leaves_no_file(client, path):
    with pytest.raises(tempoact.Error, match="init is bad"):
        client.open("bad", record=path)
    assert not path.exists()


def test_a_file_that_is_deleted_under_way_is_a_loss(client, path, without_warnings):
    session = client.open(record=path)
    session.step({"add": 1})
    path.unlink()
    with pytest.raises(tempoact.Error, match=r"was deleted.*1 rows are not recorded"):
        session.close()


def test_a_slow_disk_holds_up_nothing_and_what_follows_the_gap_decodes(client, path, disk):
    session = client.open(model="pan", encoding="h264", record=path)
    disk.is_quick.clear()
    wait_for(lambda: session.step(None) and session.unrecorded > 2)
    disk.is_quick.set()
    wait_for(lambda: session.step(None) and any(x.dropped for x in read(path)))
    with pytest.raises(tempoact.Error, match=rf"too slow; {session.unrecorded} rows are not"):
        session.close()
    recording, viewer = read(path), Viewer()
    assert recording.dropped == session.unrecorded == session.next_index - len(recording)
    for row in recording:
        viewer.check(row.chunk)


def read(path):
    """It may be under way."""
    wait_for(lambda: path.stat().st_size > 200)
    return tempoact.read_recording(path)


def test_a_full_disk_stops_only_the_recording(client, path, disk):
    session = client.open(record=path)
    session.step({"add": 1})
    wait_for(lambda: len(read(path)))
    disk.is_full = True
    session.step({"add": 1})
    wait_for(lambda: session.unrecorded)
    assert session.step({"add": 1}).data["values"][0] == 3
    with pytest.raises(tempoact.Error, match=r"No space left.*2 rows are not recorded"):
        session.close()
    session.close()
    recording = tempoact.read_recording(path)
    assert (totals(recording), recording.complete) == ([1], False)
