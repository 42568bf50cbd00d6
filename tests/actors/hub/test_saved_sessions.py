"""Save, restore and fork."""

import numpy as np
import pytest
import safetensors.numpy
from durable_support import Account, open_account, record, refused, serving


@pytest.fixture(scope="module")
def client():
    with serving("Ledger", workers=2) as client:
        yield client


@pytest.fixture
def account(client):
    account = open_account(client, {"bytes": 3 * 2**20}, seed=4)
    with account.session:
        account.step(3)
        yield account


@pytest.fixture
def saved(account, tmp_path):
    account.session.save(tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


def test_forks_share_a_past_and_not_a_future(account):
    forks = [Account(account.session.fork(), account.total, account.index) for _ in range(3)]
    account.session.close()
    for add, fork in enumerate(forks):
        fork.check(fork.session.step({"add": add}), add)
        Account(fork.session.fork(), fork.total, fork.index).step()
        fork.step()
    assert len({fork.total for fork in forks}) == 3


@pytest.mark.parametrize("origin", ["fork", "file"])
def test_a_copy_recovers_from_the_state_that_it_began_with(client, account, saved, origin):
    session = account.session.fork() if origin == "fork" else client.restore(saved)
    copy, fuse = Account(session, account.total, account.index), saved.with_name("fuse")
    fuse.touch()
    copy.step(2, fault="commit", fuse=str(fuse))
    assert record(client, session)["recoveries"] == 1


def test_a_save_is_a_safetensors_file_that_restores_any_number_of_times(client, account, saved):
    assert safetensors.numpy.load_file(saved)["state['ballast']"].shape == (3 * 2**20,)
    for _ in range(2):
        Account(client.restore(saved), account.total, account.index).step()
    account.step()


DAMAGE = {
    "is empty": lambda data: b"",
    "is truncated: its last 10 bytes": lambda data: data[:-10],
    "is truncated: it ends within its header": lambda data: data[:20],
    "checksum does not match": lambda data: data[:-1] + b"\1",
    "version 2, newer": lambda data: data.replace(b'"version":"1"', b'"version":"2"'),
    "does not begin as a safetensors file": lambda data: b"a shopping list, of all things",
    "metadata lacks the format": lambda data: safetensors.numpy.save({"weight": np.ones(3)}),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_bad_file_is_refused_and_leaves_nothing_behind(client, saved, complaint):
    saved.write_bytes(DAMAGE[complaint](saved.read_bytes()))
    before = [each["id"] for each in client.status()["sessions"]]
    with refused("bad_snapshot", match=complaint):
        client.restore(saved)
    assert [each["id"] for each in client.status()["sessions"]] == before


def test_another_model_refuses_the_file(saved):
    with serving("Reopening") as other, refused("bad_snapshot", match="another model: 'Ledger'"):
        other.restore(saved)


def test_paths_that_do_not_exist_are_named(client, account, tmp_path):
    with refused("bad_snapshot", match="cannot read .*nowhere"):
        client.restore(tmp_path / "nowhere")
    with refused("bad_snapshot", match="cannot write .*nowhere"):
        account.session.save(tmp_path / "nowhere" / "saved")


def test_a_failed_save_keeps_the_earlier_file(saved):
    earlier = saved.read_bytes()
    with serving("Unsavable") as other, other.open() as session:
        with refused("model_error", match="Generator"):
            session.save(saved)
        with refused("model_error", match="Generator"):
            session.fork()
        assert len(other.status()["sessions"]) == 1
    assert saved.read_bytes() == earlier
    assert list(saved.parent.iterdir()) == [saved]
