"""Builds the C++ client's test driver, and makes its calls look like Python's."""

import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from manual import blocks_for
from support import PATIENCE_S, require, succeeds

import tempoact
from tempoact.transport.wire.payload import Payload, pack, unpack

ROOT = Path(__file__).parents[2]
FREE = {"allocations": 0, "locks": 0}


def build(folder):
    """Install the client, and build against that copy. Return the folder with the programs."""
    require(
        succeeds("cmake", "-S", Path(__file__).with_name("probe"), "-B", folder / "probe"),
        "CMake 3.21, a working thread sanitiser and the C++ client's libraries: "
        "apt-get install cmake g++ libzmq3-dev cppzmq-dev libmsgpack-cxx-dev",
    )
    library, prefix, programs = folder / "library", folder / "prefix", folder / "programs"
    programs.mkdir()
    (programs / "manual.hpp").write_text(_manual_as_functions())
    (programs / "manual.cmake").write_text(*blocks_for(__file__, "cmake"))
    for arguments in (
        ["-S", ROOT / "clients/cpp", "-B", library],
        ["--install", library, "--prefix", prefix],
        ["-S", Path(__file__).with_name("driver"), "-B", programs, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", programs, "--parallel", "2"],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return programs


def _manual_as_functions():
    program, connecting, *uses = blocks_for(__file__, "cpp")
    scopes = "".join(f"{{\n{code}}}\n" for code in uses)
    robot = "bool is_running() { return false; }\n"
    robot += "void read_joints(float*) {}\nvoid drive(tempoact::Action) {}\n"
    return f"{program}{robot}inline void manual() {{\n{connecting}{scopes}}}\n"


class Driver:
    """One process with a client, and at most one session and one control loop."""

    def __init__(self, program):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([program], **pipes)
        self.pid = self._process.pid
        self.cost = None  # of the last `tick`, `reset` or `prime`

    def finish(self):
        """Return the exit status, which is 66 if the thread sanitiser has reported anything."""
        try:
            self._process.communicate(timeout=PATIENCE_S)
        finally:
            self._process.kill()
        return self._process.wait()

    def call(self, verb, value=None, **options):
        self._write(pack({"verb": verb, "value": value, "options": options}))
        header, *parts = (self._process.stdout.read(self._number()) for _ in range(self._number()))
        answer = unpack(Payload(header, tuple(parts)))
        if "error" in answer:
            raise tempoact.Error(*answer["error"])
        self.cost = answer["cost"]
        return answer["value"]

    def connect(self, address, key="", timeout_s=PATIENCE_S, insecure=False):
        self.call("connect", address, key=str(key), timeout_s=timeout_s, insecure=insecure)
        return self

    def step(self, value):
        return SimpleNamespace(**self.call("step", value))

    def next_chunk(self):
        return SimpleNamespace(**self.call("next_chunk"))

    def prime(self, observation):
        self.call("prime", observation)

    def reset(self):
        self.call("reset")
        assert self.cost == FREE

    def clear(self):
        self.call("clear")
        assert self.cost == FREE

    def tick(self, observation):
        """Every tick of every test is checked for allocations and locks."""
        tick = SimpleNamespace(**self.call("tick", observation))
        assert self.cost == FREE
        tick.action = np.array(tick.action)
        tick.error = tick.error and tempoact.Error(*tick.error)
        return tick

    @property
    def loop(self):
        """Its id, worker and counters, as of its last tick."""
        state = self.call("look")
        return SimpleNamespace(id=state["id"], worker=state["worker"], **state["counters"])

    def _write(self, payload):
        frames = [payload.header, *payload.parts]
        self._process.stdin.write(struct.pack("<I", len(frames)))
        for frame in frames:
            self._process.stdin.write(struct.pack("<I", len(frame)) + frame)
        self._process.stdin.flush()

    def _number(self):
        return struct.unpack("<I", self._process.stdout.read(4))[0]
