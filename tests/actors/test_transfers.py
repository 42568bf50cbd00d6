"""Exports, with side threads that run when the test says so. No GPU is involved."""

from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tempoact
from tempoact.actors import pieces
from tempoact.actors.messages import local
from tempoact.actors.pieces import Snapshot, as_parts, as_payloads
from tempoact.actors.worker import transfers
from tempoact.actors.worker.transfers import Exporter, prepare_copy, stage
from tempoact.kernels.device.backends import CudaDevice, Device
from tempoact.kernels.state import buffers, leaves, skeletons, snapshot
from tempoact.kernels.state.buffers import BufferPool

SMALL, LARGE = 100, 2**16


class Plain(tempoact.Model):
    open = step = None


class Accelerator(Device):
    def __init__(self, room_bytes):
        super().__init__()
        self.room_bytes = room_bytes

    def has_room_to_copy(self, nbytes):
        return nbytes <= self.room_bytes


class Bench:
    channels = None

    def __init__(self, device=None):
        self.buffers = BufferPool()
        self.tasks = defaultdict(deque)
        self.heard = defaultdict(list)
        self.exporter = Exporter(Plain(), device or Device(), self, "Plain")

    def emit(self, envelopes):
        for address, message in envelopes:
            self.heard[address].append(message)

    def offload(self, side_thread, task):
        self.tasks[side_thread].append(task)

    def run(self, *side_threads):
        for side_thread in side_threads:
            while self.tasks[side_thread]:
                self.emit(filter(None, [self.tasks[side_thread].popleft()()]))

    def export(self, address, state, buffer=None):
        job = local.CopyOut(address, 1, 7, None, nbytes=0, buffer=buffer)
        self.exporter.copy_out(job, state)

    def kinds(self, address):
        return [type(message) for message in self.heard[address]]

    def file(self, address):
        return b"".join(as_parts(self.heard[address][-1].pieces))


def file_of(state):
    return b"".join(snapshot.encode(*skeletons.flatten(state), fingerprint="Plain", index=7))


def ones(nbytes):
    return {"cache": np.ones(nbytes, np.uint8)}


@pytest.fixture(autouse=True)
def small_threshold(monkeypatch):
    monkeypatch.setattr(transfers, "LARGE_BYTES", LARGE)


@pytest.fixture
def tensors_count_as_on_a_device(monkeypatch):
    def describe(value, path):
        spec, leaf = leaves.describe(value, path)
        return spec._replace(on_accelerator=spec.kind == "tensor"), leaf

    monkeypatch.setattr(skeletons, "describe", describe)


def test_a_state_may_change_as_soon_as_it_is_copied():
    bench, state = Bench(), ones(LARGE)
    bench.export("a", state)
    assert bench.kinds("a") == []
    bench.run("large copies")
    assert bench.kinds("a") == [local.Copied]
    state["cache"][:] = 2
    bench.run("large states")
    assert bench.kinds("a") == [local.Copied, local.CopiedOut]
    assert bench.file("a") == file_of(ones(LARGE))


def test_neither_a_small_state_nor_a_copy_waits_for_hashing():
    bench = Bench()
    bench.export("first", ones(LARGE))
    bench.run("large copies")
    bench.export("second", ones(LARGE))
    bench.export("small", ones(SMALL))
    bench.run("small states")
    assert bench.kinds("small") == [local.Copied, local.CopiedOut] and not bench.kinds("second")
    bench.run("large copies")
    assert bench.kinds("first") == bench.kinds("second") == [local.Copied]


def test_a_small_state_is_not_decoded_behind_a_large_one():
    bench = Bench()
    for address, nbytes in {"large": LARGE, "small": SMALL}.items():
        stage(local.Stage(address, "Plain", as_payloads([file_of(ones(nbytes))])), bench)
    bench.run("small states")
    assert (bench.kinds("large"), bench.kinds("small")) == ([], [local.Staged])


def test_a_snapshot_that_is_kept_is_never_overwritten_and_a_used_buffer_leaves_no_trace():
    bench, states = Bench(), [{"cache": np.full(LARGE + 9 - n, n, np.uint8)} for n in range(3)]
    starts = []
    for number, state in enumerate(states):
        if number == 2:
            del bench.heard[1]
        bench.export(number, state)
        bench.run("large copies", "large states")
        assert bench.file(number) == file_of(state) and bench.file(0) == file_of(states[0])
        starts.append(np.asarray(as_parts(bench.heard[number][-1].pieces)[0]).ctypes.data)
    assert starts[0] != starts[1] == starts[2]


@pytest.mark.parametrize(("nbytes", "fits"), [(LARGE, True), (3 * LARGE, False), (SMALL, False)])
def test_a_prepared_buffer_is_used_if_the_state_still_fits_it(nbytes, fits):
    bench = Bench()
    prepare_copy(local.PrepareCopy("a", LARGE), bench)
    bench.run("large states")
    buffer = bench.heard["a"].pop().buffer
    bench.export("a", ones(nbytes), buffer)
    bench.run("small states", "large copies", "large states")
    assert bench.file("a") == file_of(ones(nbytes))
    assert np.shares_memory(buffer, as_parts(bench.heard["a"][-1].pieces)[0]) == fits


def test_a_host_without_room_fails_the_export_and_says_why(monkeypatch):
    monkeypatch.setattr(buffers, "available_host_bytes", lambda: 0)
    bench = Bench()
    prepare_copy(local.PrepareCopy("a", LARGE), bench)
    bench.export("a", ones(LARGE))
    bench.run("large states", "large copies")
    prepared, failed = bench.heard["a"]
    assert prepared.buffer is None and failed.code == "at_capacity"


def test_a_device_with_room_releases_the_session_at_once(tensors_count_as_on_a_device):
    bench, state = Bench(Accelerator(LARGE * 4)), [torch.rand(LARGE // 4, 4).T, np.ones(3)]
    expected = file_of(state)
    bench.export("a", state)
    assert bench.kinds("a") == [local.Copied]
    for leaf in state:
        leaf *= 0
    bench.run("large states")
    assert bench.file("a") == expected


@pytest.mark.parametrize("why", ["no room", "out of memory", "mostly on the host"])
def test_otherwise_the_copy_goes_to_the_host(tensors_count_as_on_a_device, monkeypatch, why):
    def fail(_):
        raise torch.OutOfMemoryError

    if why == "out of memory":
        monkeypatch.setattr(transfers, "clone", fail)
    bench = Bench(Accelerator(0 if why == "no room" else 4 * LARGE))
    state = [torch.ones(LARGE), ones(LARGE if why == "mostly on the host" else SMALL)]
    bench.export("a", state)
    assert bench.kinds("a") == []
    bench.run("large copies", "large states")
    assert bench.file("a") == file_of(state)


def test_the_clone_of_a_fake_cuda_tensor_stays_on_its_device():
    with FakeTensorMode():
        copy = leaves.clone(torch.empty(2, 3, dtype=torch.bfloat16, device="cuda:0"))
    assert (str(copy.device), copy.dtype, copy.shape) == ("cuda:0", torch.bfloat16, (2, 3))


@pytest.mark.parametrize(("sharers", "most_bytes"), [(1, 25), (2, 15)])
def test_a_copy_on_a_gpu_leaves_as_much_again_free(sharers, most_bytes):
    device = CudaDevice.__new__(CudaDevice)
    Device.__init__(device, "cuda:0", sharers)
    device._cuda = SimpleNamespace(
        mem_get_info=lambda: (40, 100), memory_reserved=lambda: 30, memory_allocated=lambda: 20
    )
    assert device.has_room_to_copy(most_bytes) and not device.has_room_to_copy(most_bytes + 1)


def test_a_large_snapshot_keeps_its_pieces_but_not_the_memory_that_they_came_in(monkeypatch):
    monkeypatch.setattr(pieces, "_BLOCK_BYTES", 100)
    chance = np.random.default_rng(0)
    parts = [bytearray(chance.bytes(size)) for size in (0, 60, 40, 70, 250, 1)]
    expected = [bytes(part) for part in parts]
    gathered = Snapshot(sum(map(len, parts)))
    for part, piece in zip(parts, as_payloads(parts), strict=True):
        gathered.add(piece)
        part[:] = bytes(len(part))
    assert gathered.complete and as_parts(gathered.pieces) == expected
