"""A hub, its workers and a client, each on a host of its own."""

import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from durable_support import (
    bare_hub,
    counter,
    open_account,
    other_worker,
    ready_workers,
    record,
    refused,
    run_command,
    running,
    workers,
)
from namespaces import lone_host, network
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.transport import curve

NOBODY = "02:00:00:00:00:00"  # a hardware address at which packets vanish


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys")
    timeouts = ["--set", "worker_timeout_s=3", "--set", "transfer_timeout_s=3"]
    flags = ["--keys", keys, "--set", "trusted_network=true", *timeouts]
    with network(4) as (hub, desk, left, right), ExitStack() as stack:
        assert run_command("keygen", keys).returncode == 0
        with hub:
            serving = bare_hub("OnTensors", *flags, bind=f"tcp://{hub.ip}:*")
            _, address = stack.enter_context(serving)
        hosts = {"left": left, "right": right}
        for name, host in hosts.items():
            with host:
                flags = ["--join", address, "--key", keys / "worker.key", "--id", name]
                stack.enter_context(running("worker", *flags))
        with desk:
            client = tempoact.connect(address, key=keys / "operator.key", timeout=PATIENCE_S)
        with client:
            yield SimpleNamespace(client=client, address=address, keys=keys, desk=desk, hosts=hosts)


@pytest.fixture
def account(site):
    ready_workers(site.client, 2)
    account = open_account(site.client, {"bytes": 4 * 2**20})
    with account.session:
        account.step(3)
        yield account


def hand_off(client, account):
    """Return the path that the state took."""
    client.migrate(account.session.id, other_worker(client, account.session))
    account.step()
    return record(client, account.session)["handoff_path"]


def test_tensors_go_straight_from_one_host_to_the_other(site, account):
    assert [hand_off(site.client, account) for _ in range(4)] == ["gloo"] * 4


@pytest.mark.parametrize("link", ["established", "new"])
def test_workers_that_cannot_reach_each_other_hand_off_through_the_hub(site, account, link):
    client, (left, right) = site.client, site.hosts.values()
    if link == "established":
        assert [hand_off(client, account) for _ in range(2)] == ["gloo"] * 2
    failures = counter(client, "link_failures")
    left.configure(f"neighbour replace {right.ip} lladdr {NOBODY} dev eth0")
    try:
        assert hand_off(client, account) == "zeromq"
    finally:
        left.configure(f"neighbour delete {right.ip} dev eth0")
    assert counter(client, "link_failures") == failures + 1
    assert [hand_off(client, account) for _ in range(2)] == ["gloo"] * 2


def test_a_cut_link_ends_in_recovery_with_one_owner(site, account):
    client, cut_off = site.client, account.session.worker
    site.hosts[cut_off].configure("link set dev eth0 down")
    try:
        account.step(3)
        assert cut_off not in workers(client)
    finally:
        site.hosts[cut_off].configure("link set dev eth0 up")

    # It comes back believing that the session is still its own.
    ready_workers(client, 2)
    survivor = account.session.worker
    copies = {survivor: (1, 1), cut_off: (0, 0)}
    wait_for(
        lambda: {k: (v["sessions"], v["states"]) for k, v in workers(client).items()} == copies
    )
    assert record(client, account.session)["recoveries"] == 1
    assert hand_off(client, account) == "gloo"


def test_without_a_trusted_network_tensors_go_straight_only_within_a_host(site):
    with network(2) as (here, there), ExitStack() as stack:
        with here:
            hub = bare_hub("OnTensors", "--keys", site.keys, bind=f"tcp://{here.ip}:*")
            _, address = stack.enter_context(hub)
            client = stack.enter_context(tempoact.connect(address, key=site.keys / "operator.key"))
        for name, host in {"a": here, "b": here, "c": there}.items():
            with host:
                flags = ["--join", address, "--key", site.keys / "worker.key", "--id", name]
                stack.enter_context(running("worker", *flags))
        ready_workers(client, 3)
        account, paths = open_account(client), []
        for name in "abca":
            client.migrate(account.session.id, name)
            account.step()
            paths.append(record(client, account.session)["handoff_path"])
        assert paths[1:] == ["gloo", "zeromq", "zeromq"]
        assert counter(client, "link_failures") == 0
        account.session.close()


def test_an_unknown_key_is_refused(site, tmp_path):
    ready_workers(site.client, 2)
    shutil.copy(site.keys / "hub.key", tmp_path)
    odd = curve.generate_key(tmp_path, "client", "odd")
    with site.desk:
        with refused("timeout", match="does not allow this key"):
            tempoact.connect(site.address, key=odd, timeout=1)
        with refused("timeout", match="it requires a key"):
            tempoact.connect(site.address, insecure=True, timeout=1)
        with tempoact.connect(site.address, key=site.keys / "client.key") as known:
            assert known.status()["state"] == "ready"


def test_an_address_off_loopback_needs_keys_or_the_insecure_flag():
    model = "durable_models:Ledger"
    with network(2) as (server, desk):
        with server:
            for host in (server.ip, "0.0.0.0", "*", "[::]", "eth0"):
                with refused("bad_config", match="not a loopback address.*keygen.*insecure"):
                    tempoact.serve(model=model, bind=f"tcp://{host}:*")
            runtime = tempoact.serve(model=model, bind=f"tcp://{server.ip}:*", insecure=True)
        with runtime, desk:
            with refused("bad_config", match="not a loopback address.*keygen.*insecure"):
                tempoact.connect(runtime.address)
            assert (
                "not a loopback address" in run_command("worker", "--join", runtime.address).stderr
            )
            assert "is ready" in run_command("status", runtime.address, "--insecure").stdout


def test_torchrun_starts_workers():
    """On a host with only loopback, because torchrun's store listens on every interface."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=29500"]
    with (
        lone_host() as host,
        host,
        bare_hub("OnTensors") as (_, address),
        running("-m", "tempoact", "worker", "--join", address, program=torchrun) as launcher,
        tempoact.connect(address, timeout=PATIENCE_S) as client,
    ):
        assert len({each["pid"] for each in ready_workers(client, 2).values()}) == 2
        account = open_account(client)
        assert [hand_off(client, account) for _ in range(2)] == ["gloo"] * 2
        launcher.terminate()
        wait_for(lambda: not workers(client))
