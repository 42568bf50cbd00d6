"""Triton kernels that are built for a GPU, and report their launches instead of running."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch._inductor.codecache import PyCodeCache

from tempoact.bench.checks.gpu import assembly
from tempoact.errors import require

_SHARED_BYTES = 48 * 1024  # what every GPU gives a program


@dataclass(frozen=True, eq=False)
class Build:
    name: str
    warps: int
    stages: Any  # Triton's output at each stage, by name

    @cached_property
    def resources(self) -> dict[str, int]:
        registers, spill_bytes = assembly.assemble(self.stages["ptx"])
        return {"warps": self.warps, "registers": registers, "spill_bytes": spill_bytes}


class Launch(NamedTuple):
    build: Build
    programs: int
    # An element counts once for being read and once for being written, at most, because a kernel
    # that passes over its row again finds it in the GPU's caches.
    traffic_bytes: int
    alternatives: Sequence[Build] = ()  # Inductor times a few shapes of a kernel that sums nothing


Listener = Callable[[Launch], None]


class InductorKernel:
    """Stands in for a kernel that `torch.compile` wrote."""

    def __init__(self, name: str, source: str, target: Any, launched: Listener) -> None:
        tuner = getattr(PyCodeCache.load(source), name)
        self._source, self._launched, self._names = source, launched, tuner.fn.arg_names
        self._build, *self._others = (_build(name, tuner, x, target) for x in tuner.configs)
        self._blocks = tuner.configs[0].kwargs

    def run(self, *arguments: Any, stream: int) -> None:
        values = dict(zip(self._names, arguments, strict=False))
        x, y, row = (values.get(f"{axis}numel", 1) for axis in ("x", "y", "r0_"))
        tensors = {name: each for name, each in values.items() if isinstance(each, Tensor)}
        traffic_bytes = sum(self._traffic_bytes(*pair, x * y * row) for pair in tensors.items())
        blocks = {"XBLOCK": 1, "YBLOCK": 1} | self._blocks
        programs = math.ceil(x / blocks["XBLOCK"]) * math.ceil(y / blocks["YBLOCK"])
        self._launched(Launch(self._build, programs, traffic_bytes, self._others))

    def _traffic_bytes(self, name: str, tensor: Tensor, visits: int) -> int:
        elements = 0
        for verb in ("load", "store"):
            addresses = set(re.findall(rf"tl\.{verb}\({name} \+ \((.*?)\),", self._source))
            elements += min(tensor.numel(), visits * len(addresses))
        assert elements, f"found no access to {name} in {self._build.name}"
        return elements * tensor.itemsize


class Driver:
    """For our own kernels. All else in a launch is Triton's real code, such as when to build."""

    def __init__(self, target: Any, launched: Listener) -> None:
        self._target, self._launched = target, launched
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": _SHARED_BYTES},
            # The module, the function, its registers and spills, and the most threads.
            load_binary=lambda name, *_: (name, name, 0, 0, 1024),
        )

    def get_current_device(self) -> int:
        return id(self)  # Triton keeps its builds by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self._target

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        [built] = (x for x in self._built(source.fn) if x.metadata is metadata)
        build, names = Build(built.name, metadata.num_warps, built.asm), source.fn.arg_names
        accessed = [name for _, name in _accesses(built.asm["ttir"])]

        def launch(x: int, y: int, z: int, *rest: Any) -> None:
            values = dict(zip(names, rest[-len(names) :], strict=True))
            tensors = {name for name, each in values.items() if isinstance(each, Tensor)}
            assert tensors == set(accessed), f"found accesses to {accessed} in {build.name}"
            # A program visits one row of a cache, and those alone have three axes.
            visited = (each[:x] if (each := values[name]).dim() == 3 else each for name in accessed)
            self._launched(Launch(build, x * y * z, sum(part.nbytes for part in visited)))

        return launch

    def _built(self, function: Any) -> list[Any]:
        return list(function.device_caches[self.get_current_device()][0].values())


def _build(name: str, tuner: Any, config: Any, target: Any) -> Build:
    triton, meta = require("triton", "dev"), tuner._create_compile_meta(config)
    parts = tuner.fn, meta["signature"], meta["constants"], meta["configs"][0]
    options = tuner._create_compile_options(config, meta)
    built = triton.compile(triton.compiler.ASTSource(*parts), target=target, options=options)
    return Build(name, config.num_warps, built.asm)


def _accesses(code: str) -> set[tuple[str, str]]:
    """Each "load" or "store" in Triton's IR, with the argument that its address comes from."""
    origins: dict[str, str] = {}
    for result, operand in re.findall(r"%(\w+) = tt\.(?:addptr|splat|broadcast) %(\w+)", code):
        origins[result] = origins.get(operand, operand)
    found = re.findall(r"tt\.(load|store) %(\w+)", code)
    return {(verb, origins.get(address, address)) for verb, address in found}
