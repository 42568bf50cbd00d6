import json
import math
import queue
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from support import PATIENCE_S

import tempoact
from tempoact.bridges.web.access import Options as WebOptions
from tempoact.config import Config, load_config, parse_assignment
from tempoact.kernels.profile import read_profile
from tempoact.runtime.launchers import ProcessLauncher, ThreadLauncher
from tempoact.runtime.worker import WorkerSpec
from tempoact.transport.curve import Keys, read_keys
from tempoact.transport.sockets import Context
from tempoact.validation import parse_table


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_bacth = 2", "'max_bacth' is not a known key; did you mean 'max_batch'"),
        ('workers = "two"', "'workers' must be a whole number"),
        ("workers = true", "'workers' must be a whole number"),
        ("max_batch = 0", "'max_batch' must be positive"),
        ("max_batch = 257", "'max_batch' must be at most 256"),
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
    launcher.start(WorkerSpec("w0", f"ipc://{tmp_path}/nobody", incarnation=1))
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


def test_a_version_1_key_file_opens():
    keys = read_keys(Path(__file__).parent / "fixtures/key-v1.json")
    assert keys == Keys(public="p" * 40, secret="s" * 40, hub="h" * 40)


def test_whole_numbers_may_be_written_as_floats(tmp_path):
    path = tmp_path / "server.toml"
    path.write_text('model = "a:B"\nworkers = 2.0\nslots = 3.0\n[web]\nmax_connections = 4.0\n')
    config = load_config(path, parse_assignment("journal_bytes=64e6"))
    web = parse_table(WebOptions, config.web, "[web]")
    counts = (config.workers, config.slots, config.journal_bytes, web.max_connections)
    assert repr(counts) == "(2, 3, 64000000, 4)"


@pytest.mark.parametrize("number", ["2.5", "inf", "nan", "1e300"])
def test_other_floats_are_no_whole_numbers(number):
    with pytest.raises(tempoact.Error, match="'workers' must be a whole number"):
        load_config("demo", parse_assignment(f"workers={number}"))


def test_paths_and_numpy_numbers_may_stand_anywhere():
    def config(path, number, table, sequence):
        return load_config(
            "demo",
            {
                "workers": number(3),
                "dispatch_log": path("calls.jsonl"),
                "model_options": table({"weights": path("world"), "height": number(96)}),
                "openpi": table({"init": {"scenes": sequence([table({"file": path("a")})])}}),
            },
        )

    assert repr(config(Path, np.int64, MappingProxyType, tuple)) == repr(
        config(str, int, dict, list)
    )


class Reporting(tempoact.Model):
    def __init__(self, files):
        self.example_init = {"kind": type(files["maps"][0]).__name__, "files": files}

    open = step = print


@pytest.mark.parametrize(("isolation", "kind"), [("thread", "PosixPath"), ("process", "str")])
def test_a_path_reaches_a_users_model_as_it_is_unless_it_must_travel(isolation, kind):
    options = {"files": {"maps": [Path("/maps/one")]}}
    with (
        tempoact.serve(model=Reporting, model_options=options, isolation=isolation) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        described = client.describe()["example_init"]
    assert described == {"kind": kind, "files": {"maps": ["/maps/one"]}}


@pytest.mark.parametrize(
    ("weights", "folders", "expected"),
    [
        ("runs/world", ["site/runs/world"], "site/runs/world"),
        ("runs/world", ["site/runs/world", "runs/world"], "runs/world"),
        ("owner/name", [], "owner/name"),
        ("random", ["site/random"], "random"),
    ],
)
def test_weights_are_found_beside_their_config(tmp_path, monkeypatch, weights, folders, expected):
    monkeypatch.chdir(tmp_path)
    for folder in ["site", *folders]:
        Path(folder).mkdir(parents=True)
    Path("site/a.toml").write_text(f'model = "abot-world"\nmodel_options.weights = "{weights}"')
    assert load_config("site/a.toml").model_options == {"weights": expected}


PROFILE = Path(__file__).parent / "fixtures/profile-v1.json"


def test_a_profile_from_a_data_frame_reads_the_same(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(json.loads(PROFILE.read_text(), parse_int=float)))
    profile = read_profile(path)
    assert profile == read_profile(PROFILE)
    assert {type(x) for x in (profile.chunk_items, profile.state_bytes, profile.free_bytes)} == {
        int
    }


@pytest.mark.parametrize("count", [12.5, 0.0, True, "12"])
def test_a_profiles_count_must_be_a_count(tmp_path, count):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(json.loads(PROFILE.read_text()) | {"chunk_items": count}))
    with pytest.raises(tempoact.Error, match=f"'chunk_items' .* {count!r}"):
        read_profile(path)


@pytest.mark.parametrize("value", [b"bytes", {1: "a number as a key"}, {"a", "set"}, math.nan])
def test_options_that_another_process_would_get_changed_are_refused(value):
    with pytest.raises(tempoact.Error, match="must be plain data"):
        tempoact.serve(model="support:Adder", isolation="process", model_options={"x": value})
