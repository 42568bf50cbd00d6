"""Run as a script, this file is the peer process: it takes orders and reports in JSON lines."""

import contextlib
import gc
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tempoact.transport.tensors import endpoints
from tempoact.transport.tensors.channels import TensorChannels

HOST = "127.0.0.1"
PATIENCE_S = 60
SIZES = [5, 0, 2**20 + 1, 1]


def pattern(sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (size,), dtype=torch.uint8, generator=generator) for size in sizes]


def same(tensors, expected):
    assert not isinstance(tensors, str), tensors
    return all(torch.equal(a.cpu(), b) for a, b in zip(tensors, expected, strict=True))


def until(condition):
    limit = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < limit
        time.sleep(0.001)


def channel_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tensor-channel")]


def start(channels, verb, group, argument):
    """Start a transfer; return a function that polls, as an executor would, for its outcome."""
    outcomes = queue.Queue()
    getattr(channels, verb)(group, argument, outcomes.put)

    def outcome():
        until(lambda: not (channels.poll() or outcomes.empty()))
        [only] = outcomes.queue
        return only

    outcome.ready = lambda: not outcomes.empty()
    return outcome


def serve_as_peer(device):
    def report(*message):
        os.write(1, json.dumps(message).encode() + b"\n")

    def echo(group, sizes):
        tensors = start(channels, "receive", f"to {group}", sizes)()
        start(channels, "send", f"from {group}", tensors)()

    channels = TensorChannels(device, HOST, PATIENCE_S, lambda g, k, v: report(g, k, v.hex()))
    executor = ThreadPoolExecutor(1)
    orders = {
        "deliver": lambda group, key, value: channels.deliver(group, key, bytes.fromhex(value)),
        "echo": lambda *arguments: executor.submit(echo, *arguments),
        "send": lambda group, size: start(
            channels, "send", group, [torch.ones(size, dtype=torch.uint8)]
        ),
        "receive": lambda group, size: start(channels, "receive", group, [size]),
        "close": channels.close,
    }
    report()
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        orders[verb](*arguments)


class Peer:
    def __init__(self, device="cpu"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-I", __file__, device], **pipes)
        self.channels = None
        self.ready = threading.Event()
        self.relay = threading.Thread(target=self._relay)
        self.relay.start()

    def _relay(self):
        for line in self.process.stdout:
            if line.startswith(b'["'):  # NCCL may log here too
                group, key, value = json.loads(line)
                self.channels.deliver(group, key, bytes.fromhex(value))
            self.ready.set()

    def order(self, *message):
        os.write(self.process.stdin.fileno(), json.dumps(message).encode() + b"\n")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack
    until(lambda: not channel_threads())


@pytest.fixture
def connect(cleanup):
    """Make channels to new peer processes. A group's name ends with its peer's number."""

    def connect(count=1, timeout_s=PATIENCE_S, devices=("cpu", "cpu")):
        peers = [Peer(devices[1]) for _ in range(count)]

        def publish(group, key, value):
            peers[int(group[-1])].order("deliver", group, key, value.hex())

        channels = TensorChannels(devices[0], HOST, timeout_s, publish)
        for peer in peers:
            peer.channels = channels
            cleanup.enter_context(peer.process)
            cleanup.callback(peer.relay.join)
            cleanup.callback(peer.process.kill)
        cleanup.callback(channels.close)
        assert all(peer.ready.wait(PATIENCE_S) for peer in peers)
        return channels, *peers

    return connect


@pytest.fixture
def ends(cleanup):
    """Two ends in this process, still over real Gloo."""
    first = TensorChannels("cpu", HOST, 2 * PATIENCE_S, lambda *entry: second.deliver(*entry))
    second = TensorChannels("cpu", HOST, 2 * PATIENCE_S, first.deliver)
    cleanup.callback(first.close)
    cleanup.callback(second.close)
    return first, second


def echoes(channels, peer, name, tensors):
    sizes = [len(tensor) for tensor in tensors]
    peer.order("echo", name, sizes)
    assert start(channels, "send", f"to {name}", tensors)() is None
    return same(start(channels, "receive", f"from {name}", sizes)(), [t.cpu() for t in tensors])


def greet(sender, receiver, group):
    sent = start(sender, "send", group, pattern(SIZES))
    return same(start(receiver, "receive", group, SIZES)(), pattern(SIZES)) and sent() is None


def test_one_group_carries_many_transfers_between_processes(connect):
    channels, peer = connect()
    assert channels.backend == "gloo"
    for seed, sizes in enumerate([SIZES] * 30 + [[], [0], [3] * 500, [2**25]]):
        assert echoes(channels, peer, "0", pattern(sizes, seed))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("deceived", [endpoints.SENDER, endpoints.RECEIVER])
def test_an_end_that_reaches_the_port_but_has_not_read_the_store_is_refused(cleanup, deceived):
    def relay(to, group, key, value):
        hidden = key == f"password for {deceived}"
        ends[to].deliver(group, key, bytes(len(value)) if hidden else value)

    ends = [TensorChannels("cpu", HOST, PATIENCE_S, partial(relay, to)) for to in (1, 0)]
    for end in ends:
        cleanup.callback(end.close)
    sent = start(ends[endpoints.SENDER], "send", "0", pattern(SIZES))
    received = start(ends[endpoints.RECEIVER], "receive", "0", SIZES)
    assert "other than the peer" in (sent, received)[deceived]()
    assert isinstance(received(), str)


def test_a_peer_killed_in_mid_transfer_costs_only_its_own_pair(connect, monkeypatch):
    channels, doomed, healthy = connect(2, timeout_s=5)
    size = 2**27
    target = torch.zeros(size, dtype=torch.uint8)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda n, **kw: target if n == size else empty(n, **kw))
    received = start(channels, "receive", "0", [size])
    doomed.order("send", "0", size)
    until(lambda: target[0] or received.ready())
    doomed.process.send_signal(signal.SIGKILL)

    assert echoes(channels, healthy, "1", pattern(SIZES))
    outcome = received()
    if not isinstance(outcome, str):  # the last byte beat the signal; the next transfer cannot
        outcome = start(channels, "receive", "0", [1])()
    assert isinstance(outcome, str)
    assert start(channels, "receive", "0", [1])() == "the channel has ended"
    assert echoes(channels, healthy, "1", pattern(SIZES))


@pytest.mark.parametrize("closes", [True, False])
def test_a_process_exits_cleanly_with_transfers_waiting(connect, closes):
    channels, peer = connect()
    assert echoes(channels, peer, "0", pattern(SIZES))
    peer.order("receive", "to 0", 1)
    peer.order("send", "unanswered 0", 1)
    assert echoes(channels, peer, "idle 0", pattern(SIZES))
    if closes:
        peer.order("close")
    peer.process.stdin.close()
    assert peer.process.wait(PATIENCE_S / 2) == 0


def test_a_peer_that_never_comes_is_a_timeout(cleanup):
    channels = TensorChannels("cpu", HOST, 0.05, lambda *entry: None)
    assert "timed out" in start(channels, "send", "g", pattern([1]))()


def test_the_rendezvous_may_arrive_before_the_transfer(cleanup):
    entries = queue.Queue()
    first = TensorChannels("cpu", HOST, PATIENCE_S, lambda *entry: entries.put(entry))
    second = TensorChannels("cpu", HOST, PATIENCE_S, first.deliver)
    cleanup.callback(first.close)
    cleanup.callback(second.close)
    sent = start(first, "send", "g", pattern(SIZES))
    for _ in ("its password", "its address"):
        second.deliver(*entries.get(timeout=PATIENCE_S))
    assert same(start(second, "receive", "g", SIZES)(), pattern(SIZES))
    assert sent() is None


@pytest.mark.parametrize("connected", [False, True])
def test_forget_fails_the_transfer_and_frees_the_group_before_its_deadline(ends, connected):
    first, second = ends
    if connected:
        assert greet(first, second, "g")
    received = start(second, "receive", "g", [1])
    assert greet(first, second, "other")
    for channels in ends[::-1]:
        channels.forget("g")
        channels.forget("other")
    assert received() == "the channel was abandoned"
    until(lambda: not channel_threads())
    assert start(first, "send", "g", [])() == "the channel has ended"
    assert greet(first, second, "new")


def test_queued_transfers_keep_their_order(ends):
    sent = [start(ends[0], "send", "g", pattern(SIZES, seed)) for seed in range(3)]
    for seed in range(3):
        assert same(start(ends[1], "receive", "g", SIZES)(), pattern(SIZES, seed))
    assert [outcome() for outcome in sent] == [None] * 3


def test_too_long_a_queue_fails_the_whole_channel(ends):
    sent = [start(ends[0], "send", "g", pattern([1])) for _ in range(9)]
    assert all("too many transfers" in outcome() for outcome in sent)


def test_close_answers_every_transfer(ends):
    channels, _ = ends
    sent = start(channels, "send", "g", pattern([1]))
    channels.close()
    assert sent() == "the channel was closed"
    assert start(channels, "send", "new", [])() == "the channel has ended"


def test_an_idle_group_holds_no_tensors(ends):
    tensors = pattern([9])
    reference = weakref.ref(tensors[0])
    sent = start(ends[0], "send", "g", tensors)
    del tensors
    assert same(start(ends[1], "receive", "g", [9])(), pattern([9]))
    assert sent() is None
    until(lambda: reference() is None)


def test_a_host_name_is_refused_rather_than_looked_up():
    with pytest.raises(ValueError, match="IPv4 or IPv6"):
        TensorChannels("cpu", "localhost", 1, print)


class FakeWork:
    def __init__(self):
        self.thread = threading.current_thread()
        self.completed = False
        self.error = None

    def is_completed(self):
        return self.completed

    def wait(self):
        assert self.completed, "it would block"
        if self.error:
            self.aborted_on = threading.current_thread()  # as torch's does, before it raises
            raise RuntimeError(self.error)


@pytest.fixture
def nccl(monkeypatch, cleanup):
    """Stand-ins for CUDA and NCCL. They check our own logic, and nothing about theirs."""
    fake = SimpleNamespace(works=[], aborted=threading.Event(), send_error=None)

    class Group:
        Options = staticmethod(lambda **given: SimpleNamespace(config=SimpleNamespace(), **given))
        abort = fake.aborted.set

        def __init__(self, store, rank, size, options):
            assert options.config.blocking == 0 and options.is_high_priority_stream

        def eager_connect_single_device(self, device):
            pass

        def send(self, tensors, peer, tag):
            if fake.works and fake.send_error:
                raise RuntimeError(fake.send_error)
            fake.works.append(FakeWork())
            return fake.works[-1]

    def channels(timeout_s=PATIENCE_S, host=HOST, device="cuda:0"):
        made = TensorChannels(device, host, timeout_s, print)
        cleanup.callback(made.close)
        return made

    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Group, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority=0: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: None)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    fake.channels = channels
    return fake


def test_a_channels_thread_chooses_its_gpu_before_it_uses_one(nccl, monkeypatch):
    current, used = threading.local(), []

    def use(*_, **__):
        used.append(getattr(current, "index", 0))
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "set_device", lambda to: setattr(current, "index", to.index))
    for name in ("Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, use)
    start(nccl.channels(device="cuda:1"), "send", "g", pattern([1]))
    until(lambda: len(used) == 3)  # the stream is made, and entered to greet and to send
    assert used == [1, 1, 1]


def test_nccl_is_issued_by_the_polling_thread_a_window_at_a_time(nccl, monkeypatch):
    monkeypatch.setattr(endpoints, "_MAX_IN_FLIGHT", 3)
    channels = nccl.channels()
    sent = start(channels, "send", "g", pattern([1, 0, 1, 1, 1]))
    for issued in (4, 5):  # counting the greeting
        until(lambda: channels.poll() and len(nccl.works) >= issued)  # noqa: B023
        assert channels.poll()
        assert (len(nccl.works), sent.ready()) == (issued, False)
        for work in nccl.works:
            work.completed = True
    assert sent() is None
    assert {work.thread for work in nccl.works[1:]} == {threading.current_thread()}
    assert not nccl.aborted.is_set()


def test_an_nccl_error_aborts_the_pair_off_the_executors_thread(nccl):
    channels = nccl.channels()
    sent = start(channels, "send", "g", pattern([1]))
    until(lambda: channels.poll() and len(nccl.works) == 2)
    for work in nccl.works:
        work.error, work.completed = "remote process exited", True
    assert "remote process exited" in sent()
    assert nccl.aborted.wait(PATIENCE_S)
    assert nccl.works[0].aborted_on.name == "tensor-channel"


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("failure", ["issue", "work", "interruption"])
def test_a_failed_nccl_transfer_frees_its_tensors_at_once(nccl, no_collector, failure):
    channels, tensors = nccl.channels(), pattern([1])
    reference = weakref.ref(tensors[0])
    nccl.send_error = "the communicator is broken" if failure == "issue" else None
    sent = start(channels, "send", "g", tensors)
    del tensors
    until(lambda: (channels.poll() and len(nccl.works) == 2) or sent.ready())
    if failure == "work":
        for work in nccl.works:
            work.error, work.completed = "remote process exited", True
    elif failure == "interruption":
        channels.forget("g")
    assert isinstance(sent(), str)
    until(lambda: not channel_threads())
    assert reference() is None


def test_a_failed_gloo_transfer_frees_its_tensors_at_once(ends, no_collector):
    assert greet(*ends, "g")
    tensors = pattern([9])
    reference = weakref.ref(tensors[0])
    sent = start(ends[0], "send", "g", tensors)
    del tensors
    for channels in ends:
        channels.forget("g")
    assert isinstance(sent(), str)
    until(lambda: not channel_threads())
    assert reference() is None


def test_an_nccl_timeout_aborts_the_pair_even_if_the_executor_is_stuck(nccl):
    sent = start(nccl.channels(timeout_s=0.05), "send", "g", pattern([1]))
    assert nccl.aborted.wait(PATIENCE_S)
    assert "timed out" in sent()


def test_nccl_may_not_end_the_process_hold_up_the_executor_or_leave_loopback(nccl):
    assert nccl.channels().backend == "nccl"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] == "0"
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs, one for each rank")
def test_real_nccl_moves_tensors_and_outlives_its_peer(connect):
    channels, peer = connect(timeout_s=20, devices=("cuda:0", "cuda:1"))
    for seed in range(10):
        on_host, *rest = pattern([*SIZES, 2**26], seed)
        assert echoes(channels, peer, "0", [on_host, *(tensor.to("cuda:0") for tensor in rest)])
    received = start(channels, "receive", "from 0", [2**26])
    peer.process.kill()
    assert isinstance(received(), str)
    assert torch.ones(3, device="cuda:0").sum().item() == 3


if __name__ == "__main__":
    serve_as_peer(sys.argv[1])
