"""An H100 that computes nothing, so that a CPU can run the CUDA path and see what it would launch.

Tensors are fake, `torch.compile` writes its real code for the GPU, and Triton builds each kernel
for sm_90. This replaces private parts of PyTorch for good: give it a process of its own.
"""

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from tempoact.bench.checks.gpu.fake_triton import Driver, InductorKernel, Listener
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
    "torch.cuda.device_of": nullcontext(),
    "torch.cuda._DeviceGuard": nullcontext(),
    "torch._C._cuda_getCurrentRawStream": 0,
    "torch._inductor.scheduler.has_triton": True,
    "torch._inductor.compile_fx._check_triton_bf16_support": None,
    "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    "torch.utils._triton.triton_hash_with_backend": "fake",
    "torch._subclasses.fake_tensor.FakeTensorMode.may_turn_const": False,
}


@contextmanager
def fake_h100(launched: Listener) -> Iterator[None]:
    """`launched` hears of each launch of a Triton kernel, whether ours or the compiler's."""
    triton = require("triton", "dev")
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def build(_: object, name: str, source: str, device_str: str) -> InductorKernel:
        return InductorKernel(name, source, target, launched)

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
        "torch.nn.functional.scaled_dot_product_attention": _attend,
        "torch.compiler.config.force_disable_caches": True,
    }
    _borrow_the_cpus_device_guard()
    triton.runtime.driver.set_active(Driver(target, launched))
    # A fake tensor's address is its offset, which is all that a check of alignment needs.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement, create=True))
        stack.enter_context(mode)
        yield


def _attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    """A build for CUDA would choose a fused kernel, where this one would write out the scores."""
    head_dim, is_dense = q.shape[-1], all(x.dim() == 4 and x.stride(3) == 1 for x in (q, k, v))
    fits = is_dense and q.dtype == torch.bfloat16 and head_dim <= 256 and not head_dim % 8
    if fits and not rest and not named:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
    return torch.ops.aten.scaled_dot_product_attention(q, k, v, *rest, **named)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _borrow_the_cpus_device_guard() -> None:
    """Indexing asks C++ to switch devices, which a build without CUDA refuses."""
    if not torch.version.cuda:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        symbol = "_ZN3c104impl26device_guard_impl_registryE"
        guards = (ctypes.c_void_p * 2).in_dll(library, symbol)
        guards[1] = guards[0]
