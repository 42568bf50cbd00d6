"""A checksum of an array's every byte, taken at about the speed of memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tempoact.kernels.state.leaves import as_byte_tensor

_SLAB_BYTES = 2**24


def checksum(array: Any) -> str:
    """Equal for equal types, shapes and values, whatever the library, device and layout."""
    if hasattr(type(array), "data_ptr"):  # a torch tensor
        array = array.detach()
        if array.is_meta:
            return str(list(array.shape))
        array = array.dequantize() if array.is_quantized else array.to_dense()
    else:
        array = np.asarray(array)
        if array.dtype.hasobject:
            array = np.array([x for x in array.flat if isinstance(x, str | int | float)], str)
    digest = xxhash.xxh3_64(f"{array.dtype}{list(array.shape)}".removeprefix("torch.").encode())
    for slab in _slabs(array):
        if isinstance(slab, np.ndarray | np.generic):
            digest.update(np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data)
        else:
            digest.update(as_byte_tensor(slab).numpy(force=True).data)
    return digest.hexdigest()


def _slabs(array: Any) -> Iterator[Any]:
    """No more than one of these is copied at a time, from a device or out of an odd layout."""
    if array.nbytes <= _SLAB_BYTES or math.prod(array.shape) == 1:
        yield array
        return
    rows = len(array) * _SLAB_BYTES // array.nbytes
    for start in range(0, len(array), rows or 1):
        yield from _slabs(array[start : start + rows] if rows else array[start])
