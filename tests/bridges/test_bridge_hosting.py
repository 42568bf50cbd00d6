"""What the two robot bridges owe the process that runs them."""

import datetime
import gc
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import msgpack
import pytest
import zmq
from robot_fixtures import PATIENCE_S, Odometer
from support import wait_for
from websockets.sync.client import connect

import tempoact

ANY_PORT = {"bind": "127.0.0.1:0"}
BOTH = pytest.mark.parametrize("bridge", ["groot", "openpi"])
JOINTS = {"rep": "RELATIVE", "type": "NON_EEF", "format": "DEFAULT"}


def action(**fields):
    return {"modalities": {"action": {"delta_indices": [0], "modality_keys": ["arm"], **fields}}}


def resources():
    gc.collect()
    return threading.active_count(), len(list(Path("/dev/fd").iterdir()))


def test_bridges_are_off_by_default():
    with tempoact.serve(model=Odometer) as runtime:
        assert list(runtime.addresses) == ["hub"]


@BOTH
def test_an_address_not_known_as_loopback_needs_insecure_even_with_a_token(bridge):
    # The rule does not recognise this short form of 127.0.0.1, so the test exposes nothing.
    table = {bridge: {"bind": "127.1:0", "token": "sesame"}}
    with pytest.raises(tempoact.Error, match=r"not a loopback address.*insecure"):
        tempoact.serve(model=Odometer, **table)
    with tempoact.serve(model=Odometer, insecure=True, **table) as runtime:
        assert urlsplit(runtime.addresses[bridge]).port


@pytest.mark.parametrize(
    ("bridge", "table", "reason"),
    [
        ("groot", {"tokn": "x"}, "did you mean 'token'"),
        ("groot", {"model": "arm"}, "no model 'arm'; there are: default"),
        ("groot", {"token": ""}, "'token' is empty"),
        ("groot", {"generation": "A"}, "one of B, C, D, E"),
        ("groot", {"bind": "127.0.0.1"}, "must be HOST:PORT"),
        ("groot", {"modalities": {"video": [0]}}, "must be a table"),
        ("groot", {"modalities": {"video": {"delta_indices": [0]}}}, "'modality_keys' is missing"),
        ("groot", action(modality_keys=[]), "'modality_keys' must not be empty"),
        ("groot", action(action_configs=[]), "'action_configs' has 0 entries"),
        ("groot", action(action_configs=[JOINTS] * 2), "'action_configs' has 2 entries"),
        ("groot", action(delta_indices=[2**64]), "'delta_indices' must be"),
        ("openpi", {"metadata": {"cameras": {0: "wrist"}}}, "in 'metadata'.*key"),
        ("openpi", {"token": "sesame\n"}, "HTTP header"),
        ("openpi", {"token": "芝麻"}, "HTTP header"),
        ("openpi", {"hosts": ["http://lab"]}, "bare host names"),
        ("openpi", {"bind": "127.0.0.1:70000"}, "must be HOST:PORT"),
        ("openpi", {"expire_s": 0}, "'expire_s' must be positive"),
        ("openpi", {"init": {"day": datetime.date.min}}, "in 'init'"),
        ("openpi", {"metadata": {"day": datetime.date.min}}, "in 'metadata'"),
    ],
)
def test_a_bad_table_is_named(bridge, table, reason):
    with pytest.raises(tempoact.Error, match=rf"\[{bridge}.*{reason}") as caught:
        tempoact.serve(model=Odometer, **{bridge: ANY_PORT | table})
    assert caught.value.code == "bad_config"


@BOTH
def test_a_port_in_use_fails_the_start(bridge):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        table = {"bind": f"127.0.0.1:{holder.getsockname()[1]}"}
        with pytest.raises(tempoact.Error, match="already in use") as caught:
            tempoact.serve(model=Odometer, **{bridge: table})
    assert caught.value.code == "start_failed"


def test_each_bridge_serves_the_model_that_it_names():
    models = {name: {"model": Odometer()} for name in ("arm", "hand")}
    tables = {"groot": ANY_PORT | {"model": "arm"}, "openpi": ANY_PORT | {"model": "hand"}}
    with (
        zmq.Context() as context,
        context.socket(zmq.REQ) as req,
        tempoact.serve(
            models={"empty": {"model": Odometer, "workers": 0}} | models, **tables
        ) as hub,
    ):
        req.linger = 0
        req.connect(hub.addresses["groot"])
        req.send(msgpack.packb({"data": {"state": 1}}))
        assert req.poll(PATIENCE_S * 1000)
        url = hub.addresses["openpi"]
        with connect(
            url, sock=socket.create_connection(("127.0.0.1", urlsplit(url).port))
        ) as robot:
            robot.recv(PATIENCE_S)
            robot.send(msgpack.packb({"state": 2}))
            robot.recv(PATIENCE_S)
    assert [each["model"].seen for each in models.values()] == [[{"state": 1}], [{"state": 2}]]


def stop_in_the_middle_of_requests():
    model = Odometer()
    model.may_step.clear()
    with (
        zmq.Context() as context,
        context.socket(zmq.REQ) as req,
        tempoact.serve(model=model, groot=ANY_PORT, openpi=ANY_PORT) as runtime,
    ):
        req.linger = 0
        req.connect(runtime.addresses["groot"])
        req.send(msgpack.packb({"data": {"state": 1}}))
        url = runtime.addresses["openpi"]
        address = ("127.0.0.1", urlsplit(url).port)
        with (
            socket.create_connection(address),  # one that never begins its handshake
            connect(url, sock=socket.create_connection(address)) as websocket,
        ):
            websocket.send(msgpack.packb({"state": 1}))
            assert model.stepping.wait(PATIENCE_S)
            closing = threading.Thread(target=runtime.close)
            closing.start()
            wait_for(lambda: all(t.name != "tempoact-bridge" for t in threading.enumerate()))
            model.may_step.set()
            closing.join()


def test_stopping_waits_for_no_request_and_leaves_nothing_behind(caplog):
    stop_in_the_middle_of_requests()
    before = resources()
    for _ in range(3):
        stop_in_the_middle_of_requests()
    wait_for(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
    errors = {record.getMessage() for record in caplog.records if record.levelname == "ERROR"}
    assert errors <= {"opening handshake failed"}  # older websockets, about the silent peer


def test_groot_needs_no_extra_and_a_forgotten_runtime_exits_quietly():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "websockets", "PIL", "simplejpeg"]))
import tempoact
from robot_fixtures import Odometer
table = {"bind": "127.0.0.1:0"}
print(*tempoact.serve(model=Odometer, groot=table).addresses)
try:
    tempoact.serve(model=Odometer, openpi=table)
except tempoact.Error as error:
    print(error.code)
"""
    command = [sys.executable, "-c", script]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"hub groot\nmissing_extra\n", b"")
