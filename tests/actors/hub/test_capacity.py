"""How many sessions get in, where idle ones wait, and how many workers serve them."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from durable_support import (
    counter,
    open_account,
    ready_workers,
    record,
    refused,
    running,
    serving,
    workers,
)
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.kernels.device.backends import Device

MB = 10**6
PROMPT = {"scale_up_after_s": 0.1, "scale_down_after_s": 0.1}


def states(client):
    return [each["state"] for each in client.status()["sessions"]]


@pytest.fixture
def two_streams_each(tmp_path):
    """A profile by which a worker can stream two Ledgers, but not three."""
    costs = {"batch_s": [0.008], "commit_share": 0, "spread": [1, 1], "open_s": 0, "handoff_s": 0}
    model = {"model": "Ledger", "rate": 50, "chunk_items": 1, "state_bytes": 8}
    device = {"hardware": Device().describe(), "free_bytes": MB}
    path = tmp_path / "profile.json"
    path.write_text(
        json.dumps({"format": "tempoact.profile", "version": 1} | costs | model | device)
    )
    return {"profile": path, "max_batch": 1}


def test_slots_follow_from_the_measured_size_of_a_state():
    with serving("Ledger", memory_bytes=10 * MB, memory_reserve=0.3) as client:
        accounts = [open_account(client, {"bytes": 2 * MB}) for _ in range(3)]
        worker = workers(client)["w0"]
        assert (worker["state_bytes"], worker["slots"]) == (2 * MB, 3)
        with refused("at_capacity", match="no worker has room"):
            client.open({"bytes": 2 * MB})
        accounts[0].session.close()
        open_account(client, {"bytes": 2 * MB}).step()


def test_suspension_lets_more_sessions_live_than_there_are_slots():
    with serving("Ledger", slots=2, suspend_after_s=0.1, admission_queue=1) as client:
        accounts = [open_account(client, seed=seed) for seed in range(6)]
        for account in accounts * 2:
            account.step()
            assert workers(client)["w0"]["states"] <= 2
        wait_for(lambda: states(client) == ["suspended"] * 6)


def test_an_idle_session_makes_way_early_for_one_that_lost_its_worker():
    settings = {"workers": 2, "slots": 1, "suspend_after_s": 3600, "isolation": "process"}
    with serving("Ledger", **settings) as client:
        idle, victim = open_account(client), open_account(client, seed=1)
        os.kill(workers(client)[victim.session.worker]["pid"], signal.SIGKILL)
        victim.step()
        wait_for(lambda: record(client, idle.session)["state"] == "suspended")
        idle.step()


def test_admission_by_compute_counts_rates_and_idle_sessions(two_streams_each):
    with serving("Ledger", admit_by_compute=True, **two_streams_each) as client:
        wait_for(lambda: workers(client)["w0"]["capacity"])
        client.open()
        client.open(rate=25)
        with refused("at_capacity", match="would make those admitted late"):
            client.open()
        client.open(rate=25)
        assert counter(client, "rejected") == 1


def test_a_newcomer_may_queue_for_compute(two_streams_each):
    with (
        ThreadPoolExecutor(1) as pool,
        serving("Ledger", admit_by_compute=True, admission_queue=1, **two_streams_each) as client,
    ):
        wait_for(lambda: workers(client)["w0"]["capacity"])
        first, _ = client.open(), client.open()
        waiting = pool.submit(open_account, client)
        wait_for(lambda: "queued" in states(client))
        with refused("at_capacity", match="the admission queue is full"):
            client.open()
        first.close()
        waiting.result().step()


def test_compute_limits_nobody_by_default(two_streams_each):
    with serving("Ledger", **two_streams_each) as client:
        assert len([client.open() for _ in range(5)]) == counter(client, "admitted")


def test_workers_are_added_for_a_queue_and_drained_before_they_stop():
    with serving("Ledger", slots=3, admission_queue=1, max_workers=3, **PROMPT) as client:
        accounts = [open_account(client, seed=seed) for seed in range(9)]
        ready_workers(client, 3)
        kept = {account.session.worker: account for account in accounts}
        del kept["w0"]
        for account in accounts:
            account.step()
            if account not in kept.values():
                account.session.close()
        ready_workers(client, 1)
        for account in kept.values():
            account.step()
            assert record(client, account.session)["recoveries"] == 0
        assert counter(client, "handoffs") >= 1
        assert counter(client, "worker_failures") == 0


def test_a_worker_is_added_for_compute_and_retired_when_the_streams_pause():
    with serving("Ledger", max_workers=2, **PROMPT) as client:
        greedy = client.open(rate=10**6, delivery="lossless")
        greedy.send({"add": 1})
        ready_workers(client, 2)
        greedy.pause()
        ready_workers(client, 1)
        assert record(client, greedy)["recoveries"] == 0


def test_a_worker_added_for_want_of_slots_is_not_retired_while_they_are_wanted():
    with serving("Ledger", slots=1, max_workers=2, **PROMPT) as client:
        client.open()
        ready_workers(client, 2)
        for _ in range(20):
            time.sleep(0.05)
            assert [each["state"] for each in workers(client).values()] == ["ready"] * 2


def test_a_drained_worker_is_stood_in_for():
    with serving("Ledger", max_workers=2, **PROMPT) as client:
        client.drain("w0")
        wait_for(
            lambda: [each["state"] for each in workers(client).values()] == ["drained", "ready"]
        )
        assert client.open().worker == "w1"


def test_a_hub_starts_a_worker_of_its_own_when_the_last_that_joined_has_left():
    settings = {"workers": 0, "max_workers": 1, "max_sessions": 1, "scale_up_after_s": 0.1}
    with (
        tempoact.serve(model="durable_models:Ledger", **settings) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        with running("worker", "--join", runtime.address):
            ready_workers(client, 1)
            account = open_account(client)
            account.step()
        account.step()
        assert account.session.worker == "w0"
