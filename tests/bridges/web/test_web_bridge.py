"""The bridge, through real sockets and without a browser."""

import http.client
import io
import os
import re
import socket
import subprocess
import sys
import threading
from itertools import product
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import numpy as np
import pytest
from PIL import Image
from support import wait_for
from web_fixtures import LEVEL, Dial, image_file, open_tab, refused, sessions
from websockets.exceptions import ConnectionClosed, InvalidStatus

import tempoact
from tempoact.actors.messages import client
from tempoact.bridges.web import pictures, wire
from tempoact.bridges.web.access import Access
from tempoact.sdk.paced import FarPlayback
from tempoact.sdk.results import Chunk
from tempoact.transport.wire.payload import pack

PLAYER, OPERATOR = "player-0123456789", "operator-0123456789"
BUFFER_CHUNKS = 4


@pytest.fixture(scope="module")
def model():
    return Dial(fields=("prompt", "image"))


@pytest.fixture(scope="module")
def runtime(model):
    # A lease that outlasts every wait here, so that it cannot be what frees a session.
    with tempoact.serve(model=model, workers=2, lease_s=100, web={}) as runtime:
        yield runtime


def get(runtime, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(runtime.addresses["web"]).netloc, timeout=30)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


# Files and rights.


def test_both_views_are_served_under_a_strict_policy(runtime):
    for path in ("/", "/?seed=1", "/server"):
        status, headers, body = get(runtime, path)
        assert (status, headers["Content-Type"]) == (200, "text/html; charset=utf-8")
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert body.startswith(b"<!doctype html>")


@pytest.mark.parametrize("path", ["/../server.py", "/static/player.js", "/%2e%2e/wire.py"])
def test_no_other_file_is_served(runtime, path):
    assert get(runtime, path)[0] == 404


def test_the_servers_view_is_found_with_a_slash_too(runtime):
    status, headers, _ = get(runtime, "/server/")
    assert (status, urljoin("http://host/under/server/", headers["Location"])) == (
        302,
        "http://host/under/server",
    )


def test_a_foreign_host_name_is_refused(runtime):
    assert get(runtime, "/", Host="localhost:9000")[0] == 200  # as through an SSH tunnel
    assert get(runtime, "/", Host="rebound.example")[0] == 403
    assert get(runtime, "/", Host="localhost.rebound.example:80")[0] == 403


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:1", "null", ""])
def test_a_foreign_origin_is_refused(runtime, origin):
    with pytest.raises(InvalidStatus, match="403"), open_tab(runtime, origin=origin):
        pass


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"bind": "0.0.0.0:0"}, "set 'token'"),
        ({"bind": "0.0.0.0:0", "operator_token": OPERATOR}, "set 'token'"),
        ({"hosts": ["play.example"]}, "set 'token'"),
        ({"hosts": ["https://play.example"], "token": PLAYER}, "bare host names"),
        ({"token": "short"}, "16 to 256"),
        ({"bind": "8000"}, "127.0.0.1:8000"),
        ({"bind": "127.0.0.1:99999"}, "127.0.0.1:8000"),
        ({"max_connections": 0}, "positive"),
        ({"ticket_secret": "short"}, "at least 32"),
        ({"origins": ["example.org"]}, "https://example.org"),
        ({"origins": ["https://example.org/play"]}, "https://example.org"),
        ({"origins": ["*"]}, "https://example.org"),
        ({"quality": 0}, "positive"),
        ({"tokn": PLAYER}, "did you mean 'token'"),
    ],
)
def test_a_bad_table_names_its_fault(table, cause):
    with pytest.raises(tempoact.Error, match=cause) as raised:
        Access(table, hub_has_keys=False)
    assert raised.value.code == "bad_config"


def test_no_secret_that_the_manual_shows_is_accepted():
    pages = (Path(__file__).parents[3] / "docs").rglob("*.md")
    text = "".join(page.read_text("utf-8") for page in pages)
    secrets = set(re.findall(r'(?m)^\w*(?:token|secret) = "(.+?)"', text))
    assert len(secrets) >= 3
    for secret, key in product(secrets, ("token", "operator_token", "ticket_secret")):
        for given in (secret, secret.upper().replace("-", "_") + "-2027"):
            with refused("bad_config", f"'{key}' is an example from the manual"):
                Access({key: given}, hub_has_keys=False)
    for bridge in ("groot", "openpi"):
        with refused("bad_config", "'token' is an example from the manual"):
            tempoact.serve(model=Dial(), **{bridge: {"bind": "127.0.0.1:0", "token": secret}})


def test_a_named_host_is_answered_behind_a_proxy():
    access = Access({"hosts": ["Play.example"], "token": PLAYER}, hub_has_keys=False)
    access.check_request("play.example", "https://play.example")
    with pytest.raises(tempoact.Error, match="'hosts'"):
        access.check_request("other.example", "https://other.example")


def test_a_page_that_crosses_a_network_without_tls_is_reported_once(caplog):
    access = Access({"hosts": ["play.example"], "token": PLAYER}, hub_has_keys=False)
    for origin in (
        "https://play.example",
        "http://localhost:80",
        "http://[::1]",
        "http://127.0.0.1",
    ):
        access.check_request(urlsplit(origin).netloc, origin)
    assert not caplog.text
    for _ in range(2):
        access.check_request("play.example:8000", "http://play.example:8000")
    assert caplog.text.count("without TLS") == 1


def test_a_hub_with_keys_makes_nobody_an_operator_for_free():
    assert Access({}, hub_has_keys=False).admit("", is_own_user=True) is True
    assert Access({}, hub_has_keys=True).admit("", is_own_user=True) is False


def test_tokens_separate_strangers_players_and_operators():
    with tempoact.serve(model=Dial(), web={"token": PLAYER, "operator_token": OPERATOR}) as runtime:
        for path, token in [("play", ""), ("play", "wröng"), ("watch", "")]:
            with open_tab(runtime, path, token) as stranger:
                assert stranger.receive()["code"] == "forbidden"
        with (
            open_tab(runtime, "play", PLAYER) as player,
            open_tab(runtime, "watch", PLAYER) as watcher,
            open_tab(runtime, "watch", OPERATOR) as operator,
        ):
            player.open()
            player.play()
            watcher.send("drain", worker="w0")
            assert watcher.until("refused")["code"] == "forbidden"
            operator.until("status", lambda s: s["sessions"] and s["sessions"][0]["preview"])
            status = watcher.until(
                "status", lambda s: s["sessions"] and s["sessions"][0]["next_index"]
            )
            assert status["workers"][0]["state"] == "ready"
            assert "pid" not in status["workers"][0]
            assert status["sessions"][0]["preview"] is None


# Playing.


def test_the_prompt_and_image_reach_the_model_and_its_frames_the_page(runtime, model):
    with open_tab(runtime) as tab:
        tab.open(seed=41, prompt="a fjord", image=image_file((30, 20)))
        tab.steer("L", id=77, prompt="a fjord at night")
        chunk = tab.until("chunk")
    init = next(init for init, seed in model.opened if seed == 41)
    assert init["prompt"] == "a fjord"
    assert (init["image"].shape, init["image"].dtype) == ((20, 30, 3), np.uint8)
    assert {"keys": "L", "prompt": "a fjord at night"} in model.inputs
    assert (chunk["index"], chunk["input"], len(chunk["parts"])) == (0, 77, 4)
    colour = Image.open(io.BytesIO(chunk["parts"][-1])).getpixel((0, 0))
    np.testing.assert_allclose(colour, (LEVEL, 9 * LEVEL, 200), atol=4)


def test_the_pages_credit_decides_when_the_next_chunk_is_made(runtime):
    with open_tab(runtime) as rich, open_tab(runtime) as poor:
        session = rich.open()["session"]
        rich.steer()
        wait_for(lambda: sessions(runtime)[session]["next_index"] == BUFFER_CHUNKS)
        rich.until("chunk", lambda chunk: chunk["index"] == BUFFER_CHUNKS - 1)
        rich.send("report", number=0, credit_s=1000)  # there is room now, but no need
        poor.open()
        assert poor.play(8)["index"] == 7
        assert sessions(runtime)[session]["next_index"] == BUFFER_CHUNKS
        rich.send("report", number=1, credit_s=0)
        assert rich.until("chunk")["index"] == BUFFER_CHUNKS


def add_chunk(playback, index, now):
    message = client.Chunk("s", 1, index, 1, 1, 10, pack(None), 0.0, 0.0, 1)
    playback.add(Chunk(message, None), now)


def test_credit_counts_from_when_the_chunk_left():
    playback = FarPlayback(rate=10, buffer_chunks=4)
    add_chunk(playback, 0, now=100.0)
    playback.take_report(0, 5.0)  # of a chunk that the page cannot have seen
    assert (playback.room, playback.credit_s(100.0)) == (3, 1.0)
    playback.take_chunk(100.0)
    playback.take_report(0, 1.5)
    assert (playback.room, playback.credit_s(100.25)) == (4, 1.25)
    add_chunk(playback, 1, now=101.0)
    assert playback.credit_s(101.0) == 1.5


def test_understating_credit_buys_a_bounded_lead():
    playback = FarPlayback(rate=10, buffer_chunks=4)
    for index in range(10):
        add_chunk(playback, index, now=0.0)
        playback.take_chunk(0.0)
        playback.take_report(index, -1.0)
    assert playback.credit_s(0.0) == 10 - 3


def test_a_page_that_stops_reading_is_held_back_and_then_dropped():
    model = Dial(side=768, noisy=True)
    with (
        tempoact.serve(model=model, max_batch=1, lease_s=2, web={}) as runtime,
        open_tab(runtime, max_queue=0) as tab,
    ):
        model.forget()
        tab.open()
        tab.steer()

        def report_blindly():
            tab.send("report", number=10**9, credit_s=0)

        with pytest.raises(ConnectionClosed):
            wait_for(report_blindly)
        wait_for(lambda: not sessions(runtime))
    # What the two kernels' socket buffers hold, at 1.8 MB a chunk, and the server's own buffer.
    assert len(model.inputs) <= 10 + BUFFER_CHUNKS


def test_a_closed_socket_frees_its_session(runtime):
    with open_tab(runtime) as tab:
        session = tab.open()["session"]
        assert session in sessions(runtime)
    wait_for(lambda: session not in sessions(runtime))


@pytest.mark.parametrize("noticed", [True, False])
def test_a_tab_takes_its_session_back_after_a_network_failure(runtime, noticed):
    hello = {"browser": str(noticed) * 8, "tab": "one"}
    with open_tab(runtime, hello=hello) as first, open_tab(runtime, hello=hello) as second:
        assigned = first.open()
        last = first.play(2)["index"]
        if noticed:
            first.socket.socket.shutdown(socket.SHUT_RDWR)
            wait_for(lambda: sessions(runtime)[assigned["session"]]["state"] == "idle")
        else:
            first.report()
        assert second.change("return", world=assigned["key"])["session"] == assigned["session"]
        assert second.play(2 * BUFFER_CHUNKS)["index"] >= last + 2 * BUFFER_CHUNKS - 1
        if not noticed:
            assert "another tab" in first.until("ended")["message"]


def test_a_stream_that_ends_says_so_after_its_last_chunk():
    with tempoact.serve(model=Dial(chunks=2), web={}) as runtime, open_tab(runtime) as tab:
        tab.open()
        tab.steer()
        assert [tab.until("chunk")["index"] for _ in range(2)] == [0, 1]
        assert "ended the stream" in tab.reach("ended")["message"]


def test_empty_chunks_are_passed_over():
    class Stutter(Dial):
        def _advance(self, state, keys):
            state, output = super()._advance(state, keys)
            return state, {"video": output["video"][:0]} if state["chunks"] % 2 else output

    with tempoact.serve(model=Stutter(), web={}) as runtime, open_tab(runtime) as tab:
        tab.open()
        assert tab.play(2 * BUFFER_CHUNKS)["index"] == 4 * BUFFER_CHUNKS - 1


def test_a_model_without_video_is_explained():
    class Blind(Dial):
        def step(self, states, inputs):
            return [(state, {"actions": np.zeros(4)}) for state in states]

    with tempoact.serve(model=Blind(), web={}) as runtime, open_tab(runtime) as tab:
        tab.open()
        tab.steer()
        assert "no uint8 array" in tab.reach("ended")["message"]


# Bad input.


@pytest.fixture
def bystander(runtime):
    """Plays on after the test, which must leave no session behind."""
    wait_for(lambda: not sessions(runtime))
    with open_tab(runtime) as tab:
        session = tab.open()["session"]
        yield
        assert tab.play(2)["index"] == 1
        wait_for(lambda: list(sessions(runtime)) == [session])


@pytest.mark.parametrize(
    ("junk", "code"),
    [
        ("\0", "bad_message"),
        ("[]", "bad_message"),
        ("[" * 5000, "bad_message"),
        ('{"type": ["input"]}', "bad_message"),
        ('{"type": "input", "id": 1, "value": 5}', "bad_message"),
        ('{"type": "report", "number": 0, "credit_s": 1e999}', "bad_message"),
        ('{"type": "drain", "worker": "w0"}', "bad_message"),
        ('{"type": "resume", "world": "../another/0123456789abcdef"}', "bad_message"),
        ('{"type": "piece", "data": ""}', "bad_message"),
        (" " * (wire.MAX_MESSAGE_BYTES + 1), "too_large"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_junk_ends_only_its_own_page(runtime, bystander, junk, code):
    with open_tab(runtime) as tab:
        tab.open()
        tab.socket.send(junk)
        assert tab.until("ended")["code"] == code


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (image_file((4096, 8)), "too_large"),
        (image_file((8, 8), "BMP"), "bad_input"),
        (image_file((64, 64))[:60], "bad_input"),
        (b"\xff\xd8" + bytes(pictures.MAX_IMAGE_BYTES), "too_large"),
    ],
    ids=["many pixels", "another format", "cut short", "many bytes"],
)
def test_a_bad_image_is_refused_and_the_world_goes_on(runtime, bystander, image, code):
    with open_tab(runtime) as tab:
        tab.open()
        with refused(code):
            tab.open(image)
        assert tab.play()["index"] == 0


def test_an_oversized_message_ends_only_its_own_page(runtime, bystander):
    with open_tab(runtime) as tab, pytest.raises(ConnectionClosed):
        tab.until("welcome")
        tab.socket.send(bytes(wire.PIECE_BYTES + 1))
        tab.until("reply")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prompt": "x" * 2001}, "2000 characters"),
        ({"prompt": 5}, "must be text"),
        ({"keys": ["W"]}, "must be text"),
        ({"path": "/etc"}, "declares no controls"),
        ({"events": [{"keys": "W"}]}, "declares no controls"),
    ],
)
def test_a_model_without_controls_gets_only_keys_and_a_prompt(runtime, given, cause):
    with open_tab(runtime) as tab:
        tab.open()
        tab.steer(**given)
        assert cause in tab.until("refused")["message"]


def test_a_refused_input_ends_nothing(runtime):
    with open_tab(runtime) as tab:
        tab.open()
        tab.steer("Q")
        assert "no such keys: Q" in tab.until("refused")["message"]
        assert tab.play()["index"] == 0


def test_a_flood_of_inputs_is_read_to_its_end(runtime, bystander):
    with open_tab(runtime) as tab:
        tab.open()
        for number in range(1, 151):
            tab.steer("W", id=number)
        while tab.until("chunk")["input"] != 150:
            tab.report(0.2)


def test_connections_beyond_the_limit_are_hung_up_on():
    with tempoact.serve(model=Dial(), web={"max_connections": 1}) as runtime:
        with open_tab(runtime) as tab:
            tab.open()
            with pytest.raises(ConnectionError):
                get(runtime, "/")
            assert tab.play()["index"] == 0
        wait_for(lambda: not sessions(runtime))
        assert get(runtime, "/")[0] == 200


# Operating.


def test_simulated_players_stop_at_capacity_and_leave():
    with (
        tempoact.serve(model=Dial(), max_sessions=3, web={}) as runtime,
        open_tab(runtime, "watch") as operator,
    ):
        operator.send("simulate", change=10**9)
        assert operator.until("refused")["code"] == "at_capacity"
        wait_for(lambda: [s["next_index"] > 1 for s in sessions(runtime).values()] == [True] * 3)
        operator.send("simulate", change=-2)
        operator.until(
            "status",
            lambda status: status["models"][0]["simulated"] == len(status["sessions"]) == 1,
        )


def test_a_command_that_fails_is_explained():
    with (
        tempoact.serve(model=Dial(), web={}) as runtime,
        open_tab(runtime) as player,
        open_tab(runtime, "watch") as operator,
    ):
        player.open()
        operator.send("migrate", session="nobody", worker="w0")
        assert operator.until("refused")["code"] == "unknown_session"
        operator.send("drain", worker="w0")
        assert "no other worker has room" in operator.until("refused")["message"]


def test_a_page_hears_that_its_world_was_rebuilt_and_not_that_it_went_back():
    class Fragile(Dial):
        recovery, kept_records, example_inputs = "rebuild", (0, 1), ()

        def commit(self, states):
            if states[0]["chunks"] == 2:
                raise RuntimeError("this spoils the state")

        def record(self, state):
            return state

        def redo(self, states, records):
            return records

    with tempoact.serve(model=Fragile(), web={}) as runtime, open_tab(runtime) as player:
        player.open()
        player.play()
        assert player.until("world", lambda told: told["epoch"] > 1)["cause"] == "rebuilt"


# Hosting.


def test_a_busy_port_is_a_coded_error(runtime):
    bind = urlsplit(runtime.addresses["web"]).netloc
    with pytest.raises(tempoact.Error, match=f"cannot listen on {bind}"):
        tempoact.serve(model=Dial(), web={"bind": bind})


def test_closing_leaves_no_thread_whatever_pages_are_doing():
    before = set(threading.enumerate())
    with tempoact.serve(model=Dial(fields=["image"]), web={}) as runtime:
        address = urlsplit(runtime.addresses["web"])
        with (
            socket.create_connection((address.hostname, address.port)),
            open_tab(runtime) as player,
            open_tab(runtime, "watch") as operator,
        ):
            player.open(image=image_file((8, 8)))
            player.play()
            operator.send("simulate", change=2)
            operator.until("status", lambda status: status["models"][0]["simulated"] == 2)
            runtime.close()
            started = set(threading.enumerate()) - before
    assert [thread.name for thread in started if thread.name.startswith("tempoact")] == []


FORGETFUL_HOST = """
import atexit, threading, tempoact
from web_fixtures import Dial, image_file, open_tab

runtime = tempoact.serve(model=Dial(fields=["image"]), web={})
tabs = open_tab(runtime), open_tab(runtime, "watch")
player, operator = (tab.__enter__() for tab in tabs)
player.open(image=image_file((8, 8)))
player.play()
operator.send("simulate", change=2)
operator.until("status", lambda status: status["models"][0]["simulated"] == 2)
# As from Python 3.12 on. This runs first, and the runtime's own handler after it.
atexit.register(setattr, threading.Thread, "start", None)
"""


def test_a_forgotten_runtime_exits_quietly_and_starts_no_thread_for_that():
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-Werror", "-c", FORGETFUL_HOST]
    done = subprocess.run(command, cwd=here, env=environment, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
