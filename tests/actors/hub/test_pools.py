"""Several models on one hub, and an upgrade, with real workers that join it."""

import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest
from durable_support import counter, open_account, refused, run_command, running, workers
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.cli import main
from tempoact.config import load_config, parse_assignment

VERSIONED = "supervised_models:Versioned"
MODELS = {
    "world": {"model": VERSIONED, "model_options": {"weights": "earth"}},
    "café": {"model": VERSIONED, "model_options": {"weights": "mocha"}},
    "arm": {"model": VERSIONED, "model_options": {"weights": "v1"}, "workers": 0},
}


@pytest.fixture(scope="module")
def runtime():
    with tempoact.serve(models=MODELS, metrics_bind="127.0.0.1:0") as runtime:
        yield runtime


@pytest.fixture
def client(runtime):
    with tempoact.connect(runtime.address, timeout=PATIENCE_S) as client:
        yield client


def joining(runtime, weights, *flags):
    options = ("--pool", "arm", "--id", weights, "--set", f"model_options.weights={weights}")
    return ("worker", "--join", runtime.address, *options, *flags)


@contextmanager
def joined(runtime, client, weights, *flags):
    with running(*joining(runtime, weights, "--grace", 3600, *flags)) as process:
        wait_for(lambda: workers(client).get(weights, {}).get("state") == "ready")
        try:
            yield process
        finally:
            process.kill()


def weights_of(session):
    chunk = session.step({"add": 1})
    [weights] = {*chunk.data["weights"], chunk.version, session.version}
    return weights


def test_a_client_names_its_model_or_gets_the_first(client):
    sessions = [client.open(), client.open(model="cafe\u0301")]
    assert [(each.model, weights_of(each)) for each in sessions] == [
        ("world", "earth"),
        ("café", "mocha"),
    ]
    assert sessions[1].fork().model == "café"


@pytest.mark.parametrize("call", ["open", "control", "describe"])
def test_an_unknown_name_gets_the_known_ones(client, call):
    with refused("unknown_model", "no model 'leg'; there are: world, café, arm"):
        getattr(client, call)(model="leg")


@pytest.mark.parametrize("flags", [[], ["--pool", "leg"]])
def test_a_worker_must_name_one_of_the_pools(runtime, flags):
    done = run_command("worker", "--join", runtime.address, *flags)
    assert done.returncode == 1 and "world, café, arm" in done.stderr


def test_a_refusal_is_json_if_the_log_is(runtime):
    done = run_command("worker", "--join", runtime.address, "--pool", "leg", "--log-format", "json")
    [row] = map(json.loads, done.stderr.splitlines())
    assert row["level"] == "error" and "no model 'leg'" in row["message"]


def test_a_worker_of_another_release_is_refused_by_name(runtime):
    script = """if True:
        import sys
        from tempoact.actors.messages import cluster
        cluster.RELEASE = "9.1.0"
        from tempoact.cli import main
        sys.stderr = sys.stdout
        sys.exit(main(sys.argv[1:]))
    """
    with running(*joining(runtime, "v1"), program=[sys.executable, "-c", script]) as process:
        assert re.search(r"runs tempoact 9\.1\.0, .* the hub's \d+\.\d+", process.stdout.read())
        assert process.wait(PATIENCE_S) == 1


@pytest.mark.parametrize("compact", [False, True])
def test_a_save_finds_its_pool_and_enters_no_other(client, tmp_path, compact):
    session, path = client.open(model="café"), tmp_path / "save"
    weights_of(session)
    session.save(path, compact=compact)
    assert weights_of(client.restore(path)) == "mocha"
    with refused("bad_snapshot", "another model"):
        client.restore(path, model="world")


def test_an_upgrade(runtime, client, tmp_path, capsys):
    bystander, saves = open_account(client), {False: tmp_path / "full", True: tmp_path / "compact"}
    with joined(runtime, client, "v1") as old:
        stayer, mover = open_account(client, model="arm"), client.open(model="arm", reopen=True)
        stayer.step(3)
        for compact, path in saves.items():
            stayer.session.save(path, compact=compact)
        stray = run_command(*joining(runtime, "v2"))
        assert stray.returncode == 1 and re.search("runs v2.*serves v1.*--upgrade", stray.stderr)

        with joined(runtime, client, "v2", "--upgrade"):
            assert [weights_of(client.open(model="arm")), weights_of(mover)] == ["v2", "v1"]
            for copy in (stayer.session.fork(), *map(client.restore, saves.values())):
                with copy:
                    assert weights_of(copy) == "v1"
            assert main(["status", runtime.address]) == 0
            assert re.search(r"arm +v1 +False +1 +2\n *arm +v2 +True", capsys.readouterr().out)
            with build_opener(ProxyHandler({})).open(
                runtime.addresses["metrics"] + "/metrics"
            ) as page:
                assert b'tempoact_model_sessions{model="arm",version="v1"} 2.0' in page.read()

            old.terminate()
            wait_for(lambda: mover.version == "v2")
            chunk = mover.step({"add": 7})
            assert (chunk.index, chunk.reset, chunk.data["total"][0]) == (1, "reopen", 7)
            assert stayer.step(3).version == "v1" and old.poll() is None
            stayer.session.close()
            assert old.wait(PATIENCE_S) == 0
            wait_for(lambda: len(client.status()["models"]["arm"]["versions"]) == 1)
            for path in saves.values():
                with refused("bad_snapshot", "another model"):
                    client.restore(path, model="arm")
    assert bystander.step().reset is None
    assert (counter(client, "reopens"), counter(client, "recoveries")) == (1, 0)


def test_a_drain_that_waits_for_a_session_ends_with_its_hub():
    with tempoact.serve(models={"arm": MODELS["arm"]}, isolation="process", lease_s=2) as runtime:
        client = tempoact.connect(runtime.address, timeout=PATIENCE_S)
        with client, joined(runtime, client, "v1"):
            weights_of(client.open())
            with (
                joined(runtime, client, "v2", "--upgrade"),
                running("drain", "v1", "--address", runtime.address) as drain,
            ):
                wait_for(lambda: workers(client)["v1"]["state"] == "draining")
                os.kill(runtime._hub_pid, signal.SIGKILL)
                assert drain.wait(PATIENCE_S) == 1


def test_a_pool_has_the_top_levels_keys_unless_it_sets_its_own(tmp_path):
    file = tmp_path / "two.toml"
    file.write_text('max_batch = 3\n[models.a]\nmodel = "a:A"\n[models.b]\nmodel = "b:B"\n')
    pools = load_config(file, parse_assignment("models.b.max_batch=5")).pools()
    assert [(each.model, each.max_batch) for each in pools.values()] == [("a:A", 3), ("b:B", 5)]


def test_a_worker_reads_its_own_pools_table_and_misses_none_silently(tmp_path):
    file, hubs = tmp_path / "worker.toml", {"model": "a:A", "model_options": {"weights": "v1"}}
    file.write_text('[models.arm]\nmodel_options = { weights = "v2" }\n')
    config = load_config(file, parse_assignment("models.arm.max_batch=5"), hubs, pool="arm")
    assert (config.model_options, config.max_batch) == ({"weights": "v2"}, 5)
    with refused("bad_config", "worker.toml: no model 'leg'; there are: arm"):
        load_config(file, {}, hubs, pool="leg")
    with refused("bad_config", "--set: no model 'leg'; there are: arm"):
        load_config(None, parse_assignment("models.arm.max_batch=5"), hubs, pool="leg")


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"models": MODELS, "model": "a:A"}, "'model' goes in their tables"),
        ({"models": {"a": {}}}, "models.a: 'model' is missing"),
        ({"models": {"a": {"model": "a:A", "lease_s": 3}}}, "'lease_s' is for the whole hub"),
        ({"models": {"a": {"model": "a:A", "wrkers": 3}}}, "models.a.*did you mean 'workers'"),
        ({"models": {"a\n": {"model": "a:A"}}}, "printable characters"),
        ({"models": {"a": "a:A"}}, "must be a table"),
    ],
)
def test_a_bad_table_is_named(config, why):
    with refused("bad_config", why):
        tempoact.serve(**config)
