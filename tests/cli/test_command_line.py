import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml
from support import Adder, hub_of, is_running, wait_for, wait_until_told_of_loading

import tempoact
from tempoact.cli import main
from tempoact.cli.operating import _new_worker_id
from tempoact.logs import DISPATCH_LOG, read_log

TESTS = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("tempoact"))


def run(*arguments):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], cwd=TESTS, capture_output=True, text=True
    )


@contextmanager
def server(*arguments):
    command = [COMMAND, "serve", "--bind", "tcp://127.0.0.1:*", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=TESTS, text=True, **pipes) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_the_server(number):
    arguments = ("--model", "support:Adder", "--workers", "2", "--log-level", "warning")
    with server(*arguments) as (process, address):
        assert process.stdout.readline().startswith("ready")
        workers = [w["pid"] for w in json.loads(run("status", address, "--json").stdout)["workers"]]
        children = [*workers, hub_of(process.pid)]
        assert all(map(is_running, children))
        process.send_signal(number)
        wait_for(lambda: not any(map(is_running, children)))
        if number != signal.SIGKILL:
            assert (process.wait(), process.stderr.read()) == (0, "")


def test_a_killed_server_takes_even_a_stopped_worker_and_hub_along():
    with server("--model", "support:Adder") as (process, address):
        process.stdout.readline()
        with tempoact.connect(address) as client:
            children = [client.status()["workers"][0]["pid"], hub_of(process.pid)]
        for child in children:
            os.kill(child, signal.SIGSTOP)
        process.kill()
        wait_for(lambda: not any(map(is_running, children)))


def is_hub(process):
    with suppress(psutil.Error):  # it has just ended
        return "tempoact-hub" in process.cmdline()
    return False


def test_a_pause_of_the_whole_server_is_no_hang_and_its_end_in_a_restart_is_quiet():
    arguments = ("--model", "support:Adder", "--workers", "0", "--set", "lease_s=4")
    with server(*arguments, "--log-level", "error") as (process, address):
        hub = hub_of(process.pid)
        for pid in (process.pid, hub):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2.5)  # longer than the hub may be silent
        for pid in (process.pid, hub):
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.3)
        with tempoact.connect(address):
            assert hub_of(process.pid) == hub
        os.kill(hub, signal.SIGKILL)
        assert "restarting the hub" in process.stderr.readline()
        children = psutil.Process(process.pid).children
        wait_for(lambda: any(x.pid != hub and is_hub(x) for x in children()))
        process.kill()
        assert process.stderr.read() == ""


def test_a_server_that_is_loading_says_so(tmp_path):
    gate = tmp_path / "gate"
    arguments = ("--model", "support:SlowToLoad", "--set", f"model_options.gate={gate}")
    with server(*arguments) as (process, address), tempoact.connect(address) as client:
        assert "is loading" in run("status", address).stdout
        wait_until_told_of_loading(client)
        gate.touch()
        process.stdout.readline()
        session = client.open()
        assert session.id in run("status", address).stdout


def test_an_absent_server_is_an_error_at_the_timeout(tmp_path):
    result = run("status", f"ipc://{tmp_path}/nobody", "--timeout", 0.2)
    assert result.returncode == 1
    assert "within 0.2 s" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_dead_server_ends_even_calls_without_a_timeout():
    with server("--model", "support:Adder", "--set", "lease_s=2") as (process, address):
        process.stdout.readline()
        with tempoact.connect(address) as client:
            session = client.open()
            hub = hub_of(process.pid)
            process.send_signal(signal.SIGSTOP)  # so that it starts no other hub
            os.kill(hub, signal.SIGKILL)
            process.kill()
            with pytest.raises(tempoact.Error) as caught:
                next(session.frames())
    assert (caught.value.code, session.close_reason) == ("disconnected", "lost")


@pytest.mark.parametrize("model", ['"counter:Counter"', "Counter"])
def test_a_script_needs_no_main_guard(tmp_path, model):
    script = (TESTS.parent / "examples/counter.py").read_text()
    (tmp_path / "counter.py").write_text(script.replace('"counter:Counter"', model))
    output = subprocess.check_output([sys.executable, "counter.py"], cwd=tmp_path, text=True)
    assert output.splitlines() == ["chunk 0 on w0: 8", "chunk 2 on w1: 12"]


def test_the_demo_prints_what_each_session_got(tmp_path):
    result = run("demo", "--sessions", 3, "--seconds", 1, "--picture", tmp_path / "demo.gif")
    rows = [line.split() for line in result.stdout.splitlines() if line[:1].isdigit()]
    assert [row[0] for row in rows] == ["0", "1", "2"]
    assert all(int(row[2]) > 0 for row in rows)
    assert (tmp_path / "demo.gif").read_bytes().startswith(b"GIF89a")


def test_a_real_run_of_always_active_sessions_forms_batches(tmp_path):
    trace = TESTS.parent / "bench/traces/all-active-16.csv"
    result = run(
        "bench", trace, "--config", "demo", "--clock", "real", "--until", 6, "--out", tmp_path
    )
    assert result.returncode == 0, result.stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["clock"], summary["admitted"], summary["rejected"]) == ("real", 16, 0)
    assert max(map(int, summary["batch_sizes"])) >= 2
    _, calls = read_log(tmp_path / "dispatch.jsonl", DISPATCH_LOG)
    assert {call["worker"] for call in calls} == {"w0", "w1"}
    assert all(call["start"] >= 0 for call in calls)
    assert "stall ratio" in run("report", tmp_path).stdout


def test_a_profile_is_measured_then_simulated_and_served_but_only_for_its_model(tmp_path):
    path, trace = tmp_path / "profile.json", TESTS.parent / "bench/traces/short-peak8.csv"
    assert run("profile", "--model", "support:Measurable", "--out", path).returncode == 0
    profile = json.loads(path.read_text())
    assert (len(profile["batch_s"]), profile["state_bytes"]) == (8, 8)
    assert profile["handoff_s"] > 0
    assert (profile["handoff_path"], profile["redo_share"]) == ("pieces", None)
    planned = run("plan", trace, "--model", "support:Measurable", "--profile", path, "--until", 3)
    assert planned.stdout.splitlines()[-1].startswith("1 workers")
    with tempoact.serve(model="support:Measurable", profile=path):
        pass
    with pytest.raises(tempoact.Error, match="measured on the model 'Measurable'"):
        tempoact.serve(model="support:Adder", profile=path)


def test_status_shows_every_workers_fast_paths_in_one_table(capsys):
    class Tuned(Adder):
        def load(self, device):
            self.fast_paths = {"linear": "fp8"}

    with tempoact.serve(model=Tuned, workers=2) as runtime:
        assert main(["status", runtime.address]) == 0
    assert capsys.readouterr().out.endswith("\nid  linear\nw0  fp8\nw1  fp8\n")


def test_a_clients_command_imports_no_server(tmp_path):
    script = "import sys; from tempoact.cli import main; main(); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-P", "-c", script, "keygen", tmp_path])
    assert b"tempoact.cli.asking" in printed and b"tempoact.actors.hub" not in printed


def test_the_command_the_package_and_the_chart_have_one_version():
    chart = yaml.safe_load((TESTS.parent / "deploy/helm/tempoact/Chart.yaml").read_text())
    assert run("--version").stdout.strip() == tempoact.__version__ == chart["version"]


@pytest.mark.parametrize("host", ["play-" * 12 + "x2k", "gpu.example.org", "Zoë's laptop", ""])
def test_workers_with_one_host_name_and_one_process_id_get_valid_ids_that_differ(monkeypatch, host):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    first, second = _new_worker_id(), _new_worker_id()
    assert first != second
    assert re.fullmatch(r"\w[\w.-]{0,63}", first, re.ASCII)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = run("keygen", tmp_path, "--role=client", "--name=zoë")
    assert (done.returncode, done.stdout) == (0, f"client: {tmp_path}/zo\\xeb.key\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve first.toml --config second.toml", "not both first.toml and second.toml"),
        ("check first:Model --model second:Model", "not both first:Model and second:Model"),
        ("sessions ipc://nobody --timeout 0.1 --owner ann", "--owner needs --delete"),
        ("serve --set workers=2", "say what to serve"),
        ("serve --set model=support:Adder --set workers=-1", "'workers'"),
        ("serve --set models.a.model=support:Adder --set workers=-1", "'workers'"),
    ],
)
def test_no_argument_is_silently_ignored(line, cause, capsys):
    assert main(line.split()) == 1
    assert cause in capsys.readouterr().err


def test_a_command_works_in_a_folder_that_has_been_removed(tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert main(["keygen", str(tmp_path)]) == 0
