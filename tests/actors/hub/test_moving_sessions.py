"""Handoffs and drains that an operator asks for."""

from itertools import islice

import pytest
from durable_support import (
    open_account,
    other_worker,
    record,
    refused,
    run_command,
    serving,
    workers,
)
from support import PATIENCE_S

import tempoact


def test_a_numpy_state_moves_between_processes_in_pieces_while_another_streams():
    with serving("Ledger", workers=2, isolation="process", max_message_bytes=2**16) as client:
        large, stream = (
            open_account(client, {"bytes": 20 * 2**20}),
            open_account(client, delivery="lossless"),
        )
        stream.session.send({"add": 1})
        for chunk in islice(stream.session.chunks(timeout=PATIENCE_S), 4):
            stream.check(chunk, add=1)
            client.migrate(large.session.id, other_worker(client, large.session))
            large.step()
        moved = record(client, large.session)
        assert (moved["handoffs"], moved["handoff_path"]) == (4, "zeromq")


def test_a_gpu_state_moves_over_nccl():
    import torch  # here, because worker processes import this module for its models

    gpus = torch.cuda.device_count()
    if gpus < 2:
        pytest.skip(f"NCCL needs two GPUs, and torch sees {gpus}")
    with serving("OnTensors", workers=2, isolation="process", device="cuda") as client:
        assert {worker["device"] for worker in workers(client).values()} == {"cuda:0", "cuda:1"}
        account = open_account(client, {"bytes": 64 * 2**20})
        for _ in range(10):
            client.migrate(account.session.id, other_worker(client, account.session))
            assert record(client, account.session)["handoff_path"] == "nccl"
            account.step()


def test_a_link_host_that_is_no_ip_address_is_named():
    with refused("bad_config", match="'link_host' must be an IP address"):
        tempoact.serve(model="durable_models:OnTensors", isolation="process", link_host="127.0.0")


def test_ordered_and_default_dicts_move_as_what_they_are():
    with serving("Recency", workers=2) as client, client.open() as session:
        for word in "abca":
            client.migrate(session.id, other_worker(client, session))
            chunk = session.step(word)
        assert chunk.data == {"recent": ["b", "c", "a"], "a": 2, "b": 1, "c": 1}


def test_a_state_that_cannot_be_exported_stays_and_goes_on():
    with serving("Unsavable", workers=2) as client:
        account = open_account(client)
        home = account.session.worker
        with refused("handoff_failed", match=r"state\['generator'\] is a Generator"):
            client.migrate(account.session.id, other_worker(client, account.session))
        account.step()
        assert account.session.worker == home


def test_impossible_moves_are_refused():
    with serving("Ledger", workers=2, slots=1) as client:
        first, second = open_account(client), open_account(client)
        with refused("unknown_worker", match="w0, w1"):
            client.migrate(first.session.id, "w7")
        with refused("unknown_session"):
            client.migrate("nobody", "w0")
        with refused("at_capacity", match="no free slot"):
            client.migrate(first.session.id, second.session.worker)
        with refused("at_capacity", match="no other worker has room"):
            client.drain("w0")
        assert workers(client)["w0"]["state"] == "ready"
        first.step()
        second.step()


def test_the_drain_command_empties_a_worker_until_it_is_undone():
    with (
        tempoact.serve(model="durable_models:Ledger", workers=2) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        accounts = [open_account(client, seed=seed) for seed in range(6)]
        assert workers(client)["w0"]["sessions"] == 3

        drained = run_command("drain", "w0", "--address", runtime.address)
        assert (drained.returncode, drained.stdout) == (0, "w0 is drained\n")
        accounts.append(open_account(client))
        for account in accounts:
            account.step()
            assert account.session.worker == "w1"
        with refused("handoff_failed", match="out of service"):
            client.migrate(accounts[0].session.id, "w0")
        table = run_command("status", runtime.address).stdout
        assert ["w0", "drained"] in [line.split()[:2] for line in table.splitlines()]

        assert run_command("drain", "w0", "--undo", "--address", runtime.address).returncode == 0
        assert client.open().worker == "w0"
