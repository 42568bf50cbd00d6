import asyncio
import subprocess
import sys

import numpy as np
import pytest
from robot_support import Tracer, tick_until
from support import wait_for

import tempoact

ROBOT = """
import resource, sys, time
import numpy as np, tempoact

address, folder, ending = sys.argv[1:]
loop = tempoact.connect(address).control(record=folder)
if ending == "full disk":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_500_000, 2_500_000))
for x in range(20 if ending == "exit" else 10**6):
    loop.tick({"x": x, "noise": np.random.bytes(100_000 if ending == "full disk" else 10)})
    if loop.counters.unrecorded:
        break
    time.sleep(0.004)
"""


class Steady(Tracer):
    rate = 1  # so that no action grows too old on a busy machine


@pytest.fixture(scope="module")
def runtime():
    with tempoact.serve(model=Steady) as runtime:
        yield runtime


@pytest.fixture
def client(runtime):
    with tempoact.connect(runtime.address) as client:
        yield client


def episodes(folder):
    return [tempoact.read_recording(path) for path in sorted(folder.iterdir())]


def xs(recording):
    return [row.observation["x"] for row in recording]


def saved_rows(folder):
    """While they are being written."""
    try:
        return sum(map(len, episodes(folder)))
    except tempoact.Error:
        return 0


def test_each_tick_is_recorded_as_it_was_returned(client, tmp_path):
    camera, stop, returned = np.zeros((8, 8, 3), np.uint8), np.zeros(2), []

    def fall_back(observation):
        observation["camera"][:] = 255
        return np.add(stop, 1, out=stop)

    options = {"servo_rate": 4, "actions": "linear", "fallback": fall_back, "seed": 2}
    with client.control({"task": "wave"}, record=tmp_path / "new" / "folder", **options) as loop:
        for x in range(12):
            if x == 1:
                loop.prime({"x": 7})
            camera[:] = x
            tick = loop.tick({"x": np.nan if x == 4 else x, "camera": camera})
            returned.append((tick, tick.action.copy()))
    [recording] = episodes(tmp_path / "new" / "folder")
    assert (recording.init, recording.seed, recording.rate) == ({"task": "wave"}, 2, 4)
    assert (recording.complete, recording.dropped, recording.version) == (True, 0, loop.version)
    for x, (row, (tick, action)) in enumerate(zip(recording, returned, strict=True)):
        assert (row.number, row.step, row.age_s) == (x, tick.step, tick.age_s)
        assert (row.starved, row.reason) == (tick.starved, tick.reason)
        assert str(row.error) == str(tick.error)
        assert (row.observation["camera"] == x).all() and np.isnan(row.observation["x"]) == (x == 4)
        np.testing.assert_array_equal(row.action, action)
        assert (row.chunk and row.chunk.index) == (tick.chunk and tick.chunk.index)
    assert [row.reason for row in recording][:2] == ["starting", None]
    np.testing.assert_equal(row.chunk.data, tick.chunk.data)
    assert vars(row.chunk.timing) == vars(tick.chunk.timing)


def test_each_episode_of_each_loop_has_a_file_of_its_own(runtime, client, tmp_path):
    async def play(x):
        async with tempoact.connect_async(runtime.address) as other:
            await (loop := await other.control(record=tmp_path)).prime({"x": x})
            loop.tick({"x": x})  # closing the client is enough

    asyncio.run(play(0))
    with client.control(record=tmp_path) as one, client.control(record=tmp_path) as two:
        for x, loop in enumerate([one, two] * 3, 1):
            loop.tick({"x": x})
            loop.reset()
            loop.reset()
    first, *later = episodes(tmp_path)
    assert xs(first) == [0]
    assert sorted((*xs(x), x.episode) for x in later) == [(n + 1, n // 2 * 2) for n in range(6)]


def test_what_cannot_be_recorded_is_told_and_is_not_made_up(client, tmp_path):
    with client.control(record=tmp_path, fallback=lambda _: object()) as loop:
        loop.tick({"x": 0, "odd": np.array([None])})
        loop.prime({"x": 1})
        told = tick_until(loop, {"x": 1}, lambda tick: tick.error and "record" in tick.error.code)
    assert "at tick 0" in told.error.message
    first, second, *_ = episodes(tmp_path)[0]
    for name in ("observation", "action"):
        with pytest.raises(tempoact.Error, match=f"the {name} is not recorded"):
            getattr(first, name)
    assert second.observation == {"x": 1}


def test_a_tick_whose_fallback_raised_counts_as_a_missing_row(client, tmp_path):
    with client.control(record=tmp_path, fallback=lambda seen: 1 / seen["y"]) as loop:
        loop.tick({"x": np.nan, "y": 1})
        with pytest.raises(ZeroDivisionError):
            loop.tick({"x": np.nan, "y": 0})
        loop.tick({"x": np.nan, "y": 1})
    assert [(row.step, row.dropped) for row in episodes(tmp_path)[0]] == [(0, 0), (2, 1)]
    assert loop.counters.unrecorded == 1


def test_a_folder_that_cannot_take_episodes_is_refused_at_once(client, tmp_path):
    (tmp_path / "file").touch()
    for folder, reason in [
        (tmp_path / "file", "cannot record in"),
        (tmp_path / "one.mcap", "must name a folder"),
        (True, "needs a path"),
    ]:
        with pytest.raises(tempoact.Error, match=reason):
            client.control(record=folder)


def test_a_stalled_disk_blocks_no_tick_and_the_dropped_ones_are_counted(client, tmp_path, disk):
    disk.is_quick.clear()
    with client.control(record=tmp_path, when_starved="wait") as loop:
        loop.prime({"x": 0})
        ticks = [loop.tick({"x": x, "picture": bytes(5000)}) for x in range(10)]
        assert 5 < loop.counters.unrecorded < 10
        disk.is_quick.set()
        wait_for(lambda: saved_rows(tmp_path) == 10 - loop.counters.unrecorded)
        loop.tick({"x": 10})
    assert ["too slow" in str(tick.error) for tick in ticks].count(True) == 1
    [recording] = episodes(tmp_path)
    assert recording.dropped == loop.counters.unrecorded
    assert xs(recording) == [*range(10 - recording.dropped), 10]
    assert [row.dropped for row in recording][-2:] == [0, recording.dropped]


def test_the_episode_after_a_full_disk_is_recorded(client, tmp_path, disk):
    loop = client.control(record=tmp_path)
    disk.is_full = True
    loop.tick({"x": 0})
    loop.reset()
    wait_for(lambda: loop.counters.unrecorded)
    disk.is_full = False
    loop.tick({"x": 1})  # which starves, and has that to tell
    with pytest.raises(tempoact.Error, match=r"No space left.*1 rows are not recorded"):
        loop.close()
    assert list(map(xs, episodes(tmp_path))) == [[1]]


@pytest.mark.parametrize("ending", ["kill", "full disk", "exit"])
def test_an_episode_outlasts_its_program(runtime, tmp_path, ending):
    command = [sys.executable, "-c", ROBOT, runtime.address, tmp_path, ending]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as robot:
        try:
            saved = wait_for(lambda: saved_rows(tmp_path))
            said = "" if ending == "kill" else robot.communicate(timeout=60)[1]
        finally:
            robot.kill()
    [recording] = episodes(tmp_path)
    assert xs(recording) == list(range(len(recording))) and len(recording) >= saved
    assert (recording.complete, "File too large" in said) == (
        ending == "exit",
        ending == "full disk",
    )
