"""One end of a channel, which is a process group of two ranks. Gloo and NCCL differ only here."""

import logging
import math
import os
import secrets
import threading
import time
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, Protocol

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from tempoact.transport.tensors.rendezvous import RelayStore

_log = logging.getLogger("tempoact.worker")

SENDER, RECEIVER = 0, 1

# A launch blocks once CUDA's queue is full, and the executor's thread must not.
_MAX_IN_FLIGHT = 256
_PASSWORD_BYTES = 16


class Endpoint(Protocol):
    """Calls run on the channel's own thread, and may block, unless they say otherwise."""

    def connect(self, store: RelayStore) -> None: ...

    def move(self, tensors: list[Tensor], deadline_s: float) -> None:
        """Send or fill `tensors`, none of them empty. The deadline is on the monotonic clock."""

    def poll(self) -> None:
        """Advance `move`, on the executor's thread, without blocking."""

    def interrupt(self) -> None:
        """Make `move` raise, from another thread."""

    def close(self) -> None: ...


class GlooEndpoint:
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
        peer, password = 1 - self._rank, secrets.token_bytes(_PASSWORD_BYTES)
        store.set(f"password for {self._rank}", password)
        self._group = gloo(store, self._rank, 2, options)
        # Unlike NCCL, Gloo takes whoever reaches its port first. Only the peer reads the store.
        theirs = torch.tensor(list(store.get(f"password for {peer}")), dtype=torch.uint8)
        shown = torch.zeros(_PASSWORD_BYTES, dtype=torch.uint8)
        for work in (self._group.send([theirs], peer, 0), self._group.recv([shown], peer, 0)):
            work.wait()
        if bytes(shown.tolist()) != password:
            raise ConnectionRefusedError("something other than the peer has connected")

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


class NcclEndpoint:
    """The executor issues the transfers, as NCCL wants one issuing thread for each device.

    Aborting is left to the channel's thread: the executor may be stuck behind the very kernel that
    waits for a dead peer. So is waiting for work, since torch aborts there if the work has failed.
    """

    def __init__(self, rank: int, device: torch.device, timeout_s: float) -> None:
        self._rank = rank
        self._device = device
        self._timeout_s = timeout_s
        self._group: Any = None
        self._stream: Any = None
        self._lock = threading.Lock()  # an abort is safe only while no thread is inside NCCL
        self._unissued: list[Tensor] = []
        self._issued: list[Any] = []
        self._idle = threading.Event()  # clear while `move` waits for `poll`
        self._idle.set()
        self._failure: str | None = None  # an exception's traceback would keep the tensors

    def connect(self, store: RelayStore) -> None:
        torch.cuda.set_device(self._device)
        # torch deals out streams in turn, from a pool for each priority. With the high one, a
        # channel that waits for a dead peer never shares a stream with the copies of frames.
        self._stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.blocking = 0  # or a dead peer would hold this thread inside NCCL for good
        options._timeout = timedelta(seconds=2 * self._timeout_s)  # our deadline comes first
        self._group = dist.ProcessGroupNCCL(store, self._rank, 2, options)
        self._group.eager_connect_single_device(self._device)
        # A channel's first transfer blocks while NCCL connects, so it alone is issued from here.
        with torch.cuda.stream(self._stream):
            greeting = torch.empty(1, dtype=torch.uint8, device=self._device)
            self._issued.append(_post(self._group, self._rank, greeting))

    def move(self, tensors: list[Tensor], deadline_s: float) -> None:
        with torch.cuda.stream(self._stream):
            staged = [tensor.to(self._device) for tensor in tensors]
            for start in range(0, len(staged), _MAX_IN_FLIGHT):
                self._move_together(staged[start : start + _MAX_IN_FLIGHT])

    def poll(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._idle.is_set():
                self._advance()
        except RuntimeError as error:
            self._failure = str(error)
            self._idle.set()
        finally:
            self._lock.release()

    def interrupt(self) -> None:
        with self._lock:
            self._failure = "the transfer was interrupted"
            self._idle.set()

    def close(self) -> None:
        with self._lock:
            if self._group is not None:
                self._group.abort()  # a shutdown would wait for the peer
            self._group = None
            self._unissued.clear()
            self._issued.clear()

    def _move_together(self, tensors: list[Tensor]) -> None:
        with self._lock:
            if self._failure is None:
                self._unissued = tensors
                self._idle.clear()
        self._idle.wait()
        with self._lock:
            if self._failure is not None:
                raise ConnectionAbortedError(self._failure)
            for work in self._issued:
                work.wait()  # failed work is complete too; this raises for it
            self._issued.clear()

    def _advance(self) -> None:
        if self._unissued:
            # Kernels still queued may write what we send, or use the memory we receive into.
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                self._issued += [_post(self._group, self._rank, each) for each in self._unissued]
            self._unissued.clear()
        if self._issued[-1].is_completed():  # they run in order, and a failure fails them all
            self._idle.set()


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
        # For each failed tensor, torch's watchdog sleeps four times this long, a minute by default.
        # Meanwhile it holds a lock that the executor needs in order to issue the next.
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="0",
        TORCH_NCCL_BLOCKING_WAIT="0",
        TORCH_NCCL_NONBLOCKING_TIMEOUT=str(math.ceil(timeout_s)),
    )
    address = ip_address(host)
    # NCCL takes no address, only an interface and a family. "=" asks for that very name.
    family = "AF_INET" if address.version == 4 else "AF_INET6"
    if address.is_loopback:
        os.environ.update(
            NCCL_SOCKET_IFNAME="=lo",
            NCCL_SOCKET_FAMILY=family,
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
        )
    elif "NCCL_SOCKET_IFNAME" not in os.environ:  # the operator's choice stands
        if interface := _interface_with(str(address)):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
            os.environ.setdefault("NCCL_SOCKET_FAMILY", family)
        else:
            _log.warning("no interface has the link_host %s, so NCCL chooses one itself", host)


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if address.partition("%")[0] in (each.address.partition("%")[0] for each in entries):
            return name
    return None


def _post(group: Any, rank: int, tensor: Tensor) -> Any:
    """Start one transfer. Both ends match them up by their order."""
    return group.send([tensor], RECEIVER, 0) if rank == SENDER else group.recv([tensor], SENDER, 0)
