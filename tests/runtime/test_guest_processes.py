"""The runtime among other people's processes: forks, children, scripts, kills and limits."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from support import PATIENCE_S, hub_of, is_running, wait_for

import tempoact

TESTS = Path(__file__).parents[1]
ISOLATIONS = ["thread", "process"]


@contextmanager
def python(*arguments, **options):
    path = os.pathsep.join([os.environ.get("PYTHONPATH", str(TESTS)), str(TESTS)])
    options["env"] = os.environ | {"PYTHONPATH": path} | options.get("env", {})
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(*arguments, **options):
    with python(*arguments, stderr=subprocess.PIPE, **options) as process:
        output, errors = process.communicate(timeout=3 * PATIENCE_S)
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return output.splitlines()


FORKS = """
import faulthandler, os, sys, warnings
import numpy as np, tempoact
warnings.simplefilter("ignore", DeprecationWarning)  # of fork, where there are threads

def in_child(work):
    if not (pid := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        work()
        sys.exit()  # through the with block and atexit, neither of which may touch the parent's
    assert os.waitpid(pid, 0)[1] == 0

def use_inherited():
    for call in (client.open, client.status, session.fork, loop.reset, lambda: loop.tick({}),
                 lambda: session.step({"add": 1}), lambda: next(session.frames())):
        try:
            call()
        except tempoact.Error as error:
            print(error.code, "forked child" in error.message, flush=True)
    session.close(), loop.close(), client.close()

def connect_again():
    with tempoact.connect(runtime.address) as own:
        chunk = own.open(seed=5).step({"add": 1, "image": np.zeros(10**6)})
    print(chunk.data["values"][0], kept.data["pixels"].min(), flush=True)

with tempoact.serve(model="support:Adder", isolation=sys.argv[1]) as runtime:
    with tempoact.connect(runtime.address) as client:
        session, loop = client.open(), client.control()
        kept = session.step({"add": 1, "output": {"pixels": np.full((1, 5 * 10**6), 7)}})
        in_child(use_inherited)
        in_child(connect_again)
        print(session.step({"add": 1}).data["values"][0])
"""


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_forked_child_is_refused_the_parents_client_and_can_make_its_own(isolation):
    assert output_of("-c", FORKS, isolation) == ["closed True"] * 7 + ["6 7", "2"]


RESTLESS = """
import faulthandler, multiprocessing, os, signal, time, warnings
import tempoact
from support import PATIENCE_S, wait_for
warnings.simplefilter("ignore", DeprecationWarning)
faulthandler.dump_traceback_later(2.5 * PATIENCE_S, exit=True)

def outlast(parent):  # as a data loader's processes do
    while os.getppid() == parent:
        time.sleep(0.1)

with tempoact.serve(model="./mine.py:Adder", store="names", isolation="process") as runtime:
    with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
        with client.open(name="ann") as session:
            worker = session.step({"add": 1}).data["pid"]
    forking = multiprocessing.get_context("fork")
    forking.Process(target=outlast, args=[os.getpid()], daemon=True).start()
    os.chdir("elsewhere")
    os.kill(worker, signal.SIGKILL), os.kill(hub := runtime._hub_pid, signal.SIGKILL)
    wait_for(lambda: runtime._hub_pid != hub)
    with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
        print(client.open(name="ann").step({"add": 1}).data["values"][0])
print("closed")
"""


def test_a_server_restarts_and_closes_after_its_program_has_forked_and_changed_folder(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "mine.py").write_text("from support import Adder")
    (tmp_path / "json.py").write_text("raise SystemExit('it hides the standard one')")
    (script := tmp_path / "elsewhere/script.py").write_text(RESTLESS)
    assert output_of(script, cwd=tmp_path) == ["2", "closed"]


PARENT = """
import multiprocessing, os, signal, subprocess, time, warnings
import tempoact
warnings.simplefilter("ignore", DeprecationWarning)
forking = multiprocessing.get_context("fork")

class Parent(tempoact.Model):
    def open(self, init, seed):
        return {}

    def step(self, states, inputs):
        statuses = set()
        for _ in range(20):  # the signal comes while the child is still starting
            child = forking.Process(target=time.sleep, args=[60])
            child.start(), child.terminate(), child.join(5)
            statuses.add(child.exitcode)
            child.kill()
        (forked := forking.Process(target=time.sleep, args=[60])).start()
        deaf = ["sh", "-c", "trap '' TERM; sleep 60 & echo $!; wait"]
        self.shell = subprocess.Popen(deaf, stdout=subprocess.PIPE)
        pids = [forked.pid, self.shell.pid, int(self.shell.stdout.readline())]
        return [({}, {"statuses": list(statuses), "children": pids, "worker": os.getpid()})]
"""


@pytest.mark.parametrize(
    ("way", "victims", "number"),
    [
        ("process", "server", signal.SIGTERM),
        ("process", "worker", signal.SIGKILL),
        ("process", "server", signal.SIGKILL),
        ("process", "server hub", signal.SIGKILL),
        ("thread", "server", signal.SIGTERM),
        ("joined", "worker", signal.SIGTERM),
    ],
)
def test_a_models_children_obey_sigterm_and_nothing_is_left_behind(tmp_path, way, victims, number):
    (tmp_path / "parent.py").write_text(PARENT)
    (temporary := tmp_path / "tmp").mkdir()
    address = f"ipc://{tmp_path}/hub"
    options = ["--workers", 0] if way == "joined" else ["--set", f"isolation={way}"]
    with ExitStack() as cleanup:
        command = ["-m", "tempoact", "serve", "--model", "parent:Parent", "--bind", address]
        server = cleanup.enter_context(
            python(*command, *options, cwd=tmp_path, env={"TMPDIR": str(temporary)})
        )
        if way == "joined":
            cleanup.enter_context(
                python("-m", "tempoact", "worker", "--join", address, cwd=tmp_path)
            )
        with tempoact.connect(address) as client:
            report = client.open().step({}).data
        assert report["statuses"] == [-signal.SIGTERM]
        assert all(map(is_running, report["children"]))
        pids = {"server": server.pid, "worker": report["worker"]}
        if "hub" in victims:
            pids["hub"] = hub_of(server.pid)
            os.kill(pids["hub"], signal.SIGSTOP)  # so that it cannot tidy up after the server
        for victim in victims.split():
            os.kill(pids[victim], number)
        wait_for(lambda: not any(map(is_running, report["children"])))
        server.terminate()
        wait_for(lambda: not any(temporary.iterdir()))


SCRIPT = """
import argparse, signal, threading
import tempoact
{more}
parser = argparse.ArgumentParser()
parser.add_argument("--gain", type=int, required=True)
gain = parser.parse_args().gain
signal.signal(signal.SIGTERM, lambda *_: None)
signal.signal(signal.SIGINT, lambda *_: None)
settings = threading.local()  # as torch's grad mode is
settings.gain = gain

class Scaled(tempoact.Model):
    def load(self, device):
        signal.signal(signal.SIGUSR2, print)

    def open(self, init, seed):
        return dict()

    def step(self, states, inputs):
        return [(states[0], dict(value=settings.gain * inputs[0]))]

    def close(self, state):
        print("closed", flush=True)

with tempoact.serve(model=Scaled, isolation="process") as runtime:
    session = tempoact.connect(runtime.address).open()
    print(session.step(2).data["value"], flush=True)
"""


def test_a_script_may_do_main_thread_work_before_it_serves(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.replace("{more}", ""))
    assert output_of("script.py", "--gain", 7, cwd=tmp_path) == ["14", "closed"]


def test_a_script_may_be_a_module_of_a_package(tmp_path):
    (package := tmp_path / "robot").mkdir()
    (package / "parts.py").touch()
    (package / "script.py").write_text(SCRIPT.replace("{more}", "from . import parts"))
    assert output_of("-m", "robot.script", "--gain", 7, cwd=tmp_path) == ["14", "closed"]


SPAWNING = """
import multiprocessing, sys
import tempoact

def square(x):
    return x * x

class Pooled(tempoact.Model):
    def open(self, init, seed):
        return dict()

    def step(self, states, inputs):
        with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
            return [(states[0], dict(value=pool.apply(square, inputs)))]

if __name__ == "__main__":
    with tempoact.serve(model=Pooled, isolation="process") as runtime:
        print(tempoact.connect(runtime.address).open().step(7).data["value"])
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_models_new_interpreters_find_the_functions_of_its_script(tmp_path, method):
    (tmp_path / "my-script.py").write_text(SPAWNING)
    assert output_of("my-script.py", method, cwd=tmp_path) == ["49"]


SCARCE = """
import os, resource, sys
import numpy as np, tempoact
tempoact.connect, tempoact.serve

def leave_free(count):
    held = []
    try:
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        for _ in range(count):
            os.close(held.pop())
    return held

def outcomes(make, stride):
    seen = set()
    for free in range(0, 100, stride):
        held = leave_free(free)
        try:
            make().close()
            seen.add("works")
        except tempoact.Error as error:
            seen.add("refused" if "ulimit -n" in error.message else str(error))
        for each in held:
            os.close(each)
        if "works" in seen:
            return sorted(seen)

def serve():
    return tempoact.serve(model="support:Adder", isolation=sys.argv[1])

resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with serve() as runtime, tempoact.connect(runtime.address) as client:
    session, held = client.open(), leave_free(0)
    print(session.step({"add": 1, "image": np.zeros(10**6)}).data["values"][0])
    for each in held:
        os.close(each)
    by_tcp = runtime.address.replace("127.0.0.1", "localhost")
    print(*outcomes(lambda: tempoact.connect(by_tcp), 1))
print(*outcomes(serve, 1 if sys.argv[1] == "thread" else 3))
"""


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_running_out_of_descriptors_is_a_clear_error_and_harms_no_session(isolation):
    assert output_of("-c", SCARCE, isolation) == ["1", "refused works", "refused works"]


LIMITED = """
import resource, sys
from tempoact.cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 56))
main(["serve", "--model", "support:Adder", "--bind", sys.argv[1]])
"""


def test_a_hub_that_is_short_of_descriptors_turns_clients_away_and_still_recovers(tmp_path):
    address = f"ipc://{tmp_path}/hub"  # on which ZeroMQ aborts if it cannot accept
    with python("-c", LIMITED, address) as server, ExitStack() as clients:
        client = clients.enter_context(tempoact.connect(address))
        session = client.open()
        worker = session.step({"add": 1}).data["pid"]
        with pytest.raises(tempoact.Error, match="ulimit -n") as caught:
            for _ in range(56):
                clients.enter_context(tempoact.connect(address))
        assert caught.value.code == "at_capacity"
        assert psutil.Process(worker).ppid() == server.pid
        os.kill(worker, signal.SIGKILL)
        assert session.step({"add": 1}).data["values"][0] == 2
