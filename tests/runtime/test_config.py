import dataclasses
import queue
import re
from pathlib import Path

import pytest
from support import PATIENCE_S

import tempoact
from tempoact.config import Config, load_config, parse_assignment
from tempoact.runtime.launchers import ProcessLauncher, ThreadLauncher
from tempoact.runtime.worker import Seat
from tempoact.transport.curve import Keys, read_keys
from tempoact.transport.sockets import Context


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_bacth = 2", "'max_bacth' is not a known key; did you mean 'max_batch'"),
        ('workers = "two"', "'workers' must be a whole number"),
        ("workers = true", "'workers' must be a whole number"),
        ("max_batch = 0", "'max_batch' must be positive"),
        ("lease_s = nan", "'lease_s' must be a finite number"),
        ('isolation = "vm"', "'isolation' must be one of thread, process"),
        ('policy = "fast"', "'policy' must be one of latency, throughput"),
        ('device = "tpu"', "'device' must be cpu"),
        ("workers = 3\nmax_workers = 2", "'workers' must not exceed max_workers"),
        ("workers = ", "line 2"),
    ],
)
def test_a_bad_config_names_the_key(tmp_path, text, named):
    path = tmp_path / "server.toml"
    path.write_text(f'model = "a:B"\n{text}\n')
    with pytest.raises(tempoact.Error, match=named) as caught:
        tempoact.serve(path)
    assert caught.value.code == "bad_config"


@pytest.mark.parametrize(
    ("arguments", "code", "named"),
    [
        ({}, "bad_config", "'model' is missing"),
        ({"config": "dmeo"}, "bad_config", "neither a file nor a built-in"),
        ({"model": "nowhere:Model"}, "bad_config", "no module named 'nowhere'"),
        ({"model": "support:Nothing", "isolation": "process"}, "bad_config", "Nothing"),
        ({"model": "support:Unloadable"}, "start_failed", "the weights are missing"),
        ({"model": "support:Unloadable", "isolation": "process"}, "start_failed", "weights"),
        ({"model": "support:Adder", "bind": "nonsense"}, "bad_config", "loopback"),
        ({"config": "h100-published"}, "bad_profile", "measured on the device"),
    ],
)
def test_a_server_that_cannot_start_says_why(arguments, code, named):
    with pytest.raises(tempoact.Error, match=named) as caught:
        tempoact.serve(**arguments)
    assert caught.value.code == code


@pytest.mark.parametrize(
    "make_launcher", [ProcessLauncher, lambda *common: ThreadLauncher(*common, Context(), None)]
)
def test_a_workers_exit_says_why_even_if_no_message_got_through(tmp_path, make_launcher):
    exits = queue.SimpleQueue()
    launcher = make_launcher(Config(model="nowhere:Model"), exits.put)
    launcher.start(Seat("w0", f"ipc://{tmp_path}/nobody", incarnation=1))
    exited = exits.get(timeout=PATIENCE_S)
    launcher.close()
    assert exited.code == "bad_config"
    assert "no module named 'nowhere'" in exited.cause


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "server.toml"
    path.write_bytes('model = "a:B"\r\nworkers = 3\r\nprofile = "p.json"\r\n'.encode(encoding))
    assert load_config(path) == Config(model="a:B", workers=3, profile=str(tmp_path / "p.json"))


def test_overrides_merge_into_tables_and_a_new_model_drops_the_old_options():
    options = load_config("demo", parse_assignment("model_options.height=128")).model_options
    assert options == load_config("demo").model_options | {"height": 128}
    assert load_config("demo", parse_assignment("model=a:B")).model_options == {}


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    listed = set(re.findall(r"^\| `(\w+)`", manual, re.MULTILINE))
    assert listed >= {field.name for field in dataclasses.fields(Config)}


def test_a_version_1_key_file_opens():
    keys = read_keys(Path(__file__).parents[1] / "fixtures/key-v1.json")
    assert keys == Keys(public="p" * 40, secret="s" * 40, hub="h" * 40)
