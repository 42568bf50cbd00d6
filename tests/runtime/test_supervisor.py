"""A server's supervisor outlives its hub and its workers, with real processes and signals."""

import itertools
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import pytest
from support import PATIENCE_S, Adder, is_running, require, wait_for

import tempoact
from tempoact.runtime.serving import watch

ONE = {"add": 1}


def serve(**settings):
    return tempoact.serve(model=Adder, isolation="process", **{"workers": 2} | settings)


def workers(client):
    try:
        return {each["id"]: each for each in client.status()["workers"]}
    except tempoact.Error as error:
        assert error.code == "disconnected"
        return {}


def total(session):
    return int(session.step(ONE).data["values"][0])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_hub_comes_back_at_its_addresses_and_loses_nothing(number):
    settings = {"probe_bind": "127.0.0.1:0", "metrics_bind": "127.0.0.1:0"}
    with serve(**settings) as runtime:
        port = runtime.address.rpartition(":")[2]
        with (
            tempoact.connect(runtime.address, timeout=PATIENCE_S) as near,
            tempoact.connect(f"localhost:{port}", timeout=PATIENCE_S) as far,
        ):
            sessions = [client.open(seed=10) for client in (near, far, near, far)]
            pids = {name: each["pid"] for name, each in workers(near).items()}
            for count in (1, 2):
                hub = runtime._hub_pid
                os.kill(hub, number)
                wait_for(lambda hub=hub: runtime._hub_pid != hub)
                chunks = [session.step(ONE) for session in sessions]
                got = {(x.index, int(x.data["values"][0]), x.reset) for x in chunks}
                assert got == {(count - 1, 10 + count, None)}
            assert {name: each["pid"] for name, each in workers(near).items()} == pids
            assert near.status()["counters"]["adopted"] == 4
            for url in (
                runtime.addresses["probes"] + "/readyz",
                runtime.addresses["metrics"] + "/metrics",
            ):
                assert build_opener(ProxyHandler({})).open(url).status == 200


def test_a_worker_that_dies_under_the_next_hub_is_replaced_and_stays_drained():
    with (
        serve(workers=3) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        client.drain("w2")
        session = client.open()
        os.kill(runtime._hub_pid, signal.SIGKILL)

        def states():
            return [each["state"] for _, each in sorted(workers(client).items())]

        assert total(session) == 1
        wait_for(lambda: states() == ["ready", "ready", "drained"])
        before = workers(client)
        for name in (session.worker, "w2"):
            os.kill(before[name]["pid"], signal.SIGKILL)
        assert total(session) == 2
        wait_for(lambda: client.status()["counters"].get("worker_failures") == 2)
        wait_for(lambda: states() == ["ready", "ready", "drained"])


def test_a_local_worker_hands_its_sessions_over_on_sigterm_and_is_replaced():
    with serve() as runtime, tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
        session = client.open()
        assert total(session) == 1
        name, pid = session.worker, workers(client)[session.worker]["pid"]
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: workers(client)[name]["pid"] not in (pid, None))
        counters = client.status()["counters"]
        assert (counters["handoffs"], counters["worker_exits"], total(session)) == (1, 1, 2)
        assert "worker_failures" not in counters


@pytest.mark.parametrize("folder", ["absent", "папка-" * 20])
def test_a_server_needs_no_temporary_folder(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / folder))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))  # and no file can grow
    try:
        with serve(workers=1) as runtime, tempoact.connect(runtime.address) as client:
            session = client.open()
            os.kill(workers(client)["w0"]["pid"], signal.SIGKILL)
            totals = [int(session.step(ONE, timeout=PATIENCE_S).data["values"][0])]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert totals == [1]


def test_the_private_address_needs_no_key_and_takes_no_other_user(tmp_path):
    require(os.geteuid() == 0, "root, to act as another user")
    keys = tmp_path / "keys"
    subprocess.run([sys.executable, "-m", "tempoact", "keygen", keys], check=True)

    def is_greeted(user):
        os.seteuid(user)
        try:
            with socket.socket(socket.AF_UNIX) as stranger:
                stranger.connect(runtime._private_address.replace("ipc://@", "\0"))
                os.seteuid(0)
                stranger.settimeout(PATIENCE_S)
                return bool(stranger.recv(1))
        finally:
            os.seteuid(0)

    with serve(workers=1, keys=keys) as runtime:
        assert [is_greeted(user) for user in (0, 65534)] == [True, False]
        with pytest.raises(tempoact.Error):
            tempoact.connect(runtime.address, timeout=1).close()
        with tempoact.connect(runtime.address, key=keys / "client.key") as client:
            assert total(client.open()) == 1


def test_a_script_with_no_py_in_its_name_serves_its_own_model_in_processes(tmp_path):
    (tmp_path / "serve-it").write_text(
        "import tempoact\n"
        "class Own(tempoact.Model):\n"
        "    def open(self, init, seed): return seed\n"
        "    def step(self, states, inputs): return [(n, {'n': n}) for n in states]\n"
        "with tempoact.serve(model=Own, isolation='process') as runtime:\n"
        "    print(tempoact.connect(runtime.address).open(seed=7).step(None).data['n'])\n"
    )
    assert subprocess.check_output([sys.executable, "serve-it"], cwd=tmp_path) == b"7\n"


def test_a_process_exits_although_its_output_has_no_reader():
    program = "from tempoact.runtime import children; input(); print('x'); children.exit_now(3)"
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"\n")
    assert process.returncode == 3


def test_a_dispatch_log_that_the_next_hub_cannot_write_costs_no_session(tmp_path):
    log = tmp_path / "dispatch.jsonl"
    with (
        serve(workers=1, dispatch_log=str(log)) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        session = client.open(seed=10)
        log.unlink()
        log.symlink_to("/dev/full")
        os.kill(runtime._hub_pid, signal.SIGKILL)
        assert total(session) == 11


def test_a_session_outlasts_many_hubs_in_a_row():
    with (
        serve(workers=1) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        session = client.open(seed=0)
        for count in range(1, 10):
            os.kill(runtime._hub_pid, signal.SIGKILL)
            assert total(session) == count


def test_a_server_whose_hub_cannot_start_again_counts_as_dead():
    with serve(workers=0, lease_s=1) as runtime:
        runtime._hub_process._config = replace(runtime._hub_process._config, keys="no such folder")
        os.kill(runtime._hub_pid, signal.SIGKILL)
        with pytest.raises(tempoact.Error, match="the hub has died"):
            watch(runtime)


STUCK = """
import pathlib, time
from tempoact.actors.policies.builtin import Latency

class Stuck(Latency):  # a policy places sessions on the hub's loop
    def place(self, loads):
        if (path := pathlib.Path(__file__).with_name("stick")).exists():
            path.unlink()
            time.sleep(1000)
        return super().place(loads)
"""


def test_a_stopped_or_stuck_hub_is_replaced_and_loses_nothing(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    with (
        serve(workers=1, policy=f"{tmp_path}/stuck.py:Stuck") as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        session, hub = client.open(seed=0), runtime._hub_pid
        os.kill(hub, signal.SIGSTOP)
        assert total(session) == 1 and not is_running(hub)
        (tmp_path / "stick").touch()
        hub = runtime._hub_pid
        with pytest.raises(tempoact.Error, match="the hub restarted"):
            client.open()
        assert total(session) == 2 and not is_running(hub)


def test_serve_returns_once_min_workers_are_ready():
    class LateSecond(Adder):
        loads = itertools.count()

        def load(self, device):
            time.sleep(0.5 * next(self.loads))

    with (
        tempoact.serve(model=LateSecond, workers=1, min_workers=2, max_workers=2) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        assert [each["state"] for each in workers(client).values()] == ["ready", "ready"]
