"""Tensors between workers, over NCCL between GPUs and Gloo between CPUs. Neither is encrypted.

Each named channel joins one sender to one receiver and has a thread of its own, so a dead peer
costs only that channel. A channel carries its transfers in order, and none after a failure.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from typing import Literal
from weakref import WeakSet

import torch
from torch import Tensor

from tempoact.transport.tensors import endpoints
from tempoact.transport.tensors.rendezvous import RelayStore

Outcome = list[Tensor] | str  # the tensors, or why they did not move

# The most ended channels, and stores for channels not yet begun, to keep. The oldest goes first.
_MAX_REMEMBERED = 1024
# One end may be asked for the next transfer before it has noticed the last one finish.
_MAX_QUEUED = 8
_OVERFLOW = "too many transfers are queued on the channel"
_TIMED_OUT = "the transfer timed out"
_JOIN_S = 1.0
_EXIT_S = 5.0  # longer than the interpreter takes to exit


class TensorChannels:
    """A worker's channels. No call but `close` waits, and each `done` is called exactly once."""

    def __init__(
        self, device: str, host: str, timeout_s: float, publish: Callable[[str, str, bytes], None]
    ) -> None:
        """What one end passes to `publish`, from any thread, must reach the other's `deliver`."""
        self._host = str(ip_address(host))  # refuses a name, which Gloo would look up
        self._timeout_s = timeout_s
        self._publish = publish
        self._device = torch.device("cpu")
        self.backend: Literal["gloo", "nccl"] = "gloo"
        if torch.device(device).type == "cuda":
            self._device = torch.device("cuda", torch.device(device).index or 0)
            self.backend = "nccl"
            endpoints.configure_nccl(host, timeout_s)
        self._lock = threading.Lock()
        self._channels: dict[str, _Channel] = {}
        self._early_stores: dict[str, RelayStore] = {}
        self._ended: deque[str] = deque(maxlen=_MAX_REMEMBERED)
        self._closed = False

    def send(self, name: str, tensors: list[Tensor], done: Callable[[str | None], None]) -> None:
        """Send flat uint8 tensors, which must not change until `done` gets None or a cause."""

        def report(outcome: Outcome) -> None:
            done(outcome if isinstance(outcome, str) else None)

        self._start(name, endpoints.SENDER, lambda: tensors, report)

    def receive(self, name: str, sizes: list[int], done: Callable[[Outcome], None]) -> None:
        """Receive tensors onto this worker's device. `sizes` must be exactly the sender's."""

        def allocate() -> list[Tensor]:
            return [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]

        self._start(name, endpoints.RECEIVER, allocate, done)

    def deliver(self, name: str, key: str, value: bytes) -> None:
        """Take what the peer published, even before this end has heard of the channel."""
        with self._lock:
            if name in self._channels:
                self._channels[name].store.deliver(key, value)
            elif not self._closed and name not in self._ended:
                self._store_for(name).deliver(key, value)

    def poll(self) -> bool:
        """Advance NCCL transfers, on the executor's thread. True if any needs another poll."""
        if self.backend == "gloo":
            return False
        with self._lock:
            busy = [channel for channel in self._channels.values() if channel.busy]
        for channel in busy:
            channel.endpoint.poll()
        return bool(busy)

    def forget(self, name: str) -> None:
        """Free a channel, failing its transfer if it has one."""
        self._end(name, "the channel was abandoned")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            channels = dict(self._channels)
        for name in channels:
            self._end(name, "the channel was closed")
        limit_s = time.monotonic() + _JOIN_S
        for channel in channels.values():
            channel.join(limit_s)

    def _start(
        self,
        name: str,
        rank: int,
        tensors: Callable[[], list[Tensor]],
        done: Callable[[Outcome], None],
    ) -> None:
        transfer = _Transfer(tensors, done, time.monotonic() + self._timeout_s)
        with self._lock:
            if not (self._closed or name in self._ended or name in self._channels):
                store = self._store_for(name)
                del self._early_stores[name]
                end = partial(self._end, name)
                self._channels[name] = _Channel(self._new_endpoint(rank), store, end)
            channel = self._channels.get(name)
            started = channel is not None and channel.start(transfer)
        if not started:
            self._end(name, _OVERFLOW)  # to skip one would match up the wrong transfers
            done(_OVERFLOW if channel else "the channel has ended")

    def _end(self, name: str, why: str) -> None:
        with self._lock:
            self._early_stores.pop(name, None)
            channel = self._channels.pop(name, None)
            if name not in self._ended:
                self._ended.append(name)
        if channel is not None:
            channel.abort(why)

    def _store_for(self, name: str) -> RelayStore:
        if name not in self._early_stores:
            if len(self._early_stores) == _MAX_REMEMBERED:
                del self._early_stores[next(iter(self._early_stores))]
            self._early_stores[name] = RelayStore(partial(self._publish, name))
        return self._early_stores[name]

    def _new_endpoint(self, rank: int) -> endpoints.Endpoint:
        if self.backend == "nccl":
            return endpoints.NcclEndpoint(rank, self._device, self._timeout_s)
        return endpoints.GlooEndpoint(rank, self._host, self._timeout_s)


@dataclass(frozen=True, slots=True)
class _Transfer:
    tensors: Callable[[], list[Tensor]]  # called off the executor, as allocating can be slow
    done: Callable[[Outcome], None]
    deadline_s: float
    over: threading.Event = field(default_factory=threading.Event)

    def finish(self, outcome: Outcome) -> None:
        self.over.set()
        self.done(outcome)


class _Channel:
    """The thread that runs one channel's transfers, each against a deadline."""

    def __init__(
        self, endpoint: endpoints.Endpoint, store: RelayStore, end: Callable[[str], None]
    ) -> None:
        self.endpoint = endpoint
        self.store = store
        self.end = end
        self.deadline_s = 0.0  # of the latest transfer to begin
        self._connected = False
        self._aborted = False
        self._changed = threading.Condition()
        self._pending: deque[_Transfer] = deque()
        self._watchdog: threading.Thread | None = None
        self._thread = threading.Thread(target=self._run, name="tensor-channel", daemon=True)
        self._thread.start()
        _all_channels.add(self)

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def start(self, transfer: _Transfer) -> bool:
        with self._changed:
            if len(self._pending) == _MAX_QUEUED:
                return False
            self._pending.append(transfer)
            self._changed.notify()
        return True

    def abort(self, why: str) -> None:
        with self._changed:
            self._aborted = True
            failed, self._pending = self._pending, deque()
            self._changed.notify()
        self.store.close()
        for transfer in failed:
            transfer.finish(why)

    def join(self, limit_s: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(max(limit_s - time.monotonic(), 0))

    def _run(self) -> None:
        try:
            while not self._aborted:
                self._run_next()
        except Exception as error:
            late = time.monotonic() >= self.deadline_s
            self.end(_TIMED_OUT if late else f"{type(error).__name__}: {error!s:.300}")
        if self._watchdog is not None:
            self._watchdog.join()
        self.endpoint.close()

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._aborted or self.busy)
            if self._aborted:
                return
            transfer = self._pending[0]
        self.deadline_s = transfer.deadline_s
        # Neither backend keeps to a deadline at every stage, so a second thread does.
        self._watchdog = threading.Thread(
            target=self._watch, args=(transfer,), name="tensor-channel-watchdog", daemon=True
        )
        self._watchdog.start()

        if not self._connected:
            self.endpoint.connect(self.store)
            self._connected = True
        tensors = transfer.tensors()
        if not self._aborted:
            self.endpoint.move([tensor for tensor in tensors if len(tensor)], transfer.deadline_s)

        with self._changed:
            if self._aborted:
                return
            self._pending.popleft()
        transfer.finish(tensors)
        self._watchdog.join()

    def _watch(self, transfer: _Transfer) -> None:
        if not transfer.over.wait(transfer.deadline_s - time.monotonic()):
            self.end(_TIMED_OUT)
        if self._aborted:
            self.endpoint.interrupt()


_all_channels: WeakSet[_Channel] = WeakSet()


@atexit.register
def _leave_torch() -> None:
    """Get threads out of torch: one that returns while the interpreter exits aborts the process.

    A wait that cannot be interrupted returns at its deadline. If that is far off, we exit first.
    """
    channels = list(_all_channels)
    for channel in channels:
        channel.end("the process is exiting")
    limit_s = time.monotonic() + _JOIN_S
    for channel in sorted(channels, key=lambda channel: channel.deadline_s):
        if channel.deadline_s < limit_s + _EXIT_S:
            limit_s = max(limit_s, channel.deadline_s + _JOIN_S)
        channel.join(limit_s)
