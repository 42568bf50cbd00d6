"""The arrays and tensors of a state: how one is described, turned into bytes and rebuilt.

torch is touched only for a leaf that is a tensor, so NumPy models need not install it.
"""

import math
import mmap
import re
import sys
from contextlib import suppress
from ctypes import addressof, c_char
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tempoact.arrays import acts_as_plain_array, as_array
from tempoact.errors import require

if TYPE_CHECKING:
    from torch import Tensor

Leaf: TypeAlias = "np.ndarray | Tensor"
Kind = Literal["array", "scalar", "bytes", "tensor"]

# As torch aligns its own tensors. Math libraries pick kernels, and so rounding, by alignment.
ALIGNMENT_BYTES = 64

_PLAIN = frozenset({type(None), bool, int, float, str})
_MAX_AXES = 32  # NumPy 1's limit
_IN_ORDER = [tuple(range(count)) for count in range(_MAX_AXES + 1)]
_MAPPED_BYTES = 2**20
_NUMPY_DTYPE = re.compile(r"[<>|]([biufc][0-9]{1,2}|[SU][1-9][0-9]{0,6}|[mM]8(\[[A-Za-z]+\])?)")
_TORCH_ITEM_BYTES = {
    f"torch.{name}": item_bytes
    for item_bytes, names in {
        1: ("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"),
        2: ("uint16", "int16", "float16", "bfloat16"),
        4: ("uint32", "int32", "float32"),
        8: ("uint64", "int64", "float64", "complex64"),
        16: ("complex128",),
    }.items()
    for name in names
}


class LeafSpec(NamedTuple):
    """All there is to know about a leaf but its bytes."""

    path: str  # such as "state['cache'][0]"
    kind: Kind
    dtype: str  # such as "<f4" or "torch.bfloat16"
    shape: tuple[int, ...]  # in memory order
    axes: tuple[int, ...]  # the permutation that turns memory order back into the model's
    on_accelerator: bool

    @property
    def item_bytes(self) -> int:
        return _item_bytes(self.dtype, self.kind == "tensor")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _item_bytes(self.dtype, self.kind == "tensor")

    def check(self) -> None:
        """Raise ValueError or TypeError unless such a leaf can exist."""
        if not _can_exist(*self[1:5]):
            raise ValueError(f"impossible leaf {tuple(self)!r:.160}")


def is_tensor(value: Any) -> bool:
    # A tensor exists only if someone else has already imported torch.
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def describe(value: Any, path: str) -> tuple[LeafSpec, Leaf] | None:
    """Return a value's spec and a view of it in memory order, or None if it is no leaf.

    Memory order is kept because it decides the order of a sum, and so its last bits.
    """
    if type(value) in _PLAIN:
        return None
    kind: Kind
    if type(value) is np.ndarray:
        kind = "array"
    elif isinstance(value, np.generic):
        kind, value = "scalar", np.asarray(value)
    elif type(value) is bytes:
        kind, value = "bytes", np.frombuffer(value, np.uint8)
    elif is_tensor(value) and is_strided(value):
        kind = "tensor"
    elif (array := _plain_array(value)) is not None:
        kind, value = "array", array
    else:
        return None

    tensor = kind == "tensor"
    if not (dtype := _name_of(value.dtype)) or value.ndim > _MAX_AXES:
        return None
    axes = _IN_ORDER[value.ndim]
    if not (value.is_contiguous() if tensor else value.flags.c_contiguous):
        strides = value.stride() if tensor else value.strides
        order = sorted(axes, key=lambda axis: -abs(strides[axis]))
        if tuple(order) != axes and 0 not in strides:
            value = value.permute(order) if tensor else value.transpose(order)
            axes = tuple(map(order.index, axes))
    on_accelerator = tensor and not value.is_cpu
    return LeafSpec(path, kind, dtype, tuple(value.shape), axes, on_accelerator), value


def host_buffer(nbytes: int) -> np.ndarray:
    """Allocate aligned, writable bytes."""
    if nbytes < _MAPPED_BYTES:
        block = np.empty(nbytes + ALIGNMENT_BYTES, np.uint8)
        start = -_address(block) % ALIGNMENT_BYTES
        return block[start : start + nbytes]
    return np.frombuffer(map_pages(nbytes), np.uint8)


def map_pages(nbytes: int) -> mmap.mmap:
    """NumPy holds the GIL while it gives memory back, however long that takes; mmap does not."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only a hint, and only Linux takes it
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def copy_to_host(leaf: Leaf, target: np.ndarray) -> None:
    """Fill `target`, which is flat uint8, in one pass and without the GIL."""
    if not target.size:
        return
    if isinstance(leaf, np.ndarray):
        np.copyto(np.ndarray(leaf.shape, leaf.dtype, target), leaf)
        return
    if (memory := _memory_of(leaf)) is not None:
        np.copyto(target, np.frombuffer(memory, np.uint8))
        return
    import torch

    typed = torch.from_numpy(target).view(leaf.dtype).view(leaf.shape)
    if leaf.is_cuda:
        with torch.cuda.stream(_copy_stream(leaf.device)):
            typed.copy_(leaf.detach())
    else:
        typed.copy_(leaf.detach())


def clone(leaf: Leaf) -> Leaf:
    """Copy a leaf within its own device."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.detach().clone()


def as_byte_tensor(leaf: Leaf) -> "Tensor":
    """Return a leaf's bytes as a flat uint8 tensor, a view if its layout allows."""
    import torch

    if not leaf.nbytes:
        return torch.empty(0, dtype=torch.uint8)
    if isinstance(leaf, np.ndarray):
        # torch has no read-only tensors, and warns of arrays that are.
        return torch.from_numpy(np.require(leaf, None, ["C", "W"]).reshape(-1).view(np.uint8))
    dense = leaf.detach().resolve_conj().resolve_neg().contiguous()
    # Not reshape: a lone element counts as contiguous at any stride, which view then refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(leaf: Leaf) -> memoryview:
    """Return a leaf's bytes on the host, a view if its layout and its device allow."""
    if isinstance(leaf, np.ndarray):
        return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data
    return _memory_of(leaf) or as_byte_tensor(leaf).numpy(force=True).data


def rebuild(spec: LeafSpec, buffer: Leaf, device: str) -> Any:
    """Turn flat bytes back into what `describe` was given, in place where possible."""
    if spec.kind == "tensor":
        return _rebuild_tensor(spec, buffer, device if spec.on_accelerator else "cpu")
    flat = buffer if isinstance(buffer, np.ndarray) else buffer.numpy(force=True)
    if spec.kind == "bytes":
        return flat.tobytes()
    array = np.ndarray(spec.shape, np.dtype(spec.dtype), _aligned(flat))
    return array[()] if spec.kind == "scalar" else array.transpose(spec.axes)


def _memory_of(tensor: "Tensor") -> memoryview | None:
    """If its values simply lie in the host's memory. Each view that torch makes takes longer."""
    is_plain = is_tensor(tensor) and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return None
    memory: Any = (c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def _address(flat: np.ndarray) -> int:
    """Of writable bytes, in a fifth of the time that `flat.ctypes.data` takes."""
    return addressof(c_char.from_buffer(flat.data))


def _can_exist(kind: Kind, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    is_short = len(shape) == len(axes) <= _MAX_AXES and _item_bytes(dtype, kind == "tensor") > 0
    return is_short and _is_sound(kind, dtype, shape, axes)


@lru_cache(maxsize=256)  # a state with many leaves has few kinds of them
def _is_sound(kind: Kind, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    return (
        min(shape, default=0) >= 0
        and tuple(sorted(axes)) == _IN_ORDER[len(shape)]
        # Strides must not overflow, even where an empty axis makes the size zero.
        and math.prod(filter(None, shape)) * _item_bytes(dtype, kind == "tensor") < 2**62
        and (
            kind in ("array", "tensor")
            or (kind == "scalar" and not shape and dtype[1] not in "SU")
            or (kind == "bytes" and dtype == "|u1")
        )
    )


def _plain_array(value: Any) -> np.ndarray | None:
    try:
        return as_array(value) if acts_as_plain_array(value) else None
    except ValueError:
        return None


@cache
def _copy_stream(device: Any) -> Any:
    """On the default stream, a copy and other sessions' steps would wait for each other.

    Only one is taken: torch deals out its 32 in turn, so more would soon be somebody else's.
    """
    return require("torch", "server").cuda.Stream(device)


def _rebuild_tensor(spec: LeafSpec, buffer: Leaf, device: str) -> Any:
    torch = require("torch", "server")
    dtype = getattr(torch, spec.dtype.removeprefix("torch."))
    if not spec.nbytes:
        return torch.empty(spec.shape, dtype=dtype, device=device).permute(spec.axes)
    flat = torch.from_numpy(_aligned(buffer)) if isinstance(buffer, np.ndarray) else buffer
    flat = flat if flat.is_cpu and device == "cpu" else flat.to(device)
    if flat.data_ptr() % ALIGNMENT_BYTES or flat.storage_offset() % spec.item_bytes:
        flat = flat.clone()
    tensor = flat.view(dtype).view(spec.shape)
    return tensor if spec.axes == _IN_ORDER[len(spec.axes)] else tensor.permute(spec.axes)


def _aligned(flat: np.ndarray) -> np.ndarray:
    if flat.flags.writeable and not (flat.size and _address(flat) % ALIGNMENT_BYTES):
        return flat
    copy = host_buffer(flat.size)
    np.copyto(copy, flat)
    return copy


def is_strided(tensor: "Tensor") -> bool:
    has_strides = tensor.layout is sys.modules["torch"].strided
    return has_strides and not (tensor.is_nested or tensor.is_meta)


@lru_cache(maxsize=256, typed=True)
def _name_of(dtype: Any) -> str:
    """Empty for one that no leaf can have."""
    name = dtype.str if isinstance(dtype, np.dtype) else str(dtype)
    return name if _item_bytes(name, not isinstance(dtype, np.dtype)) else ""


@lru_cache(maxsize=256)
def _item_bytes(dtype: str, tensor: bool) -> int:
    """Zero for a dtype that is unknown, or whose values are more than their bytes."""
    if tensor:
        return _TORCH_ITEM_BYTES.get(dtype, 0)
    return np.dtype(dtype).itemsize if _NUMPY_DTYPE.fullmatch(dtype) else 0
