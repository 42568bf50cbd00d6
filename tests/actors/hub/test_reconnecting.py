"""A client that loses its connection, and a hub that is restarted."""

from contextlib import ExitStack
from itertools import islice

import pytest
from durable_support import (
    bare_hub,
    counter,
    open_account,
    other_worker,
    ready_workers,
    record,
    refused,
    running,
    workers,
)
from proxy import Proxy
from support import PATIENCE_S, wait_for

import tempoact


def test_a_client_loses_nothing_when_its_connection_is_cut():
    with (
        tempoact.serve(model="durable_models:Ledger", lease_s=PATIENCE_S) as runtime,
        Proxy(runtime.address) as proxy,
        tempoact.connect(proxy.address, timeout=PATIENCE_S) as client,
    ):
        stream, steps = open_account(client, delivery="lossless"), open_account(client)
        stream.session.send({"add": 3})
        chunks = stream.session.chunks(timeout=PATIENCE_S)
        for _ in range(3):
            proxy.swallow()
            with refused("timeout"):
                steps.session.step({"add": 8}, timeout=0.05)
            wait_for(lambda: proxy.swallowed)
            proxy.cut_and_mend()
            steps.check(next(steps.session.chunks(timeout=PATIENCE_S)), add=8)
            steps.step()
            for chunk in islice(chunks, 10):
                stream.check(chunk, add=3)


def test_a_cut_that_outlasts_the_lease_ends_the_session_on_both_sides():
    with (
        tempoact.serve(model="durable_models:Ledger", lease_s=2) as runtime,
        Proxy(runtime.address) as proxy,
        tempoact.connect(proxy.address, timeout=PATIENCE_S) as client,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as operator,
    ):
        account = open_account(client)
        proxy.swallow()
        with refused("disconnected"):
            account.step()
        wait_for(lambda: counter(operator, "closed_lease_expired"))
        wait_for(lambda: workers(operator)["w0"]["states"] == 0)
        proxy.cut_and_mend()
        open_account(client).step()


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_a_restarted_hub_takes_its_sessions_back(end):
    lease = ("--set", f"lease_s={PATIENCE_S}")
    with ExitStack() as stack:
        hub, address = stack.enter_context(bare_hub("Ledger", *lease))
        joined = {
            name: stack.enter_context(running("worker", "--join", address, "--id", name))
            for name in ("left", "right")
        }
        client = stack.enter_context(tempoact.connect(address, timeout=PATIENCE_S))
        ready_workers(client, 2)
        stream, steps = open_account(client, delivery="lossless"), open_account(client, seed=1)
        stream.session.send({"add": 3})
        steps.step(3)

        getattr(hub, end)()
        hub.wait()
        stack.enter_context(bare_hub("Ledger", *lease, bind=address))
        for chunk in islice(stream.session.chunks(timeout=PATIENCE_S), 20):
            stream.check(chunk, add=3)
        wait_for(lambda: counter(client, "adopted") == 2)
        stream.session.close()

        # The new hub began without a journal, so it takes a snapshot even of an idle session.
        wait_for(lambda: record(client, steps.session)["snapshot_index"] == 3)
        ready_workers(client, 2)
        client.migrate(steps.session.id, other_worker(client, steps.session))
        steps.step()
        joined[steps.session.worker].kill()
        steps.step()
        assert record(client, steps.session)["recoveries"] == 1
        client.close()
