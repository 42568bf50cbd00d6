"""Runs a model's tensor functions as CUDA Graphs, once they are shown to match eager runs."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tempoact.kernels.device.backends import capture_lock
from tempoact.kernels.device.emulated_graph import Recording

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Rehearsal = Callable[[int], Iterable[Tensor]]
_Phase = Literal["off", "capturing", "on"]


class _Signature(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[Hashable, ...]  # each one's shape and type

    def __str__(self) -> str:
        return f"{getattr(self.function, '__name__', self.function)}{self.inputs}"


class _Graph(NamedTuple):
    backend: torch.cuda.CUDAGraph | Recording
    inputs: Sequence[Tensor]
    result: Any


class GraphRunner:
    """Replays a graph for each function and input shapes that `capture` saw; else runs eagerly.

    A function takes tensors and returns tensors, in any nesting. It may also read and write
    tensors that outlive the runner, such as weights and a slot arena. Off CUDA, graphs are
    emulated: that checks that a model is graph-safe, and makes nothing faster.
    """

    def __init__(self, device: str | torch.device) -> None:
        self.mode: str = "eager"
        """How the latest call ran: "graph", "eager", or "fallback" if it lacked a graph."""
        self.fallbacks = 0
        """The number of calls that ran eagerly for lack of a graph."""
        self._device = torch.device(device)
        self._phase: _Phase = "off"
        self._graphs: dict[_Signature, _Graph] = {}
        self._replays: Counter[_Signature] = Counter()  # since the last check began
        self._refused: set[_Signature] = set()
        # Destroying a graph frees its stream's cuBLAS workspace, which the others still use
        # (pytorch#193402). So even those that failed live as long as the runner.
        self._captured: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None

    def capture(self, rehearse: Rehearsal, tolerance: float = 0.0) -> None:
        """Capture the calls that `rehearse(0)` makes, and keep them if `rehearse(1)` agrees.

        `rehearse(trial)` plays throwaway sessions through `run`, and yields their outputs and
        state. Trial 1 runs with graphs and without. It must last two steps or more, and differ
        from trial 0 in all that traffic varies: slots, ages and inputs. `tolerance` is relative
        to each tensor's largest value. Capture the largest batch first: the rest reuse its memory.
        """
        known, fallbacks = set(self._graphs), self.fallbacks
        problem: str | None = "the rehearsal raised an error"
        try:
            self._play(rehearse, 0, "capturing")
            problem = self._check(rehearse, tolerance, self._graphs.keys() - known)
        finally:
            self._phase, self.fallbacks = "on", fallbacks
            if problem:
                for signature in self._graphs.keys() - known:
                    self._refuse(signature, f"it failed its check: {problem}")

    @torch.inference_mode()
    def run(self, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """Return `function(*inputs)`, in tensors that no later call overwrites.

        Inputs may be on the host. Nothing here waits for the device, so a pinned input must stay
        unchanged until the device has caught up.
        """
        if self._phase == "off":
            return self.run_eagerly(function, *inputs)
        signature = _Signature(function, tuple((*x.shape, x.dtype) for x in inputs))
        if graph := self._graphs.get(signature):
            for static, value in zip(graph.inputs, inputs, strict=True):
                static.copy_(value, non_blocking=True)
            graph.backend.replay()
            self._replays[signature] += 1
            self.mode = "graph"
            # Graphs share their memory, so the next replay of any of them may overwrite this.
            return cast(Result, tree_map_only(Tensor, Tensor.clone, graph.result))
        result = self.run_eagerly(function, *inputs)
        if signature not in self._refused:
            self._meet(signature, inputs)
        self.mode = "fallback"
        self.fallbacks += 1
        return result

    @torch.inference_mode()
    def run_eagerly(self, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """Like `run`, for a call that is not meant to have a graph and so is no fallback."""
        self.mode = "eager"
        return function(*(x.to(self._device, non_blocking=True) for x in inputs))

    def _check(self, rehearse: Rehearsal, tolerance: float, new: set[_Signature]) -> str | None:
        self._replays.clear()
        try:
            graphed = self._play(rehearse, 1, "on")
        except Exception as error:
            return f"its replay raised {error!r}"
        if max(self._replays.values(), default=0) < 2:  # a frozen counter would go unnoticed
            return "the rehearsal must last two steps or more"
        for signature in new - self._replays.keys():
            self._refuse(signature, "rehearse(1) did not run it, so it could not be checked")
        return _difference(graphed, self._play(rehearse, 1, "off"), tolerance)

    def _play(self, rehearse: Rehearsal, trial: int, phase: _Phase) -> list[Tensor]:
        self._phase = phase
        return [tensor.to("cpu", copy=True) for tensor in rehearse(trial)]

    def _meet(self, signature: _Signature, inputs: Sequence[Tensor]) -> None:
        if self._phase != "capturing":
            self._refuse(signature, "these shapes were not captured at warm-up")
            return
        static = [x.to(self._device, copy=True) for x in inputs]
        record = self._record_cuda if self._device.type == "cuda" else _record_emulated
        try:
            backend, result = record(lambda: signature.function(*static))
        except Exception as error:
            self._refuse(signature, f"its capture failed: {error!r}")
        else:
            self._graphs[signature] = _Graph(backend, static, result)

    def _record_cuda(self, call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        # A pool dies with its last graph, so take it from one that lives.
        sibling = next((graph.backend for graph in self._graphs.values()), None)
        pool = sibling.pool() if isinstance(sibling, torch.cuda.CUDAGraph) else None
        with capture_lock, torch.cuda.device(self._device):
            if self._stream is None:  # a pool's memory is reused only on the same stream
                self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            graph = torch.cuda.CUDAGraph()
            self._captured.append(graph)
            torch.cuda.synchronize()
            # The outer context restores the caller's stream even if the capture cannot end.
            with torch.cuda.stream(self._stream):
                call()  # libraries allocate a workspace on their first use of a stream
                with torch.cuda.graph(graph, pool, self._stream, "thread_local"):
                    return graph, call()

    def _refuse(self, signature: _Signature, reason: str) -> None:
        self._graphs.pop(signature, None)
        self._refused.add(signature)
        log.warning("%s runs eagerly, because %s", signature, reason)


def _record_emulated(call: Callable[[], Any]) -> tuple[Recording, Any]:
    recording = Recording(call)
    return recording, recording.result


def _difference(graphed: list[Tensor], eager: list[Tensor], tolerance: float) -> str | None:
    if not eager:
        return "the rehearsal yielded nothing to compare"
    if [x.shape for x in graphed] != [x.shape for x in eager]:
        return "the shapes differ from the eager run's"
    for index, (got, expected) in enumerate(zip(graphed, eager, strict=True)):
        if not torch.equal(got, expected):
            error = (got.double() - expected.double()).abs().max()
            if not error <= tolerance * expected.double().abs().max():
                return f"tensor {index} differs from the eager run's by {error:.3g}"
    return None
