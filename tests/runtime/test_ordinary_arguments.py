"""Addresses, numbers and names in the forms that people write them, and servers still loading."""

import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest
from support import Adder, Gated, SlowToLoad, wait_until_told_of_loading

import tempoact
from tempoact.bridges.options import Options
from tempoact.bridges.robot_sessions import checked_id
from tempoact.cli import main
from tempoact.config import load_config
from tempoact.runtime.importing import find_model_class
from tempoact.transport import curve

COMPOSED, DECOMPOSED = (normalize(form, "bras-é") for form in ("NFC", "NFD"))


@pytest.fixture(scope="module")
def client():
    with tempoact.serve(model=Adder()) as runtime, tempoact.connect(runtime.address) as client:
        yield client


@pytest.mark.parametrize(
    ("bind", "isolation"),
    [("127.0.0.1:0", "thread"), ("localhost:*", "thread"), ("127.0.0.1:*", "process")],
)
def test_host_and_port_mean_tcp(bind, isolation):
    with tempoact.serve(model="support:Adder", bind=bind, isolation=isolation) as runtime:
        port = runtime.address.removeprefix("tcp://127.0.0.1:")
        for host in ("127.0.0.1", "localhost"):
            with tempoact.connect(f"{host}:{port}") as client:
                assert client.open().step({"add": 1}).index == 0


def test_the_commands_take_host_and_port(capsys):
    with tempoact.serve(model="support:Adder", workers=0) as runtime:
        address = runtime.address.removeprefix("tcp://")
        command = [sys.executable, "-m", "tempoact", "worker", "--join", address, "--id", "far"]
        with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as worker:
            try:
                with tempoact.connect(address) as client, client.open() as session:
                    assert session.worker == "far"
                assert main(["drain", "far", "--undo", "--address", address]) == 0
                assert main(["status", address]) == 0
            finally:
                worker.kill()
    assert "1 workers" in capsys.readouterr().out


@pytest.mark.parametrize("address", ["localhost", "5870", 5870, "127.0.0.1:65536", "", None])
def test_another_form_of_address_is_refused_with_the_right_one(address):
    with pytest.raises(tempoact.Error, match="HOST:PORT") as caught:
        tempoact.connect(address)
    assert caught.value.code == "bad_config"
    if isinstance(address, str):
        with pytest.raises(tempoact.Error, match="HOST:PORT"):
            tempoact.serve(model=Adder(), bind=address)


def test_host_and_port_get_no_way_round_the_rule_for_other_hosts(monkeypatch):
    monkeypatch.setattr("tempoact.transport.address.is_loopback", lambda address: False)
    with pytest.raises(tempoact.Error, match="not a loopback address"):
        tempoact.serve(model=Adder(), bind="127.0.0.1:0")


@pytest.fixture
def loading(tmp_path):
    """A server's address, and the file whose creation lets it finish loading."""
    config = load_config(None, {"model": "support:SlowToLoad"})
    with tempoact.Runtime(config, SlowToLoad(tmp_path / "gate")) as runtime:
        yield runtime.address, tmp_path / "gate"
        (tmp_path / "gate").touch()


def test_opening_waits_for_a_server_that_is_loading(loading, tmp_path):
    async def open_all(address):
        async with tempoact.connect_async(address) as client:
            opened = await asyncio.gather(client.open(), client.control(), client.restore(saved))
            return (await opened[2].step({"add": 1})).index

    address, gate = loading
    saved = tmp_path / "saved"
    (tmp_path / "open").touch()
    with (
        tempoact.serve(model=SlowToLoad(tmp_path / "open")) as earlier,
        tempoact.connect(earlier.address) as client,
    ):
        session = client.open(np.zeros(10**6).tobytes())  # more pieces than a link has in flight
        session.step({"add": 1})
        session.save(saved)
    with tempoact.connect(address) as client, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(client.open), pool.submit(client.control)]
        calls += [pool.submit(client.restore, saved), pool.submit(asyncio.run, open_all(address))]
        wait_until_told_of_loading(client)
        assert not any(call.done() for call in calls)
        gate.touch()
        session, _, restored, index = (call.result() for call in calls)
        assert (session.step({"add": 1}).index, restored.step({"add": 1}).index, index) == (0, 1, 1)
        assert len(client.status()["sessions"]) == 3


@pytest.mark.parametrize("three", [3.0, np.float32(3), np.int16(3), np.array(3.0), np.uint64(3)])
def test_a_number_may_be_a_float_or_numpys(client, three):
    with client.open(seed=three, rate=three, timeout=three * 10) as session:
        chunk = session.step({"add": 1}, timeout=three * 10)
        assert (chunk.data["values"].tolist(), session.rate) == ([4] * 4, 3)
        assert chunk.data["values"].dtype.kind == "i"
    options = {"prefetch": three, "max_age": three * 10, "blend": three / 6, "actions": "linear"}
    with client.control(seed=three, action_key="values", **options) as loop:
        loop.prime({"add": 1}, timeout=three * 10)
        assert loop.tick({"add": 1}).action == 4
    client.drain("w0", undo=three == three)


@pytest.mark.parametrize(
    "options",
    [{"seed": 3.5}, {"seed": np.inf}, {"prefetch": 0.5}, {"timeout": "3"}, {"timeout": np.nan}],
)
def test_what_is_not_such_a_number_is_refused_by_name(client, options):
    with pytest.raises(tempoact.Error, match=next(iter(options))) as caught:
        client.control(**options)
    assert caught.value.code == "bad_input"


def test_a_flag_takes_a_whole_float(capsys):
    assert main(["demo", "--sessions", "0.0"]) == 1
    assert "at least 1" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["demo", "--sessions", "1.5"])
    assert "not a whole number" in capsys.readouterr().err


@pytest.mark.parametrize(("first", "second"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_a_name_is_the_same_in_either_unicode_form(client, tmp_path, first, second):
    path = curve.generate_key(tmp_path, "client", first)
    assert curve.read_keys(tmp_path / f"{second}.key") == curve.read_keys(path)
    with pytest.raises(tempoact.Error, match="exists"):
        curve.generate_key(tmp_path, "operator", second)

    assert checked_id(first) == checked_id(second)
    assert Options(bind="", token=first).admits(second)

    with client.control(action_key=first, max_age=np.inf) as loop:
        loop.prime({"add": 0, "output": {second: np.full(4, 9)}})
        assert loop.tick({"add": 0}).action == 9

    name = first.replace("-", "_"), second.replace("-", "_")
    (tmp_path / "named.py").write_text(f"from support import Adder as {name[0]}", "utf-8")
    tempoact.serve(model=f"{tmp_path / 'named.py'}:{name[1]}").close()


def test_a_policy_in_place_of_a_model_is_sent_to_wrap():
    with pytest.raises(tempoact.Error, match=r"is a function.*tempoact\.wrap"):
        tempoact.serve(model=lambda batch: batch)


def test_a_public_key_in_place_of_a_key_file_is_named_as_such(tmp_path):
    curve.generate_key(tmp_path, "client", "ann")
    with pytest.raises(tempoact.Error, match="only a public key"):
        curve.read_keys(tmp_path / "allowed/client/ann.pub")


def test_an_ipc_path_is_taken_from_a_dead_server_but_not_from_a_live_one_or_a_file(tmp_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(tmp_path / "hub"))
    (tmp_path / "notes").write_text("kept")
    with tempoact.serve(model=Adder(), bind=f"ipc://{tmp_path}/hub"):
        for name, cause in (("hub", "already in use"), ("notes", "not a socket")):
            with pytest.raises(tempoact.Error, match=cause) as caught:
                tempoact.serve(model=Adder(), bind=f"ipc://{tmp_path}/{name}").close()
            assert caught.value.code == "start_failed"
    assert (tmp_path / "notes").read_text() == "kept"


def test_an_instance_is_served_even_if_it_has_a_length_of_zero():
    class Counting(Gated):
        def __len__(self):
            return self.open_states

    model = Counting()
    with tempoact.serve(model=model) as runtime, tempoact.connect(runtime.address) as client:
        client.open().step({"add": 3})
    assert model.batches == [[3]]


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """A folder to import from, whose modules begin with `own_` and are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_a_module_that_was_loaded_by_name_is_in_its_package_as_after_an_import(own_modules):
    (own_modules / "own_package").mkdir()
    (own_modules / "own_package/models.py").write_text("from support import Adder")
    find_model_class("own_package.models:Adder")
    import own_package.models

    assert own_package.models.Adder is Adder


def test_a_script_that_loads_another_model_first_still_stops_at_its_serve(own_modules):
    (own_modules / "own_other.py").write_text("from support import Adder")
    (own_modules / "own_script.py").write_text(
        "import tempoact\n"
        "from support import Adder\n"
        "tempoact.check('own_other:Adder')\n"
        "tempoact.serve(model=Adder).close()\n"
        "raise AssertionError('a worker has started a server of its own')\n"
    )
    assert find_model_class("own_script:Adder") is Adder
