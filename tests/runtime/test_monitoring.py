"""A live server's metrics, probes and dispatch log, and the shipped files in a real Prometheus."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import require, succeeds, wait_for

import tempoact
from tempoact.config import BUILTIN_FOLDER
from tempoact.logs import DISPATCH_LOG, read_log
from tempoact.runtime.probes import ProbeServer

SHIPPED = BUILTIN_FOLDER / "monitoring"
MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"
ANY_PORT = "127.0.0.1:0"
PATIENCE_S = 60


class Puppet(tempoact.Model):
    """Is late, fails or falls back when its input says so. Loads while `gate` does not exist."""

    rate = 40
    chunk_items = 4

    def __init__(self, gate=None):
        self.gate = gate
        self.graphs = SimpleNamespace(mode="graph", fallbacks=0)

    def load(self, device):
        wait_for(lambda: not (self.gate and Path(self.gate).exists()))

    def open(self, init, seed):
        return {"seed": np.array(seed)}

    def step(self, states, inputs):
        orders = [each.get("be") for each in inputs]
        self.graphs.mode = "graph"
        if "broken" in orders:
            raise RuntimeError("as ordered")
        if "slow" in orders:
            self.graphs.mode = "fallback"
            self.graphs.fallbacks += 1
            time.sleep(2 * self.chunk_items / self.rate)
        return [(state, {"values": np.zeros(self.chunk_items)}) for state in states]


@contextmanager
def serving(**overrides):
    with (
        tempoact.serve(**{"model": Puppet, "metrics_bind": ANY_PORT, **overrides}) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        yield runtime.addresses.get("metrics"), client


def refusal(**overrides):
    with pytest.raises(tempoact.Error) as caught, serving(**overrides):
        pass
    return caught.value


def get(url, path, timeout_s=PATIENCE_S):
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=timeout_s)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def dial(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), PATIENCE_S)


def families(url):
    return list(text_string_to_metric_families(get(url, "/metrics")[1]))


def scrape(url):
    """Each sample under its name and its label values, as in "calls_total graph ok"."""
    return {
        " ".join([name.removeprefix("tempoact_"), *labels.values()]): value
        for family in families(url)
        for name, labels, value, *_ in family.samples
    }


def expect(url, wanted):
    """Wait for these samples: workers report to the hub a moment after their chunks."""
    give_up_at = time.monotonic() + PATIENCE_S
    while True:
        samples = scrape(url)
        found = {key: samples.get(key) for key in wanted}
        if found == wanted or time.monotonic() > give_up_at:
            assert found == wanted
            return samples
        time.sleep(0.05)


def metrics_threads():
    return [each for each in threading.enumerate() if each.name == "tempoact-metrics"]


def test_counters_start_at_zero_and_belong_to_one_server():
    with serving() as (busy_url, client), serving() as (idle_url, _):
        client.open().step({})
        expect(busy_url, {"chunks_total": 1, "calls_total graph ok": 1})
        counters = {key: value for key, value in scrape(idle_url).items() if "_total" in key}
    assert set(counters.values()) == {0}
    assert {"closes_total lost", "handoffs_total aborted", "deadline_misses_total w0"} < {*counters}


def test_sessions_are_counted_from_admission_to_close():
    with serving(workers=2, max_sessions=2) as (url, client):
        streaming, resting = client.open(), client.open()
        with pytest.raises(tempoact.Error, match="at_capacity"):
            client.open()
        home = next(each for each in client.status()["sessions"] if each["id"] == resting.id)
        client.migrate(resting.id, "w1" if home["worker"] == "w0" else "w0")
        streaming.send({})
        handoffs = client.status()["counters"]["handoffs"]
        expect(url, {"sessions active": 1, "sessions idle": 1, "workers ready": 2})
        assert scrape(url)["handoffs_total committed"] >= handoffs >= 1
        assert streaming.id not in get(url, "/metrics")[1]

        streaming.close()
        expect(url, {"admissions_total admitted": 2, "admissions_total rejected": 1})
        expect(url, {"sessions active": 0, "closes_total closed": 1})


def test_stage_times_are_those_that_the_client_was_told():
    with serving() as (url, client), client.open(rate=Puppet.rate) as session:
        timings = [session.step(value).timing for value in ({}, {"be": "slow"}, {})]
        samples = expect(url, {"calls_total graph ok": 2, "calls_total fallback ok": 1})
        busy_s = client.status()["workers"][0]["busy_s"]
    assert samples["chunks_total"] == samples["batch_size_bucket 1.0"] == 3
    assert samples["stage_seconds_sum queue"] == pytest.approx(sum(t.queue_s for t in timings))
    assert samples["stage_seconds_sum compute"] == pytest.approx(sum(t.compute_s for t in timings))
    assert samples["stage_seconds_sum call"] == pytest.approx(busy_s)
    assert samples["device_busy_seconds_total w0"] == pytest.approx(busy_s)
    assert samples["device_memory_bytes w0"] > 0
    assert samples["deadline_misses_total w0"] >= samples["graph_fallbacks_total w0"] == 1


def test_a_stream_shows_its_credit_and_times_no_input_twice():
    with serving() as (url, client), client.open() as session:
        frames = session.frames(timeout=PATIENCE_S)
        inputs = 0
        while (samples := scrape(url))["action_latency_seconds_count"] < 2:
            session.send({})
            inputs += 1
            list(islice(frames, 4 * Puppet.chunk_items))
    assert samples["action_latency_seconds_count"] <= inputs
    assert samples["action_latency_seconds_count"] <= samples["credit_seconds_count"]
    assert samples["action_latency_seconds_sum"] > 0


def test_mailboxes_show_the_inputs_that_wait_for_a_stuck_model():
    release = threading.Event()

    class Stuck(Puppet):
        def step(self, states, inputs):
            release.wait(PATIENCE_S)
            return super().step(states, inputs)

    with serving(model=Stuck, max_batch=1) as (url, client):
        first, second = client.open(), client.open()
        for session in (first, first, second):
            with pytest.raises(tempoact.Error, match="timeout"):
                session.step({}, timeout=0.01)
        expect(url, {"mailbox_inputs": 3, "fullest_mailbox_inputs": 2})
        assert get(url, "/healthz")[0] == 200
        release.set()
        expect(url, {"mailbox_inputs": 0, "chunks_total": 3})


def test_a_worker_restart_shows_in_readiness_and_lowers_no_counter(tmp_path):
    gate = tmp_path / "gate"
    with serving(isolation="process", model_options={"gate": str(gate)}) as (url, client):
        session = client.open()
        session.step({"be": "slow"})
        before = expect(url, {"graph_fallbacks_total w0": 1, "calls_total fallback ok": 1})
        assert get(url, "/readyz") == (200, "ready\n")

        gate.touch()
        os.kill(client.status()["workers"][0]["pid"], signal.SIGKILL)
        during = expect(url, {"workers loading": 1, "sessions recovering": 1})
        assert (get(url, "/healthz")[0], get(url, "/readyz")[0]) == (200, 503)
        assert all(during[key] >= value for key, value in before.items() if "_total" in key)

        gate.unlink()  # the slow step is then replayed
        expect(url, {"graph_fallbacks_total w0": 2, "recoveries_total": 1})
        expect(url, {"worker_failures_total": 1, "workers ready": 1})
        assert get(url, "/readyz")[0] == 200


def test_a_drained_server_is_not_ready():
    with serving() as (url, client):
        client.drain("w0")
        assert get(url, "/readyz?verbose")[0] == 503
        assert get(url, "/")[0] == 404


def test_each_model_has_a_readiness_of_its_own():
    models = {"wörld": {"model": Puppet}, "arm": {"model": Puppet, "workers": 0}}
    with tempoact.serve(models=models, probe_bind=ANY_PORT) as runtime:
        ask = partial(get, runtime.addresses["probes"])
        assert ask("/readyz") == ask("/readyz?model=wo%CC%88rld") == (200, "ready\n")
        assert ask("/readyz?model=arm") == (503, "no worker is ready\n")
        for name in ("", "leg"):
            assert ask(f"/readyz?model={name}") == (503, "the hub has no model of that name\n")


def test_head_gets_the_status_of_get_and_no_body():
    expected = {"/healthz": 200, "/metrics": 200, "/readyz": 200, "/readyz?model=x": 503, "/": 404}
    with serving() as (url, _):
        for path, status in expected.items():
            with dial(url) as link, link.makefile("rb") as answer:
                link.sendall(f"HEAD {path} HTTP/1.0\r\n\r\n".encode())
                head, _, body = answer.read().partition(b"\r\n\r\n")
            assert (int(head.split()[1]), body) == (status, b"")


def test_health_is_not_reported_while_the_hub_is_stuck():
    turn = threading.Event()
    with closing(ProbeServer(ANY_PORT, lambda _: turn.wait())) as server:
        try:
            with pytest.raises(TimeoutError):
                get(server.url, "/healthz", timeout_s=0.2)
        finally:
            turn.set()
        assert get(server.url, "/healthz") == (200, "alive\n")


def test_connections_are_bounded_and_end_with_the_server(monkeypatch):
    monkeypatch.setattr("tempoact.runtime.probes._MOST_CONNECTIONS", 2)
    monkeypatch.setattr("tempoact.runtime.probes.ProbeHandler.timeout", None)
    with ExitStack() as cleanup:
        with serving() as (url, _):
            *silent, one_too_many = (cleanup.enter_context(dial(url)) for _ in range(3))
            assert one_too_many.recv(1) == b""
            assert len(metrics_threads()) == 1 + len(silent)
        assert not metrics_threads()
        assert [each.recv(1) for each in silent] == [b"", b""]
    with serving(metrics_bind=urlsplit(url).netloc) as (same_url, _):
        assert get(same_url, "/healthz")[0] == 200


@pytest.mark.parametrize("bind", ["", "9464", ":9464", "127.0.0.1:65536", "tcp://127.0.0.1:0"])
def test_a_malformed_address_is_refused(bind):
    error = refusal(metrics_bind=bind)
    assert (error.code, "HOST:PORT" in error.message) == ("bad_config", True)


def test_other_hosts_are_served_only_with_insecure(monkeypatch):
    monkeypatch.setattr(
        "tempoact.transport.address.is_loopback", lambda address: address != ANY_PORT
    )
    error = refusal()
    assert (error.code, "insecure_metrics" in error.message) == ("bad_config", True)
    for key in ("insecure", "insecure_metrics"):
        with serving(**{key: True}) as (url, _):
            assert get(url, "/healthz")[0] == 200
    for exposed in ({"bind": f"tcp://{ANY_PORT}"}, {"openpi": {"bind": ANY_PORT}}):
        monkeypatch.setattr(
            "tempoact.transport.address.is_loopback", lambda at: not at.endswith(ANY_PORT)
        )
        error = refusal(insecure_metrics=True, trusted_network=True, **exposed)
        assert error.message.endswith("with insecure")


def test_a_second_server_on_the_port_fails_and_leaves_the_log_alone(tmp_path):
    log = tmp_path / "dispatch.jsonl"
    with serving(dispatch_log=log) as (url, _):
        assert refusal(metrics_bind=urlsplit(url).netloc, dispatch_log=log).code == "start_failed"
    assert list(tmp_path.iterdir()) == [log]


def test_only_metrics_need_prometheus_client():
    script = """if True:
        import sys, tempoact
        sys.modules["prometheus_client"] = None
        with tempoact.serve(model="a:B", workers=0) as runtime:
            print(*runtime.addresses)
        try:
            tempoact.serve(model="a:B", workers=0, metrics_bind="127.0.0.1:0")
        except tempoact.Error as error:
            print(error.code)
    """
    output = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    assert output.split() == ["hub", "missing_extra"]


def test_the_manual_lists_every_alert_and_names_only_real_metrics():
    manual = MANUAL.read_text()
    with serving() as (url, _):
        served = set(re.findall(r"# TYPE (\w+)(?<!_created) ", get(url, "/metrics")[1]))
    assert set() < set(re.findall(r"`(tempoact_\w+)`", manual)) <= served
    alerts = re.findall(r"alert: (\w+)", (SHIPPED / "alerts.yml").read_text())
    assert re.findall(r"`(Tempoact\w+)`", manual) == alerts


def test_the_dispatch_log_can_be_read_while_the_server_runs(tmp_path):
    log = tmp_path / "logs" / "dispatch.jsonl"
    with serving(dispatch_log=log, metrics_bind=None) as (_, client), client.open() as session:
        session.step({})
        with pytest.raises(tempoact.Error, match="as ordered"):
            session.step({"be": "broken"})
        session.step({"be": "slow"})
        wait_for(lambda: len(read_log(log, DISPATCH_LOG)[1]) == 3)
    header, rows = read_log(log, DISPATCH_LOG)
    assert header["policy"] == "latency"
    assert [(row["mode"], row["outcome"], sum(row["items"])) for row in rows] == [
        ("graph", "ok", 4),
        ("graph", "error", 0),
        ("fallback", "ok", 4),
    ]
    assert all((row["worker"], row["sessions"]) == ("w0", [session.id]) for row in rows)
    assert 0 < rows[0]["start"] < rows[-1]["end"] < time.monotonic() - header["started_monotonic_s"]


def test_earlier_dispatch_logs_are_kept(tmp_path):
    log = tmp_path / "dispatch.jsonl"
    for policy in ("latency", "throughput", "latency"):
        with serving(dispatch_log=log, policy=policy):
            pass
    policies = {
        each.suffix: read_log(each, DISPATCH_LOG)[0]["policy"] for each in tmp_path.iterdir()
    }
    assert policies == {".1": "latency", ".2": "throughput", ".jsonl": "latency"}


def test_an_unwritable_dispatch_log_stops_the_start(tmp_path):
    error = refusal(dispatch_log=tmp_path)
    assert "cannot write" in error.message
    assert (error.code, str(tmp_path) in error.message) == ("bad_config", True)
    assert not metrics_threads()


# With the real Prometheus.


def program(name):
    require(succeeds(name, "--version"), f"{name}: apt-get install prometheus")
    return name


def promtool(*arguments, stdin=""):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Ask a Prometheus that scrapes a streaming server, with only the shipped target changed."""
    executable, folder = program("prometheus"), tmp_path_factory.mktemp("prometheus")
    with serving() as (url, client), ExitStack() as cleanup:
        config = (SHIPPED / "prometheus.yml").read_text()
        assert set(re.findall(r"[\w.]+:\d+", config)) == {"127.0.0.1:9464"}
        instance = urlsplit(url).netloc
        (folder / "prometheus.yml").write_text(config.replace("127.0.0.1:9464", instance))
        shutil.copy(SHIPPED / "alerts.yml", folder)
        client.open().send({})

        log = folder / "log"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        process = subprocess.Popen(
            [executable, *flags, f"--web.listen-address={ANY_PORT}"],
            cwd=folder,
            stderr=cleanup.enter_context(log.open("w")),
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        listening = wait_for(lambda: re.search(r'"Listening on".* address=(\S+)', log.read_text()))
        api = f"http://{listening[1]}"
        wait_for(lambda: get(api, "/-/ready")[0] == 200)

        def ask(endpoint, **parameters):
            status, body = get(api, f"/api/v1/{endpoint}?{urlencode(parameters)}")
            assert status == 200, f"{parameters}: {body}"
            return json.loads(body)["data"]

        wait_for(lambda: ask("query", query="rate(tempoact_chunks_total[1m])")["result"])
        yield SimpleNamespace(ask=ask, instance=instance)


def selectors_in(query):
    """The series that a query reads, each as its metric's name and label matchers."""
    bare = re.sub(r"\[.*?\]|\b(by|without|on) \(.*?\)| (or|unless)\b", "", query)
    return re.findall(r"\b[a-zA-Z_]\w*\b(?!\()(?! +\()(?:\{.*?\})?", bare)


def assert_reads_what_exists(prometheus, query):
    assert selectors_in(query), query
    for selector in selectors_in(query):
        assert prometheus.ask("query", query=selector)["result"], f"no {selector} for {query}"


def test_prometheus_scrapes_a_live_server(prometheus):
    (target,) = prometheus.ask("targets")["activeTargets"]
    assert (target["health"], target["lastError"]) == ("up", "")
    (admitted,) = prometheus.ask("query", query="tempoact_admissions_total > 0")["result"]
    assert (admitted["metric"]["outcome"], admitted["value"][1]) == ("admitted", "1")


def test_every_dashboard_query_draws_series_that_exist(prometheus):
    text = (SHIPPED / "dashboard.json").read_text()
    text = text.replace("$instance", prometheus.instance).replace("$__rate_interval", "1m")
    dashboard = json.loads(text)
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) == text.count('"expr"') > 0
    for target in targets:
        assert_reads_what_exists(prometheus, target["expr"])
        lines = prometheus.ask("query", query=target["expr"])["result"]
        legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert lines and all(legend <= set(line["metric"]) for line in lines), target

    (servers,) = re.findall(r"label_values\((\w+), instance\)", text)
    assert_reads_what_exists(prometheus, servers)


def test_every_alert_watches_series_that_exist_from_the_start(prometheus):
    (group,) = prometheus.ask("rules")["groups"]
    assert group["rules"]
    for rule in group["rules"]:
        assert_reads_what_exists(prometheus, rule["query"])
        measure = re.sub(r" (==|>) [\d.]+$", "", rule["query"].partition(" or ")[0])
        assert prometheus.ask("query", query=measure)["result"], rule["name"]


def test_promtool_accepts_the_config_the_rules_and_the_metrics():
    promtool("check", "config", SHIPPED / "prometheus.yml")
    promtool("check", "rules", SHIPPED / "alerts.yml")
    with serving() as (url, _):
        promtool("check", "metrics", stdin=get(url, "/metrics")[1])


UP = 'up{job="tempoact"}'
UP_AT = 'up{job="tempoact",service="play-metrics-2",instance="%s"}'


def demanding(demand, **workers):
    series = {f'model_workers{{model="arm",version="{k}"}}': f"{v}x20" for k, v in workers.items()}
    return series | {'model_demand_workers{model="arm"}': f"{demand}x20"}


@pytest.mark.parametrize(
    ("series", "firing"),
    [
        ({'deadline_misses_total{worker="w0"}': "0+4x20"}, None),
        (
            {
                'deadline_misses_total{worker="w0"}': "0+4x20",
                'deadline_misses_total{worker="w1"}': "0+4x20",
            },
            "TempoactDeadlinesMissed",
        ),
        ({UP: "1x10 0x10"}, "TempoactDown"),
        ({UP: "1x10 stale"}, "TempoactDown"),
        ({UP_AT % "old": "1x10 stale"}, "TempoactDown"),
        ({UP_AT % "old": "1x10 stale", UP_AT % "new": "_x11 1x9"}, None),
        ({'closes_total{reason="closed"}': "0+1x20"}, None),
        ({'closes_total{reason="lost"}': "0x15 1x5"}, "TempoactSessionsLost"),
        ({'closes_total{reason="store_failed"}': "0x15 1x5"}, "TempoactStoreFailing"),
        ({'workers{state="ready"}': "1x17 0x3"}, None),
        ({'workers{state="ready"}': "1x10 0x10"}, "TempoactNoWorker"),
        (demanding(1.5, v1=1, v2=1), None),
        (demanding(1.5, v1=1), "TempoactModelShortOfWorkers"),
        (demanding(1, v1=0), "TempoactModelShortOfWorkers"),
        (demanding(0, v1=0), None),
    ],
)
def test_alerts_fire_on_trouble_alone(tmp_path, series, firing):
    """The series have a sample a minute, beside 100 chunks a minute."""
    inputs = {UP: "1x20", "chunks_total": "0+100x20", **series}
    inputs = {k if k.startswith("up{") else f"tempoact_{k}": v for k, v in inputs.items()}
    alerts = [{"labels": f'{{alertname="{firing}"}}', "value": 1}] if firing else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": k, "values": v} for k, v in inputs.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": alerts}],
    }
    file = tmp_path / "case.json"
    file.write_text(json.dumps({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [case]}))
    promtool("test", "rules", file)
