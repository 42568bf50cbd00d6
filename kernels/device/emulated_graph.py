"""A stand-in for a CUDA Graph that runs on any device, to test graph safety without a GPU.

It has the limits of the real thing. Python runs only while recording; scalar arguments and
addresses are frozen; and whatever would make the host wait for the device is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# On a CPU these never reach the dispatcher; on a GPU each is a copy to or from the host.
_HOST_COPIES = {"tolist", "numpy", "__array__", "cpu", "tensor", "new_tensor"}


class NotCapturable(RuntimeError):
    def __init__(self, operation: object) -> None:
        super().__init__(f"{operation} makes the host wait for the device")


class Call(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recording:
    """The operators that one run of `function` issued, with the very tensors that they used."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.calls: list[Call] = []
        with _RefuseHostCopies(), _Record(self.calls):
            self.result = function()

    def replay(self) -> None:
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class _RefuseHostCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _HOST_COPIES:
            raise NotCapturable(f"{func.__name__}()")
        return func(*args, **kwargs or {})


class _Record(TorchDispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls = calls

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _synchronises(func, args):
            raise NotCapturable(func)
        result = func(*args, **kwargs or {})
        self._calls.append(Call(func, args, kwargs or {}, result))
        return result


def _synchronises(operator: Any, args: tuple[Any, ...]) -> bool:
    aten = torch.ops.aten
    if operator is aten.index.Tensor:  # only a mask makes the result's shape depend on data
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.lift_fresh.default:  # a tensor made from a Python list
        return bool(args[0].dim())
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return operator is aten.is_nonzero.default or any(tag in operator.tags for tag in tags)
