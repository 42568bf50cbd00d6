"""Robots that only tick, while real processes are replaced and a real link is cut."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from namespaces import require_namespaces
from robot_support import Tracer, tick_until
from support import PATIENCE_S, wait_for
from upgrade_models import HORIZON, RATE

import tempoact
from tempoact.bench.speed import link_speed

JOINTS = {"joints": np.zeros(7)}


@contextmanager
def joined(address, version, *flags):
    command = [sys.executable, "-m", "tempoact", "worker", "--join", address, "--pool", "arm"]
    command += ["--id", f"v{version}", "--set", f"model_options.version={version}", *flags]
    with subprocess.Popen(command, cwd=Path(__file__).parent) as worker:
        try:
            yield worker
        finally:
            worker.kill()


def test_three_robots_change_version_without_starving_while_a_video_plays_on():
    def drive(loop, ticks):
        while not done.wait(1 / RATE):
            ticks.append(loop.tick(JOINTS))

    def watch():
        for frame in video.frames(timeout=PATIENCE_S):
            shown.append((frame["chunks"], frame.offset, frame.chunk.reset))

    def ready_workers():
        return [each["id"] for each in operator.status()["workers"] if each["state"] == "ready"]

    arm = {"model": "upgrade_models:make_arm", "model_options": {"version": 1}, "workers": 0}
    models = {"world": {"model": "upgrade_models:World"}, "arm": arm}
    done, shown, played = threading.Event(), [], [[], [], []]
    with ExitStack() as stack:
        enter = stack.enter_context
        threads = enter(ThreadPoolExecutor(4))
        address = enter(tempoact.serve(models=models, isolation="process")).address
        old = enter(joined(address, 1))
        operator, *robots = (enter(tempoact.connect(address)) for _ in range(4))
        wait_for(lambda: "v1" in ready_workers())
        video = enter(operator.open(model="world", encoding="jpeg", delivery="lossless"))
        video.send({})
        running = [threads.submit(watch)]
        stack.callback(done.set)
        for robot, ticks in zip(robots, played, strict=True):
            loop = robot.control(model="arm", reopen=True, prefetch=HORIZON * 3 // 4)
            loop.prime(JOINTS)
            running.append(threads.submit(drive, loop, ticks))

        enter(joined(address, 2, "--upgrade"))
        wait_for(lambda: "v2" in ready_workers())
        assert all(ticks[-1].action[0] == 1 for ticks in played)
        old.terminate()
        assert old.wait(PATIENCE_S) == 0
        frames, counts = len(shown), list(map(len, played))
        wait_for(lambda: all(len(x) > n + HORIZON for x, n in zip(played, counts, strict=True)))
        wait_for(lambda: len(shown) > frames + 3)
        done.set()
        for each in running[1:]:
            each.result()
    running[0].result()

    for ticks in played:
        assert not any(tick.starved or tick.error or not tick.connected for tick in ticks)
        runs = [list(run) for _, run in groupby(ticks, lambda tick: tick.version)]
        assert [{tick.action[0] for tick in run} for run in runs] == [{1}, {2}]
        assert runs[1][0].chunk.reset == "reopen"
    assert shown == [(*divmod(n, 3), None) for n in range(len(shown))] and video.epoch == 1


def test_a_loop_waits_for_a_server_that_was_shut_down_and_can_be_closed_meanwhile(tmp_path):
    address = f"ipc://{tmp_path}/hub"
    with ExitStack() as stack:
        runtime = stack.enter_context(tempoact.serve(model=Tracer(), bind=address))
        link = tmp_path / "link"  # so that the client takes no shortcut within this process
        link.symlink_to(tmp_path / "hub")
        client = stack.enter_context(tempoact.connect(f"ipc://{link}"))
        kept, closed = (client.control(reopen=True, max_age=np.inf) for _ in range(2))
        first_id = kept.id
        runtime.close()
        assert tick_until(kept, {"x": 1.0}, lambda tick: not tick.connected).error
        closed.close()
        with pytest.raises(tempoact.Error, match="closed"):
            closed.tick({"x": 1.0})

        with ThreadPoolExecutor(1) as thread:
            priming = thread.submit(kept.prime, {"x": 2.0})
            stack.enter_context(tempoact.serve(model=Tracer(), bind=address))
            priming.result()
        tick = kept.tick({"x": 2.0})
        assert (tick.action[0], tick.connected, tick.error) == (2, True, None)
        assert [each["id"] for each in client.status()["sessions"]] == [kept.id] != [first_id]
    with pytest.raises(tempoact.Error, match="closed"):
        kept.tick({"x": 1.0})


def test_a_robot_on_a_shaped_link_comes_back_after_a_drop_out_and_a_restart():
    require_namespaces()
    with link_speed.open_site(lease_s=1.5) as site:
        for fault, down_s in (("drop-out", 2.5), ("restart", 1)):
            report = link_speed.ride_out(site, fault, down_s)
            assert None not in (report["shown_after_s"], report["back_after_s"]), report
            assert report["reopened"] >= 1
