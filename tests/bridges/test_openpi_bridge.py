import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import msgpack
import numpy as np
import pytest
from robot_fixtures import (
    HORIZON,
    PATIENCE_S,
    Odometer,
    msgpack_numpy,
    openpi,
    unpack,
    wait_for_sessions,
)
from support import wait_for
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import tempoact
from tempoact.config import parse_config

HERE = Path(__file__).resolve().parent


class Server:
    def __init__(self, cleanup):
        self.model = Odometer()
        self.cleanup = cleanup

    def start(self, table=(), **overrides):
        table = {"bind": "127.0.0.1:0", **dict(table)}
        self.use(tempoact.serve(**{"model": self.model, "openpi": table, **overrides}))

    def use(self, runtime):
        self.runtime = self.cleanup.enter_context(runtime)
        self.cleanup.callback(self.model.may_step.set)
        self.port = urlsplit(runtime.addresses["openpi"]).port

    def dial(self, path="", **options):
        """A connection whose greeting has been read."""
        plain = socket.create_connection(("127.0.0.1", self.port))  # so that no proxy is used
        url = self.runtime.addresses["openpi"] + path
        robot = self.cleanup.enter_context(connect(url, sock=plain, **options))
        assert isinstance(msgpack.unpackb(robot.recv(PATIENCE_S)), dict)
        return robot

    def status_by_name(self, host, **options):
        """As a client that reached loopback under this name, and gives it as its origin."""
        plain, authority = socket.create_connection(("127.0.0.1", self.port)), f"{host}:{self.port}"
        try:
            with connect(f"ws://{authority}", sock=plain, origin=f"http://{authority}", **options):
                return 101
        except InvalidStatus as refusal:
            return refusal.response.status_code

    def status_of_dialling(self, path="", **options):
        try:
            return self.dial(path, **options).response.status_code
        except InvalidStatus as refusal:
            return refusal.response.status_code

    def health(self):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)) as http:
            http.request("GET", "/healthz")
            response = http.getresponse()
            return response.status, response.read()


@pytest.fixture
def server():
    with ExitStack() as cleanup:
        yield Server(cleanup)


def send(robot, distance, dialect=openpi, **more):
    robot.send(msgpack.packb({"state": np.array([distance]), **more}, default=dialect))


def total(robot, dialect=openpi):
    return unpack(robot.recv(PATIENCE_S), dialect)["actions"][0, 0]


def move(robot, distance, dialect=openpi):
    send(robot, distance, dialect)
    return total(robot, dialect)


def test_the_real_client_drives_several_sessions_at_once(server, openpi_python):
    metadata = {"reset_pose": [0, -1.5, 1.5]}
    server.start({"token": "sesame", "metadata": metadata})
    command = [openpi_python, "-I", HERE / "openpi_fleet.py", f"{server.port}", "4", f"{HORIZON}"]
    output = subprocess.check_output(command, env={"no_proxy": "*"}, timeout=90)
    fleet = json.loads(output)
    assert (fleet["version"], len(fleet["robots"])) == ("0.1.2", 4)
    for stride, robot in enumerate(fleet["robots"], 1):
        assert robot["metadata"] == metadata
        assert "['state'] has a NaN or infinite" in robot["error"]
        assert robot["actions"] == [[stride * n] * 2 for n in (1, 2, 3) for _ in range(HORIZON)]
        assert robot["timing"] == ["infer_ms", "prev_total_ms"]
    seen = server.model.seen[0]
    assert (seen["prompt"], seen["gain"]) == ("fold the towel", 0.5)
    assert seen["images"]["cam_high"].shape == (3, 224, 224)
    wait_for_sessions(server.runtime, 0)


def test_each_request_is_answered_in_its_own_dialect(server):
    server.start()
    robot = server.dial()
    assert (move(robot, 1, msgpack_numpy), move(robot, 1, openpi)) == (1, 2)


def test_pings_and_health_probes_are_answered_during_inference(server):
    server.start()
    robot = server.dial()
    server.model.may_step.clear()
    send(robot, 3)
    assert server.model.stepping.wait(PATIENCE_S)
    assert robot.ping().wait(PATIENCE_S)
    assert server.health() == (200, b"OK\n")
    server.model.may_step.set()
    assert total(robot) == 3


def test_a_request_waits_for_a_model_that_is_still_loading(server):
    loaded = threading.Event()
    server.model.load = lambda device: loaded.wait(PATIENCE_S)
    config = parse_config({"model": "robot_fixtures:Odometer", "openpi": {"bind": "127.0.0.1:0"}})
    server.use(tempoact.Runtime(config, server.model))
    robot = server.dial()
    send(robot, 3)
    assert robot.ping().wait(PATIENCE_S)
    assert server.health()[0] == 503
    loaded.set()
    assert total(robot) == 3
    assert server.health()[0] == 200


def test_an_error_is_text_and_the_session_outlives_it(server):
    server.start(max_message_bytes=10_000)
    robot = server.dial()
    move(robot, 1)
    objects = openpi(np.zeros(1)) | {b"dtype": "|O"}
    for request, reason in [
        ("hello", "must be binary"),
        (b"\x80\x04N.", "[bad_message]"),
        (msgpack.packb({"prompt": "go"}), "the arm's state is missing"),
        (msgpack.packb({"state": objects}), "never decoded"),
        (msgpack.packb({"state": 1, b"raw": 1}), "keys must be text"),
        (msgpack.packb({"state": 0, "trick": "nan"}), "[model_error]"),
        (bytes(15_000), "[too_large]"),
    ]:
        robot.send(request)
        assert reason in robot.recv(PATIENCE_S)
    assert move(robot, 1) == 2
    robot.send(bytes(30_000))
    with pytest.raises(ConnectionClosed):
        robot.recv(PATIENCE_S)
    wait_for_sessions(server.runtime, 0)


def test_an_id_in_the_url_keeps_its_state_across_connections(server):
    server.start()
    for robot in (server.dial("/?session_id=arm-7"), server.dial()):
        move(robot, 1)
        robot.close()
    wait_for_sessions(server.runtime, 1)
    assert move(server.dial("/any/path?session_id=arm-7"), 1) == 2
    assert server.status_of_dialling("/?session_id=") == 400


def test_a_session_expires_but_its_connection_stays(server):
    server.start({"expire_s": 0.1})
    robot = server.dial()
    move(robot, 1)
    wait_for_sessions(server.runtime, 0)
    send(robot, 1)
    assert "expired after 0.1 s" in robot.recv(PATIENCE_S)
    assert move(robot, 1) == 1


@pytest.mark.parametrize("trick", ["lone", "list"])
def test_actions_in_any_form_keep_their_shape(server, trick):
    server.start()
    robot = server.dial()
    send(robot, 2, trick=trick)
    assert isinstance(robot.recv(PATIENCE_S), bytes)
    send(robot, -1, trick=trick)
    assert "now have the shapes" in robot.recv(PATIENCE_S)


def test_only_the_actions_are_held_to_their_shape_and_bounds(server):
    server.start({"bounds": [-1, 1]})
    robot = server.dial()
    assert move(robot, 0) == 0
    send(robot, 1, trick="error")  # which adds an array
    assert total(robot) == 1
    send(robot, 1)
    assert "outside its bounds -1.0 to 1.0" in robot.recv(PATIENCE_S)


def kill_worker(server):
    with tempoact.connect(server.runtime.address) as client:
        os.kill(client.status()["workers"][0]["pid"], signal.SIGKILL)


def test_a_robot_hears_that_a_killed_worker_took_its_state(server):
    server.start(model="robot_fixtures:Forgetful", isolation="process")
    robot = server.dial()
    move(robot, 5)
    kill_worker(server)
    send(robot, 0)
    assert "has begun afresh" in robot.recv(PATIENCE_S)
    assert move(robot, 1) == 1


def test_a_session_keeps_its_state_when_its_worker_is_killed(server):
    server.start(model="robot_fixtures:Odometer", isolation="process")
    robot = server.dial()
    move(robot, 1)
    kill_worker(server)
    assert move(robot, 1) == 2


def test_strangers_and_browsers_are_refused(server):
    server.start({"token": "sesame"})
    key = {"Authorization": "Api-Key sesame"}
    for headers in ({}, {"Authorization": "Api-Key other"}, {"Authorization": "Bearer sesame"}):
        assert server.status_of_dialling(additional_headers=headers) == 401
    assert server.status_of_dialling(additional_headers=key, origin="http://localhost") == 403
    assert server.status_of_dialling(additional_headers=key) == 101
    assert server.health()[0] == 200


def test_the_bridges_own_origin_is_let_in_unless_a_page_could_have_rebound_it(server):
    server.start({"hosts": ["Lab.test"]})
    for host in ("127.0.0.1", "[::1]", "localhost", "lab.test"):
        assert server.status_by_name(host) == 101
    for host in ("rebound.test", "127.0.0.1.rebound.test", "localhost.rebound.test"):
        assert server.status_by_name(host) == 403
    for origin in ("null", "http://127.0.0.1:1", f"http://rebound.test:{server.port}"):
        assert server.status_of_dialling(origin=origin) == 403


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_key_is_read_in_either_encoding_and_admits_any_name(server, encoding):
    server.start({"token": "sésame"})
    key = {"Authorization": "Api-Key sésame".encode(encoding).decode("latin-1")}
    assert server.status_by_name("lab.test", additional_headers=key) == 101


@pytest.mark.parametrize("path", ["", "/?session_id=arm-7"])
def test_a_reset_message_ends_the_episode_and_is_no_observation(server, path):
    server.start()
    robot = server.dial(path)
    send(robot, 5, endpoint="infer")
    assert total(robot) == 5
    robot.send(msgpack.packb({"endpoint": "reset", "session_id": "episode-1"}))
    assert msgpack.unpackb(robot.recv(PATIENCE_S)) == {"status": "reset successful"}
    assert (move(robot, 1), len(server.model.seen)) == (1, 2)


def test_connections_are_bounded_before_and_after_the_handshake(server):
    server.start({"max_connections": 1})
    first = server.dial()
    assert server.status_of_dialling() == 503
    assert server.health()[0] == 200
    first.close()
    wait_for(lambda: server.status_of_dialling() == 101)
    for _ in range(70):
        silent = socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE_S)
        server.cleanup.enter_context(silent)
    with pytest.raises(ConnectionError):
        server.health()
