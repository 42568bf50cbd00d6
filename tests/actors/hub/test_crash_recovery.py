"""Workers that die, hang or fail, and what becomes of their sessions."""

import os
import signal
from itertools import islice

import pytest
from durable_support import counter, open_account, ready_workers, record, refused, serving, workers
from support import PATIENCE_S, wait_for


@pytest.fixture(scope="module")
def server():
    with serving("Ledger", workers=2, isolation="process", step_timeout_s=2) as client:
        yield client


@pytest.fixture
def fuse(tmp_path):
    (tmp_path / "fuse").touch()
    yield str(tmp_path / "fuse")
    (tmp_path / "fuse").touch()  # which frees a hung thread


def test_a_stream_goes_on_at_its_next_chunk_after_each_kill(client):
    account = open_account(client, delivery="lossless")
    account.session.send({"add": 5})
    chunks = account.session.chunks(timeout=PATIENCE_S)
    for _ in range(3):
        os.kill(workers(client)[account.session.worker]["pid"], signal.SIGKILL)
        epoch = account.session.epoch
        while account.session.epoch == epoch:
            account.check(next(chunks), add=5)
        for chunk in islice(chunks, 20):
            account.check(chunk, add=5)
    assert record(client, account.session)["recoveries"] == 3
    account.session.close()


def test_a_hung_step_is_run_again_elsewhere(client, fuse):
    account = open_account(client)
    account.step(3)
    hung = workers(client)[account.session.worker]
    account.step(fault="hang", fuse=fuse)
    assert account.session.worker != hung["id"]
    assert ready_workers(client, 2)[hung["id"]]["pid"] != hung["pid"]
    account.step()


def test_a_hung_thread_is_left_behind_and_replaced(fuse):
    with serving("Ledger", step_timeout_s=1) as client:
        account = open_account(client)
        account.step(3)
        account.step(2, fault="hang", fuse=fuse)
        assert record(client, account.session)["recoveries"] == 1


@pytest.mark.parametrize("fault", ["exit", "exit in check"])
def test_an_input_that_kills_workers_ends_only_its_own_session(client, fault):
    killer, *bystanders = (open_account(client, seed=seed) for seed in range(5))
    for account in (killer, *bystanders):
        account.step(2)
    with refused("model_error", match="failed 2 times while running alone"):
        killer.step(fault=fault)
    assert killer.session.close_reason == "poisoned"
    for account in bystanders:
        account.step(2)
        assert record(client, account.session)["recoveries"] >= 1
        account.session.close()


def test_a_rebuilt_session_still_has_its_inputs_checked(client):
    account = open_account(client)
    os.kill(workers(client)[account.session.worker]["pid"], signal.SIGKILL)
    wait_for(lambda: record(client, account.session)["recoveries"])
    with refused("bad_input", match="the check said no"):
        account.step(fault="refusal")
    account.step()
    account.session.close()


def test_restarts_back_off_until_the_worker_can_load_again(tmp_path, fuse):
    broken = tmp_path / "broken"
    with serving("Fragile", model_options={"broken": str(broken)}) as client:
        account = open_account(client)
        account.step(3)
        broken.touch()
        with refused("timeout"):
            account.session.step({"add": 1, "fault": "quit", "fuse": fuse}, timeout=0.01)
        wait_for(lambda: counter(client, "worker_failures") >= 4)
        assert record(client, account.session)["state"] == "recovering"
        attempts_at = [float(line) for line in broken.read_text().split()]
        broken.unlink()
        account.check(next(account.session.chunks(timeout=PATIENCE_S)), add=1)
    assert attempts_at[2] - attempts_at[1] >= 0.4  # a slow machine only makes it longer


def test_a_session_that_finds_no_worker_in_time_is_told_so(tmp_path):
    options = {"broken": str(tmp_path / "broken")}
    with serving("Fragile", model_options=options, recovery_timeout_s=0.2) as client:
        account = open_account(client)
        (tmp_path / "broken").touch()
        with refused("lost", match="no worker came into service"):
            account.step(fault="quit")


def test_a_failed_commit_rebuilds_its_session_and_spares_the_worker(fuse):
    with serving("Ledger") as client:
        account, bystander = open_account(client), open_account(client, seed=1)
        account.step(3)
        account.step(fault="commit", fuse=fuse)
        assert account.step().reset is None
        bystander.step()
        assert record(client, account.session)["recoveries"] == 1
        assert record(client, bystander.session)["recoveries"] == 0
        assert counter(client, "worker_failures") == 0


def test_a_commit_that_always_fails_ends_its_session():
    with serving("Ledger") as client:
        account = open_account(client)
        with refused("model_error", match="the commit went wrong"):
            account.step(2, fault="commit")
        assert account.session.close_reason == "poisoned"
        open_account(client).step()


def test_a_model_may_resume_from_its_snapshot(fuse):
    with serving("FromSnapshot", snapshot_every_chunks=5) as client:
        account = open_account(client)
        account.step(5)
        wait_for(lambda: record(client, account.session)["snapshot_index"] == 5)
        at_snapshot = account.total
        account.step(2)
        account.step(fault="commit", fuse=fuse)
        wait_for(lambda: record(client, account.session)["recoveries"])
        account.total = at_snapshot
        assert [account.step().reset for _ in range(2)] == ["snapshot", None]


def test_a_model_may_reopen(fuse):
    with serving("Reopening", snapshot_every_chunks=1) as client:
        account = open_account(client, seed=9)
        account.step(3)
        account.step(fault="commit", fuse=fuse)
        wait_for(lambda: record(client, account.session)["recoveries"])
        account.total = 9
        assert [account.step().reset for _ in range(2)] == ["reopen", None]
        assert record(client, account.session)["journal_bytes"] == counter(client, "snapshots") == 0


def test_snapshots_keep_a_small_journal_usable(fuse):
    with serving("Ledger", journal_bytes=20_000, snapshot_every_chunks=1000) as client:
        account = open_account(client)
        for _ in range(10):
            account.step(padding=bytes(4000))
            wait_for(lambda: record(client, account.session)["journal_bytes"] <= 10_000)
        account.step(fault="commit", fuse=fuse)
        account.step()
        assert record(client, account.session)["recoveries"] == 1


@pytest.mark.parametrize(
    ("model", "settings", "trouble"),
    [
        ("Unsavable", {}, "exports_failed"),
        ("Ledger", {"snapshot_store_bytes": 50_000}, "snapshots_skipped"),
    ],
)
def test_a_journal_that_overflowed_ends_its_session_with_the_reason(model, settings, trouble, fuse):
    with serving(model, journal_bytes=20_000, **settings) as client:
        account = open_account(client, {"bytes": 100_000})
        account.step(10, padding=bytes(4000))
        assert record(client, account.session)["journal_bytes"] <= 20_000
        wait_for(lambda: counter(client, trouble))
        with refused("lost", match="no snapshot covers the inputs missing from its journal"):
            account.step(2, fault="commit", fuse=fuse)
        assert account.session.close_reason == "lost"


def test_snapshots_wait_for_their_bandwidth_but_a_save_does_not(tmp_path):
    with serving("Ledger", snapshot_every_chunks=2, snapshot_bytes_per_s=100) as client:
        first, second = (open_account(client, {"bytes": 100_000}) for _ in range(2))
        first.step(2)
        wait_for(lambda: record(client, first.session)["snapshot_index"] == 2)
        second.step(20)  # the first snapshot has spent the next 1,000 seconds' budget
        assert record(client, second.session)["snapshot_index"] is None
        second.session.save(tmp_path / "saved")
        assert record(client, second.session)["snapshot_index"] == 20


def test_saves_do_not_stay_in_a_full_store(tmp_path):
    with serving("Ledger", snapshot_store_bytes=250_000) as client:
        open_account(client).session.save(tmp_path / "small")
        large = [open_account(client, {"bytes": 100_000}).session for _ in range(4)]
        for session in large:
            session.save(tmp_path / "large")
        assert [record(client, each)["snapshot_index"] for each in large] == [0, 0, None, None]
        client.restore(tmp_path / "small")


def test_the_store_takes_only_the_snapshots_that_fit(tmp_path):
    with serving("Ledger", snapshot_every_chunks=2, snapshot_store_bytes=150_000) as client:
        first, second = (open_account(client, {"bytes": 100_000}) for _ in range(2))
        first.step(2)
        first.session.save(tmp_path / "saved")
        second.step(2)
        wait_for(lambda: counter(client, "snapshots_skipped"))
        assert record(client, second.session)["snapshot_index"] is None
        with refused("too_large", match="snapshot_store_bytes"):
            client.restore(tmp_path / "saved")
        first.session.close()
        wait_for(lambda: second.step() and record(client, second.session)["snapshot_index"])
