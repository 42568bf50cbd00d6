"""A step, through each interface that can take one."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import zmq

from tempoact.bench.scripting import name_of, served
from tempoact.bench.speed.wide.models import INPUTS, Holder
from tempoact.bench.speed.wide.sdk import both_clients
from tempoact.bench.speed.wide.timing import Case, Timing, cpu_s, timed
from tempoact.errors import Error, require

Step = Callable[[dict[str, Any]], object]

_HERE = Path(__file__).resolve().parent
_BRIDGES: dict[str, Any] = {"openpi": {"bind": "127.0.0.1:0"}, "groot": {"bind": "127.0.0.1:0"}}


def measure(seconds: float, folder: Path) -> Iterator[Case]:
    program = _build_cpp(folder)
    with served(model=name_of(Holder), **_BRIDGES) as (runtime, _), ExitStack() as stack:
        steps: dict[str, Step] = {}
        for name, (client, run) in stack.enter_context(both_clients(runtime.address)).items():
            steps[name] = partial(_step, run, run(client.open()))
        for size, value in INPUTS.items():
            # New robots each time, since a bridge refuses actions that change their shape.
            steps["openpi"] = _openpi(runtime.addresses["openpi"], stack)
            steps["GR00T"] = _groot(runtime.addresses["groot"], stack)
            for name, step in steps.items():
                step(value)
                yield "step", size, name, timed(partial(step, value), seconds)
            if program:
                yield (
                    "step",
                    size,
                    "C++",
                    _time_cpp(program, runtime.address, "step", size, seconds),
                )
        if program:
            yield "open", "small", "C++", _time_cpp(program, runtime.address, "open", "", seconds)


def _step(run: Callable[[Any], Any], session: Any, value: dict[str, Any]) -> object:
    return run(session.step(value)).data


def _openpi(address: str, stack: ExitStack) -> Step:
    """As openpi's own client does it."""

    def lower(x: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": x.data, b"dtype": x.dtype.str, b"shape": x.shape}

    def step(value: dict[str, Any]) -> object:
        link.send(msgpack.packb(value, default=lower))
        if isinstance(reply := link.recv(), str):
            raise Error("model_error", reply)
        return msgpack.unpackb(reply)

    dial = require("websockets.sync.client", "server").connect
    link = stack.enter_context(dial(address, compression=None, max_size=None, proxy=None))
    link.recv()
    return step


def _groot(address: str, stack: ExitStack) -> Step:
    def lower(x: np.ndarray) -> dict[bytes, Any]:
        return {b"nd": True, b"type": x.dtype.str, b"kind": b"", b"shape": x.shape, b"data": x.data}

    def step(value: dict[str, Any]) -> object:
        request = {"endpoint": "get_action", "data": {"observation": value}}
        link.send(msgpack.packb(request, default=lower), copy=False)
        if isinstance(reply := msgpack.unpackb(link.recv(copy=False)), dict):
            raise Error("model_error", reply["error"])
        return reply

    link = stack.enter_context(closing(stack.enter_context(zmq.Context()).socket(zmq.REQ)))
    link.linger = 0
    link.connect(address)
    return step


def _build_cpp(folder: Path) -> Path | None:
    include, program = _HERE.parents[2] / "clients/cpp/include", folder / "steps"
    if include.exists() and shutil.which("g++"):
        flags = ["-std=c++17", "-O2", f"-I{include}", "-DMSGPACK_NO_BOOST", "-pthread", "-lzmq"]
        if not subprocess.run(["g++", _HERE / "steps.cpp", "-o", program, *flags]).returncode:
            return program
    print("C++ is left out. It needs a checkout: see docs/integrations.md#c", file=sys.stderr)
    return None


def _time_cpp(program: Path, address: str, feature: str, size: str, seconds: float) -> Timing:
    before_s = cpu_s()
    printed = subprocess.check_output([program, address, feature, size, str(seconds)])
    median_s, calls = map(float, printed.split())
    return Timing(median_s, (cpu_s() - before_s) / calls)
