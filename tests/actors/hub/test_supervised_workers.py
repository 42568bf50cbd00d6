"""`tempoact worker` as Kubernetes or Slurm would run it: probes, signals and exit statuses."""

import signal
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from durable_support import Account, counter, record, run_command, running, workers
from support import PATIENCE_S, wait_for

import tempoact

ANY_PORT = "127.0.0.1:0"
FOR_EVER_S = 3600


def probe(url, path):
    try:
        response = build_opener(ProxyHandler({})).open(url + path, timeout=PATIENCE_S)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode().strip()


def wait_until(url, answer):
    wait_for(lambda: probe(url, "/readyz")[1] == answer)
    assert probe(url, "/readyz")[0] == (200 if answer == "ready" else 503)
    assert probe(url, "/healthz") == (200, "alive")


@contextmanager
def worker(address, *flags):
    with running("worker", "--join", address, "--probe-bind", ANY_PORT, *flags) as process:
        yield process, process.stdout.readline().split()[-1]


class Site:
    def __init__(self, runtime, client, keys):
        self.runtime, self.client, self._keys = runtime, client, keys

    @contextmanager
    def worker(self, name, *flags, grace_s=FOR_EVER_S, until="ready"):
        access = ("--key", self._keys / "worker.key", "--id", name, "--grace", grace_s)
        with worker(self.runtime.address, *access, *flags) as (process, url):
            wait_until(url, until)
            yield process, url


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    assert run_command("keygen", keys).returncode == 0
    config = {"model": "durable_models:Ledger", "workers": 0, "probe_bind": ANY_PORT}
    with (
        tempoact.serve(keys=keys, **config) as runtime,
        tempoact.connect(runtime.address, key=keys / "operator.key", timeout=PATIENCE_S) as client,
    ):
        yield Site(runtime, client, keys)


@pytest.fixture
def site(hub):
    yield hub
    wait_for(lambda: not workers(hub.client))
    assert counter(hub.client, "worker_failures") == 0


def test_sigterm_hands_a_stream_over_and_loses_no_chunk(site):
    client, exits = site.client, counter(site.client, "worker_exits")
    wait_until(site.runtime.addresses["probes"], "no worker is ready")
    with site.worker("old") as (old, url), client.open(delivery="lossless") as session:
        wait_until(site.runtime.addresses["probes"], "ready")
        session.send({"add": 1})
        account, chunks = Account(session), session.chunks(timeout=PATIENCE_S)

        def play(count):
            for _ in range(count):
                account.check(chunk := next(chunks), 1)
                assert chunk.reset is None

        play(5)
        old.terminate()
        wait_until(url, "it is leaving")
        play(20)  # there is no room yet
        with site.worker("new"):
            while old.poll() is None:
                play(1)
            play(20)
            moved = record(client, session)
            assert (old.returncode, session.worker, moved["recoveries"]) == (0, "new", 0)
            wait_for(lambda: counter(client, "worker_exits") == exits + 1)
            session.close()


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT, None])
def test_a_second_signal_or_the_end_of_its_grace_stops_it(site, second):
    with (
        site.worker("old", grace_s=FOR_EVER_S if second else 0.2) as (old, url),
        site.client.open() as session,
    ):
        old.terminate()
        if second:
            wait_until(url, "it is leaving")
            old.send_signal(second)
        assert old.wait(PATIENCE_S) == 0
        wait_for(lambda: record(site.client, session)["state"] == "recovering")


def test_one_that_is_loading_is_alive_but_not_ready_and_goes_at_once(site):
    flags = ("--model", "supervised_models:NeverLoaded")
    with site.worker("slow", *flags, until="it is loading its model") as (slow, _):
        wait_for(lambda: workers(site.client))
        slow.terminate()
        assert slow.wait(PATIENCE_S) == 0


def test_one_that_has_no_hub_yet_is_alive_but_not_ready_and_goes_at_once(tmp_path):
    with worker(f"ipc://{tmp_path}/nobody", "--timeout", FOR_EVER_S) as (process, url):
        wait_until(url, "it is waiting for the hub")
        assert probe(url, "/metrics")[0] == 404
        process.terminate()
        assert process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize("takes", ["handler", "wakeup"])
def test_one_signal_counts_once_whatever_the_model_takes_over(takes):
    config = {"model": "supervised_models:TakesSignals", "model_options": {"takes": takes}}
    with (
        tempoact.serve(workers=0, **config) as runtime,
        worker(runtime.address, "--grace", FOR_EVER_S) as (process, url),
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        account = Account(client.open())
        process.terminate()
        wait_until(url, "it is leaving")
        account.step(20)
        process.terminate()
        assert process.wait(PATIENCE_S) == 0


def test_it_is_not_ready_while_its_hub_is_away():
    with (
        tempoact.serve(model="durable_models:Ledger", workers=0) as runtime,
        worker(runtime.address, "--set", "worker_timeout_s=0.5") as (_, url),
    ):
        wait_until(url, "ready")
        runtime.close()
        wait_until(url, "the hub does not answer")
