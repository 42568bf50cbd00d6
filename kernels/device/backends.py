"""What the executor asks of a device. The CPU needs no torch."""

import math
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tempoact.arrays import widen_bfloat16
from tempoact.errors import Error, require
from tempoact.kernels.device import cgroups

Wait = Callable[[], None]

# Workers may be threads. A CUDA Graph's capture tolerates neither a second capture in its
# process, nor the wait for the whole device that giving memory back to the driver implies.
capture_lock = threading.Lock()

_NO_MEMORY_SIGNS = ("out of memory", "ALLOC_FAILED")  # of the driver, and of cuBLAS


class DeviceFailure(BaseException):
    """Every later call on the device would fail too. No handler of a model's errors catches it."""


class Device:
    """The host's CPU, whose memory `sharers` workers divide."""

    def __init__(self, name: str = "cpu", sharers: int = 1) -> None:
        self.name = name
        self._sharers = sharers

    @property
    def has_channels(self) -> bool:
        """Whether it can be an end of a tensor channel. NCCL refuses two ranks on one GPU."""
        return self.name == "cpu" or self._sharers == 1

    def describe(self) -> str:
        """The kind of hardware, which a profile must match."""
        try:
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            return next(line.partition(":")[2].strip() for line in lines if "model name" in line)
        except (OSError, StopIteration):
            return os.uname().machine

    def make_current(self) -> None:
        """Call first on each thread that will use the device."""

    def wait(self) -> None:
        """Return when all work issued so far is done."""

    def probe(self) -> None:
        """Raise if the device no longer works. Safe on any thread."""

    def check_after(self, error: Exception) -> None:
        """Raise DeviceFailure if the call that raised `error` met a failed device, or left one."""
        try:
            self.probe()
        except Exception as fault:
            raise DeviceFailure(_first_line(fault)) from error
        if cause := find_device_fault(error):
            raise DeviceFailure(cause) from error

    def start_host_copies(self, output: dict[str, Any]) -> tuple[dict[str, Any], Wait | None]:
        """Return the output with host arrays, and what to wait for before reading them."""
        return output, None

    def free_bytes(self) -> int:
        return available_host_bytes() // self._sharers

    def has_room_to_copy(self, nbytes: int) -> bool:
        """Whether an accelerator can hold a copy of a state for some seconds."""
        return False

    def used_bytes(self) -> int:
        try:
            return psutil.Process().memory_info().rss
        except (OSError, psutil.Error):  # a gauge is not worth a worker's life
            return 0

    def peak_growth_bytes(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most memory that it needed beyond what was in use."""
        before_bytes = self.used_bytes()
        work()
        return max(0, self.used_bytes() - before_bytes)  # the allocator keeps most of its peak


class CudaDevice(Device):
    """One GPU. Create it on the executor's thread, whose current device it becomes."""

    def __init__(self, name: str, sharers: int = 1) -> None:
        super().__init__(name, sharers)
        self._torch = require("torch", "server")
        self._cuda = self._torch.cuda
        self._index, present = self._torch.device(name).index or 0, self._cuda.device_count()
        if self._index >= present:
            cure = "" if present else "; install torch for CUDA, or try the config demo on the CPU"
            raise Error("bad_config", f"there is no device {name}: torch sees {present} GPUs{cure}")
        self.make_current()
        self._copy_stream = self._cuda.Stream()

    def describe(self) -> str:
        return str(self._cuda.get_device_name())

    def make_current(self) -> None:
        """A new thread starts on GPU 0, where even leaving a stream's block makes a context."""
        self._cuda.set_device(self._index)

    def wait(self) -> None:
        self._cuda.current_stream().synchronize()  # not the device: a transfer may be under way

    def probe(self) -> None:
        self._cuda.current_stream(self.name).synchronize()  # a fault fails every later call

    def start_host_copies(self, output: dict[str, Any]) -> tuple[dict[str, Any], Wait | None]:
        """Copy through pinned memory on a side stream, so that `commit` runs meanwhile."""
        torch = self._torch
        sources = {
            # A copy on the device, since the next call may overwrite the model's own buffer.
            key: widen_bfloat16(value, copy=True).detach()
            for key, value in output.items()
            if isinstance(value, torch.Tensor) and value.is_cuda and value.nbytes > 2**16
        }
        if not sources:
            return output, None
        arrays = {}
        self._copy_stream.wait_stream(self._cuda.current_stream())
        with self._cuda.stream(self._copy_stream):
            for key, source in sources.items():
                pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
                pinned.copy_(source, non_blocking=True)
                source.record_stream(self._copy_stream)
                arrays[key] = pinned.numpy()
                arrays[key].flags.writeable = False  # so that it is sent without another copy
        return {**output, **arrays}, self._copy_stream.record_event().synchronize

    def free_bytes(self) -> int:
        with capture_lock:
            self._cuda.empty_cache()
        return self._unreserved_bytes()

    def has_room_to_copy(self, nbytes: int) -> bool:
        """As much again must stay free, for the steps and the states that come meanwhile."""
        cached_bytes = self.used_bytes() - int(self._cuda.memory_allocated())
        return self._unreserved_bytes() + cached_bytes >= 2 * nbytes

    def used_bytes(self) -> int:
        return int(self._cuda.memory_reserved())

    def peak_growth_bytes(self, work: Callable[[], object]) -> int:
        self._cuda.reset_peak_memory_stats()
        before_bytes = self._cuda.memory_allocated()
        work()
        return int(self._cuda.max_memory_allocated() - before_bytes)

    def _unreserved_bytes(self) -> int:
        free_bytes, total_bytes = self._cuda.mem_get_info()
        return int(min(free_bytes, total_bytes // self._sharers - self.used_bytes()))


def open_device(name: str, sharers: int = 1) -> Device:
    return CudaDevice(name, sharers) if name.startswith("cuda") else Device(name, sharers)


def available_host_bytes() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))


def usable_cores() -> int:
    """Threads beyond a CPU quota would use it up early, and then all be stopped together."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, math.floor(min(cores, cgroups.cpu_quota())))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return _is_cuda_error(error) and any(sign in str(error) for sign in _NO_MEMORY_SIGNS)


def find_device_fault(error: BaseException) -> str | None:
    """What torch said of a device's fault, even if the model wrapped that in its own error."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if _is_cuda_error(cause) and not is_out_of_memory(cause):
            return _first_line(cause)
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None


def _is_cuda_error(error: BaseException) -> bool:
    named = type(error).__name__ == "AcceleratorError"
    return named or (isinstance(error, RuntimeError) and str(error).startswith("CUDA error"))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
