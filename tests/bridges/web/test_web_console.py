"""What the bridge tells /server, and how it takes commands."""

import base64
import io
import json
import os
import signal
import time

import numpy as np
import pytest
from PIL import Image
from support import PATIENCE_S, wait_for
from web_fixtures import Dial, open_tab, sessions

import tempoact
from tempoact.bridges.web.previews import Screen


class Late(Dial):
    rate = 10_000

    def step(self, states, inputs):
        time.sleep(0.01)
        return super().step(states, inputs)


def simulated(status):
    return status["models"][0]["simulated"]


def read_preview(preview):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(preview))))


def test_a_page_that_has_not_shown_a_status_is_sent_no_other_but_is_still_obeyed():
    with tempoact.serve(model=Dial(), web={}) as runtime, open_tab(runtime, "watch") as operator:
        first = [json.loads(operator.socket.recv(PATIENCE_S)) for _ in range(2)][1]
        operator.send("simulate", change=2)
        wait_for(lambda: [s["next_index"] > 5 for s in sessions(runtime).values()] == [True] * 2)
        operator.send("seen")
        second = operator.receive()
        assert [(simulated(each), each["commands"]) for each in (first, second)] == [
            (0, 0),
            (2, 1),
        ]


def test_remove_all_also_removes_those_in_the_queue_and_no_command_is_lost():
    with (
        tempoact.serve(model=Dial(), max_sessions=3, admission_queue=4, web={}) as runtime,
        open_tab(runtime, "watch") as operator,
    ):
        for _ in range(20):
            operator.send("simulate", change=1)
        operator.until("status", lambda status: (status["commands"], simulated(status)) == (20, 3))
        wait_for(lambda: "queued" in [each["state"] for each in sessions(runtime).values()])
        operator.send("simulate", change=-(10**6))
        operator.until(
            "status", lambda status: not status["sessions"] and not status["models"][0]["waiting"]
        )
        operator.send("simulate", change=3)
        operator.until("status", lambda status: simulated(status) == 3)
        operator.send("simulate", change=-1)
        operator.send("simulate", change=-1)
        operator.until("status", lambda status: simulated(status) == len(status["sessions"]) == 1)


def test_sessions_take_turns_to_have_a_preview():
    with (
        tempoact.serve(model=Dial(), max_sessions=20, web={}) as runtime,
        open_tab(runtime, "watch") as operator,
    ):
        operator.send("simulate", change=20)
        seen = set()

        def has_seen_all(status):
            shown = {each["id"] for each in status["sessions"] if each["preview"]}
            assert len(shown) < 20
            seen.update(shown)
            return len(seen) == 20

        operator.until("status", has_seen_all)


@pytest.mark.parametrize("encoding", ["jpeg", "h264"])
@pytest.mark.parametrize(("side", "preview_side"), [(16, 16), (640, 160)])
def test_a_preview_is_small_whatever_the_frames(encoding, side, preview_side):
    with (
        tempoact.serve(model=Dial(side=side)) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        session, screen = client.open(encoding=encoding), Screen("browser")
        assert screen.preview() is None
        for _ in range(3):
            screen.play(session.step({"keys": ""}), session.rate)
    picture, chunks = read_preview(screen.preview()), 1 if (encoding, side) == ("h264", 640) else 3
    assert picture.shape == (preview_side, preview_side, 3)
    assert np.abs(picture - np.array([16 * chunks, 128, 0])).max() < 6


def test_the_count_of_late_chunks_outlives_a_worker():
    with (
        tempoact.serve(model="test_web_console:Late", isolation="process") as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        with client.open(rate=Late.rate) as session:
            for _ in range(5):
                session.step({"keys": ""})
        wait_for(lambda: client.status()["counters"].get("deadline_misses", 0) >= 5)
        before = client.status()
        assert before["counters"]["deadline_misses"] == before["workers"][0]["deadline_misses"]
        os.kill(before["workers"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: client.status()["workers"][0]["deadline_misses"] == 0)
        assert client.status()["counters"]["deadline_misses"] >= 5
