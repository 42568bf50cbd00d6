"""Whatever one session makes a model do, the others go on."""

import asyncio
from contextlib import ExitStack, suppress

import pytest
from awkward_models import Growing, Video
from durable_support import (
    counter,
    open_account,
    other_worker,
    ready_workers,
    record,
    refused,
    running,
    serving,
)
from support import PATIENCE_S, RawClient, wait_for

import tempoact
from tempoact.actors.messages import client as messages
from tempoact.transport.wire.payload import pack

CURSED = "awkward_models:Cursed"


@pytest.fixture(scope="module")
def server():
    with serving(CURSED, workers=2, isolation="process", step_timeout_s=2) as client:
        yield client


@pytest.mark.parametrize("way", ["exit", "hang"])
def test_an_export_that_kills_workers_ends_only_its_session(client, bystanders, way, tmp_path):
    failures = counter(client, "worker_failures")
    killer = open_account(client, {"export": way})
    with refused("model_error", match="failed 2 times while running alone"):
        killer.session.save(tmp_path / "saved")
    assert wait_for(lambda: killer.session.close_reason) == "poisoned"
    assert counter(client, "worker_failures") == failures + 3


@pytest.mark.parametrize("method", ["restore", "close"])
def test_a_session_that_kills_a_worker_whenever_it_moves_is_ended(client, bystanders, method):
    killer = open_account(client, {method: "exit"})
    for _ in range(4):
        failures = counter(client, "worker_failures")
        with suppress(tempoact.Error):
            client.migrate(killer.session.id, other_worker(client, killer.session))
        wait_for(lambda: counter(client, "worker_failures") > failures)  # noqa: B023
        ready_workers(client, 2)
        if killer.session.close_reason:
            break
    assert killer.session.close_reason == "poisoned"


def test_a_drain_moves_all_that_can_move_and_names_the_rest(client):
    client.drain("w1")
    stuck, healthy = open_account(client, {"export": "refuse"}), open_account(client)
    client.drain("w1", undo=True)
    with refused("handoff_failed", match=f"{stuck.session.id}.*cannot be saved or moved"):
        client.drain("w0")
    assert (stuck.session.worker, healthy.session.worker) == ("w0", "w1")
    assert counter(client, "exports_failed") == 3
    stuck.step()


@pytest.mark.parametrize("joined", [False, True])
def test_a_step_may_hold_the_gil_for_longer_than_a_worker_may_be_silent(joined):
    with ExitStack() as cleanup:
        settings = {"workers": int(not joined), "isolation": "process", "worker_timeout_s": 1.5}
        client = cleanup.enter_context(serving(CURSED, **settings))
        if joined:
            cleanup.enter_context(running("worker", "--join", client._connection.addresses[0]))
        ready_workers(client, 1)
        open_account(client).step(hold_gil_s=3)
        assert counter(client, "worker_failures") == 0


def test_a_step_that_holds_the_gil_for_good_is_a_hang():
    settings = {"isolation": "process", "worker_timeout_s": 1, "step_timeout_s": 1}
    with serving(CURSED, **settings) as client, refused("model_error", match="while running alone"):
        open_account(client).step(hold_gil_s=3600)


def test_a_check_that_hangs_does_not_wedge_a_threaded_server(tmp_path):
    with serving(CURSED, worker_timeout_s=1, step_timeout_s=1) as client:
        killer, bystander = open_account(client), open_account(client)
        try:
            with refused("model_error", match="while running alone"):
                killer.step(until=str(tmp_path / "freed"))
            bystander.step()
        finally:
            (tmp_path / "freed").touch()


@pytest.mark.parametrize("known_by", ["its examples", "its word"])
def test_a_batch_that_was_stepped_in_place_is_rebuilt_and_not_retried(known_by, tmp_path):
    model = Growing()
    if known_by == "its word":
        model.example_inputs, model.steps_in_place = None, True

    async def fail_a_shared_batch(address):
        async with tempoact.connect_async(address) as client:
            busy, good, bad = [await client.open() for _ in range(3)]
            await good.step({"token": 1})
            await bad.step({"token": 5})
            gate = asyncio.ensure_future(busy.step({"token": 9, "until": str(tmp_path / "go")}))
            await asyncio.to_thread(wait_for, lambda: [9] in model.batches)
            both = asyncio.gather(
                good.step({"token": 2}), bad.step({"token": -1}), return_exceptions=True
            )
            await asyncio.to_thread(wait_for, lambda: -1 in model.checked)
            (tmp_path / "go").touch()
            await gate
            return *await both, await bad.step({"token": 6})

    with tempoact.serve(model=model, policy="throughput") as runtime:
        chunk, error, after = asyncio.run(fail_a_shared_batch(runtime.address))
    assert [2, -1] in model.batches
    assert (chunk.data["seen"], after.data["seen"]) == ([1, 2], [5, 6])
    assert "past the context" in error.message


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_connection_that_reads_nothing_holds_a_bounded_number_of_chunks(isolation):
    limit_chunks, streams = 8, 16
    settings = {"max_connection_bytes": limit_chunks * Video.CHUNK_BYTES, "max_batch": 1}
    with (
        serving("awkward_models:Video", workers=2, isolation=isolation, **settings) as client,
        RawClient(client._connection.addresses[0]) as deaf,
    ):
        deaf.greet()
        names = {f"s{number}": deaf.open(f"s{number}").worker for number in range(streams)}
        for name, worker in names.items():
            client.migrate(name, worker)  # which keeps the rebalancer away
            deaf.send(messages.Report(name, 0, 4))
            deaf.send(messages.Input(name, 1, 1, "hold", pack(None)))

        def made():
            return {each["id"]: each["next_index"] for each in client.status()["sessions"]}

        wait_for(lambda: sum(made().values()) >= limit_chunks / 2)
        with client.open(delivery="lossless") as viewer:  # another connection is not held up
            viewer.send(None)
            for _ in zip(range(100), viewer.chunks(timeout=PATIENCE_S), strict=False):
                pass
            assert record(client, viewer)["next_index"] >= 100
        assert sum(made().values()) <= limit_chunks

        received = dict.fromkeys(names, 0)
        while min(received.values()) < 5:  # and every stream goes on once it is read
            chunk = deaf.receive(messages.Chunk)
            received[chunk.session] = chunk.index + 1
            deaf.send(messages.Report(chunk.session, chunk.index + 1, min(5, chunk.index + 5)))
