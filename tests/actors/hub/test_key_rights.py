"""What each role's key may do."""

import json
import stat

import pytest
from durable_support import open_account, ready_workers, refused, run_command, running
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.transport import allow_list, curve


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    assert run_command("keygen", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def address(keys):
    with tempoact.serve(model="durable_models:Ledger", workers=2, keys=keys) as runtime:
        yield runtime.address


@pytest.fixture
def connect(address, keys):
    return lambda role: tempoact.connect(address, key=keys / f"{role}.key", timeout=PATIENCE_S)


def test_secret_keys_are_private_and_never_overwritten(keys):
    before = {path.name: path.read_bytes() for path in keys.glob("*.key")}
    assert set(before) == {"hub.key", "client.key", "operator.key", "worker.key"}
    assert {stat.S_IMODE((keys / name).stat().st_mode) for name in before} == {0o600}
    again = run_command("keygen", keys)
    assert again.returncode == 1
    assert "client.key: File exists" in again.stderr
    assert {path.name: path.read_bytes() for path in keys.glob("*.key")} == before


def test_only_an_operator_moves_sessions_and_sees_those_of_others(connect):
    with connect("client") as owner, connect("client") as stranger, connect("operator") as operator:
        account = open_account(owner)
        with refused("forbidden"):
            owner.migrate(account.session.id, "w1")
        with refused("forbidden"):
            owner.drain("w0")
        operator.migrate(account.session.id, "w1")
        account.step()
        assert account.session.worker == "w1"
        seen = [len(each.status()["sessions"]) for each in (owner, stranger, operator)]
        assert seen == [1, 0, 1]


def test_a_workers_key_is_no_clients_key(connect):
    with connect("worker") as impostor:
        for call in (impostor.open, impostor.status, lambda: impostor.drain("w0")):
            with refused("forbidden"):
                call()


@pytest.mark.parametrize("role", ["client", "operator"])
def test_other_keys_cannot_join_as_workers(address, keys, role):
    joining = run_command("worker", "--join", address, "--key", keys / f"{role}.key")
    assert joining.returncode == 1
    assert f"a key with the role '{role}' may not join as a worker" in joining.stderr


def test_a_worker_with_another_model_is_turned_away(address, keys):
    flags = ["--key", keys / "worker.key", "--model", "durable_models:Reopening"]
    joining = run_command("worker", "--join", address, *flags)
    assert joining.returncode == 1
    assert "it runs Reopening, but the hub serves Ledger" in joining.stderr


def test_a_worker_names_a_bad_launcher_variable(address, keys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "first")
    joining = run_command("worker", "--join", address, "--key", keys / "worker.key")
    assert joining.stderr.startswith("tempoact: LOCAL_RANK must be a whole number")


def test_a_worker_that_is_stopped_gives_its_sessions_back(address, keys, connect):
    with connect("operator") as operator:
        account = open_account(operator)
        with running("worker", "--join", address, "--key", keys / "worker.key", "--id", "guest"):
            ready_workers(operator, 3)
            operator.migrate(account.session.id, "guest")
            account.step(2)
        account.step()
        shown = run_command("status", address, "--json", "--key", keys / "operator.key")
        assert [each["id"] for each in json.loads(shown.stdout)["workers"]] == ["w0", "w1"]


def test_a_client_without_a_key_gets_no_answer(address):
    with refused("timeout", match="it requires a key"):
        tempoact.connect(address, timeout=0.5)


def test_a_running_hub_follows_its_allow_list(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(allow_list, "_PERIOD_S", 0.01)
    caplog.set_level("INFO", "tempoact")
    boss, ann = (
        curve.generate_key(tmp_path, *each) for each in [("operator", "boss"), ("client", "ann")]
    )
    with (
        tempoact.serve(model="durable_models:Ledger", keys=tmp_path) as runtime,
        tempoact.connect(runtime.address, key=boss) as operator,
        tempoact.connect(runtime.address, key=ann) as revoked,
    ):
        kept, lost = open_account(operator), open_account(revoked)
        (damaged := tmp_path / "allowed/client/odd.pub").write_text("half a key")
        wait_for(lambda: "stays as it was: cannot read the public key" in caplog.text)
        lost.step()
        damaged.unlink()
        (tmp_path / "allowed/client/ann.pub").unlink()
        wait_for(lambda: lost.session.close_reason)
        assert len(operator.status()["sessions"]) == 1
        for call in (revoked.status, lost.step):
            with refused("forbidden", match="revoked"):
                call()
        bob = curve.generate_key(tmp_path, "client", "bob")
        wait_for(lambda: "now has 2 keys" in caplog.text)
        with tempoact.connect(runtime.address, key=bob) as new:
            open_account(new).step()
        kept.step()
