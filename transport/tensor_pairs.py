"""One end of a two-rank process group: all that differs between Gloo and NCCL."""

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tempoact.transport.rendezvous import RelayStore

SENDER, RECEIVER = 0, 1

# A launch blocks once CUDA's queue is full, and the executor's thread must not.
_MAX_IN_FLIGHT = 256


class Pair(Protocol):
    """Calls run on the pair's own thread, and may block, unless they say otherwise."""

    def connect(self, store: RelayStore) -> None: ...

    def move(self, tensors: list[Tensor], deadline_s: float) -> None:
        """Send or fill `tensors`, none of them empty. The deadline is on the monotonic clock."""

    def poll(self) -> None:
        """Advance `move`, on the executor's thread, without blocking."""

    def interrupt(self) -> None:
        """Make `move` raise, from another thread."""

    def close(self) -> None: ...


class GlooPair:
    def __init__(self, rank: int, host: str, timeout_s: float) -> None:
        self._rank = rank
        self._host = host
        self._timeout_s = timeout_s
        self._group: Any = None

    def connect(self, store: RelayStore) -> None:
        # Only these private options choose the address; the default looks up the host's name.
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self._host, lazy_init=False)]
        options._timeout = timedelta(seconds=self._timeout_s)
        options._threads = 1
        self._group = gloo(store, self._rank, 2, options)

    def move(self, tensors: list[Tensor], deadline_s: float) -> None:
        for work in [_post(self._group, self._rank, tensor.cpu()) for tensor in tensors]:
            # To torch, a timeout of zero means none.
            work.wait(timedelta(seconds=max(deadline_s - time.monotonic(), 0.001)))

    def poll(self) -> None:
        pass

    def interrupt(self) -> None:
        # Gloo has no abort, but any timeout closes the connection and fails the other waits,
        # except that for a tensor already under way, which lasts until its deadline.
        if self._group is not None:
            with suppress(RuntimeError):
                unused_tag = 1
                work = self._group.recv([torch.empty(1)], 1 - self._rank, unused_tag)
                work.wait(timedelta(milliseconds=1))

    def close(self) -> None:
        self._group = None


class NcclPair:
    """The executor issues the transfers, as NCCL wants one issuing thread for each device.

    Aborting is left to the pair's thread: the executor may be stuck behind the very kernel that
    waits for a dead peer.
    """

    def __init__(self, rank: int, device: torch.device, timeout_s: float) -> None:
        self._rank = rank
        self._device = device
        self._timeout_s = timeout_s
        self._group: Any = None
        self._stream: Any = None
        self._lock = threading.Lock()  # an abort is safe only while no thread is inside NCCL
        self._unissued: deque[Tensor] = deque()
        self._in_flight: deque[Any] = deque()
        self._settled = threading.Event()  # clear while `move` waits for `poll`
        self._settled.set()
        self._failure: Exception | None = None

    def connect(self, store: RelayStore) -> None:
        torch.cuda.set_device(self._device)
        self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # or a dead peer would hold this thread inside NCCL for good
        options._timeout = timedelta(seconds=2 * self._timeout_s)  # our deadline comes first
        self._group = dist.ProcessGroupNCCL(store, self._rank, 2, options)
        self._group.eager_connect_single_device(self._device)
        # A pair's first transfer blocks while NCCL connects, so it alone is issued from here.
        with torch.cuda.stream(self._stream):
            greeting = torch.empty(1, dtype=torch.uint8, device=self._device)
            self._in_flight.append(_post(self._group, self._rank, greeting))

    def move(self, tensors: list[Tensor], deadline_s: float) -> None:
        staged = [self._stage(tensor) for tensor in tensors]
        with self._lock:
            if self._failure is None:
                self._unissued.extend(staged)
                self._settled.clear()
        self._settled.wait()
        if self._failure is not None:
            raise self._failure

    def poll(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._settled.is_set():
                self._advance()
        except RuntimeError as error:
            self._failure = error
            self._settled.set()
        finally:
            self._lock.release()

    def interrupt(self) -> None:
        with self._lock:
            self._failure = ConnectionAbortedError("the transfer was interrupted")
            self._settled.set()

    def close(self) -> None:
        with self._lock:
            if self._group is not None:
                self._group.abort()  # a shutdown would wait for the peer
            self._group = None
            self._unissued.clear()
            self._in_flight.clear()

    def _stage(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        with torch.cuda.stream(self._stream):
            return tensor.to(self._device)

    def _advance(self) -> None:
        executor_stream = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            while self._in_flight and self._in_flight[0].is_completed():
                self._in_flight.popleft().wait()  # failed work is complete too; this raises for it
            if self._unissued:
                # Kernels still queued may write what we send, or use the memory we receive into.
                self._stream.wait_stream(executor_stream)
            while self._unissued and len(self._in_flight) < _MAX_IN_FLIGHT:
                self._in_flight.append(_post(self._group, self._rank, self._unissued.popleft()))
        if not self._in_flight:
            self._settled.set()


def configure_nccl(host: str, timeout_s: float) -> None:
    """Set what torch and NCCL read only from the environment, before the first group exists."""
    os.environ.update(
        # By default, torch answers a failed transfer by ending the process.
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
        TORCH_NCCL_ENABLE_MONITORING="0",
        TORCH_NCCL_RETHROW_CUDA_ERRORS="0",
        # These would poll the store from torch's own threads.
        TORCH_NCCL_DUMP_ON_TIMEOUT="0",
        TORCH_NCCL_PROPAGATE_ERROR="0",
        TORCH_NCCL_BLOCKING_WAIT="0",
        TORCH_NCCL_NONBLOCKING_TIMEOUT=str(math.ceil(timeout_s)),
    )
    address = ip_address(host)
    if address.is_loopback:
        os.environ.update(
            NCCL_SOCKET_IFNAME="=lo",
            NCCL_SOCKET_FAMILY="AF_INET" if address.version == 4 else "AF_INET6",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
        )


def _post(group: Any, rank: int, tensor: Tensor) -> Any:
    """Start one transfer. Both ends match them up by their order."""
    return group.send([tensor], RECEIVER, 0) if rank == SENDER else group.recv([tensor], SENDER, 0)
