"""A client that loses its connection, and a hub that is restarted."""

import socket
import threading
from contextlib import ExitStack, suppress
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
from support import PATIENCE_S, wait_for

import tempoact


class Proxy:
    """Forwards TCP on loopback. A cut loses whatever was on its way."""

    def __init__(self, address):
        self.swallowed = False
        self._swallowing = False
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def swallow(self):
        self.swallowed, self._swallowing = False, True

    def cut_and_mend(self):
        sockets, self._sockets = self._sockets, []
        _hang_up(*sockets)
        self._swallowing = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener, *self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if self._swallowing:
                    self.swallowed = True
                    break
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError), each:
            each.shutdown(socket.SHUT_RDWR)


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
