"""A large state's snapshot, stopped at each of its slow stages, on a worker's real threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from durable_support import Account, open_account, serving
from support import PATIENCE_S

from tempoact.actors.worker.transfers import LARGE_BYTES
from tempoact.kernels.state.buffers import BufferPool
from tempoact.kernels.state.snapshot import Encoder


@pytest.mark.parametrize(("owner", "stage"), [(BufferPool, "prepare"), (Encoder, "seal")])
def test_it_holds_up_neither_its_own_session_nor_a_small_one(monkeypatch, owner, stage):
    reached, may_go_on, original = threading.Event(), threading.Event(), getattr(owner, stage)

    def stopped(*arguments):
        if not reached.is_set():
            reached.set()
            may_go_on.wait(PATIENCE_S)
        return original(*arguments)

    monkeypatch.setattr(owner, stage, stopped)
    with serving("Ledger") as client, ThreadPoolExecutor(1) as pool:
        large, small = open_account(client, {"bytes": LARGE_BYTES}), open_account(client)
        large.step()
        before = large.total, large.index
        forking = pool.submit(large.session.fork)
        assert reached.wait(PATIENCE_S)
        large.step(3)
        Account(small.session.fork()).step()
        assert not forking.done()
        may_go_on.set()
        copied_at = before if stage == "seal" else (large.total, large.index)
        Account(forking.result(), *copied_at).step()
