"""An H100 that computes nothing, so that a CPU can run the CUDA path and see what it would launch.

Tensors are fake, `torch.compile` writes its real code for the GPU, and Triton builds each kernel
for sm_90. This replaces private parts of PyTorch for good: give it a process of its own.
"""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.codecache import PyCodeCache
from torch._subclasses.fake_tensor import FakeTensorMode

from tempoact.errors import require

_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)
_ANSWERS = {
    "torch.cuda.get_device_properties": _PROPERTIES,
    "torch._dynamo.device_interface.CudaInterface.get_device_properties": _PROPERTIES,
    "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": _PROPERTIES,
    "torch.cuda.get_device_capability": (9, 0),
    "torch.cuda.current_device": 0,
    "torch.cuda.set_device": None,
    "torch.cuda.empty_cache": None,
    "torch.cuda._DeviceGuard": nullcontext(),
    "torch._C._cuda_getCurrentRawStream": 0,
    "torch._inductor.scheduler.has_triton": True,
    "torch._inductor.compile_fx._check_triton_bf16_support": None,
    "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    "torch.utils._triton.triton_hash_with_backend": "fake",
    "torch._subclasses.fake_tensor.FakeTensorMode.may_turn_const": False,
}


class TritonKernel:
    """Stands in for one of Inductor's kernels: it is built, and reports each launch."""

    def __init__(self, name: str, source: str, launched: Callable[["TritonKernel", int], None]):
        self.name, self._source, self._launched = name, source, launched
        self._tuner = getattr(PyCodeCache.load(source), name)
        self.builds = [self._build(config) for config in self._tuner.configs]

    def run(self, *arguments: Any, stream: int) -> None:
        values = dict(zip(self._tuner.fn.arg_names, arguments, strict=False))
        visits = values["xnumel"] * values.get("ynumel", 1) * values.get("r0_numel", 1)
        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        self._launched(self, sum(self._traffic_bytes(*pair, visits) for pair in tensors.items()))

    def _traffic_bytes(self, name: str, tensor: Tensor, visits: int) -> int:
        """Each element counts once for being read and once for being written, at most.

        A kernel that passes over its row again finds it in the GPU's caches.
        """
        elements = 0
        for verb in ("load", "store"):
            addresses = set(re.findall(rf"tl\.{verb}\({name} \+ \((.*?)\),", self._source))
            elements += min(tensor.numel(), visits * len(addresses))
        assert elements, f"found no access to {name} in {self.name}"
        return elements * tensor.itemsize

    def _build(self, config: Any) -> dict[str, int]:
        """What the assembler makes of one of the shapes that Inductor may launch."""
        triton = require("triton", "dev")
        meta = self._tuner._create_compile_meta(config)
        parts = self._tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]
        built = triton.compile(
            triton.compiler.ASTSource(*parts),
            target=triton.backends.compiler.GPUTarget("cuda", 90, 32),
            options=self._tuner._create_compile_options(config, meta),
        )
        registers, spill_bytes = assemble(built.asm["ptx"])
        return {"warps": config.num_warps, "registers": registers, "spill_bytes": spill_bytes}


def assemble(ptx: str) -> tuple[int, int]:
    """The registers that a kernel takes on sm_90, and the bytes that it spills."""
    assembler = require("triton", "dev").knobs.nvidia.ptxas.path
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    [registers] = re.findall(r"Used (\d+) registers", log)
    return int(registers), max(map(int, re.findall(r"(\d+) bytes spill", log)))


@contextmanager
def fake_h100(launched: Callable[[TritonKernel, int], None]) -> Iterator[list[TritonKernel]]:
    """Yield the kernels built so far. `launched` hears of each launch, and its bytes of traffic."""
    kernels: list[TritonKernel] = []
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def build(_: object, name: str, source: str, device_str: str) -> TritonKernel:
        kernels.append(TritonKernel(name, source, launched))
        return kernels[-1]

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        with mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cuda:0")

    def view(tensor: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    replacements = {name: _always(answer) for name, answer in _ANSWERS.items()} | {
        "torch._inductor.async_compile.AsyncCompile.triton": build,
        "torch._C._dynamo.guards._empty_strided_cuda": allocate,
        "torch._C._dynamo.guards._reinterpret_tensor": view,
        "torch._C._dynamo.guards.copy_if_misaligned": lambda tensor: tensor,
        "torch.compiler.config.force_disable_caches": True,
    }
    _borrow_the_cpus_device_guard()
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement, create=True))
        stack.enter_context(mode)
        yield kernels


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _borrow_the_cpus_device_guard() -> None:
    """Indexing asks C++ to switch devices, which a build without CUDA refuses."""
    if not torch.version.cuda:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        symbol = "_ZN3c104impl26device_guard_impl_registryE"
        guards = (ctypes.c_void_p * 2).in_dll(library, symbol)
        guards[1] = guards[0]
