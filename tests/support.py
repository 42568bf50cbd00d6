"""Models, a raw protocol client and waiting helpers that the runtime's tests share."""

import os
import secrets
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import zmq

import tempoact
from tempoact.actors.messages import client, kinds_in
from tempoact.transport.wire.codec import Beat, Codec, Packet
from tempoact.transport.wire.payload import pack

PATIENCE_S = 30


def require(is_there, need):
    """Skip a test that lacks an outside part, or fail it in CI. `need` says how to get the part."""
    import pytest  # here, because many worker processes import this module for its models

    __tracebackhide__ = True  # so that the summary of skips names the caller
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {need}")


def succeeds(*command, stdin=""):
    """A program can be on PATH and yet be too old, or a stub, or lack its libraries."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    except OSError:
        return False
    print(done.stderr, end="")  # pytest shows it if the test fails
    return done.returncode == 0


def hub_of(server_pid):
    """The process of that server's hub."""
    import psutil

    children = psutil.Process(server_pid).children()
    [hub] = (each.pid for each in children if "tempoact-hub" in each.cmdline())
    return hub


def wait_for(condition):
    """Return the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def wait_until_told_of_loading(client):
    """On a busy machine, a short timeout may pass before the server's first answer."""

    def code():
        try:
            client.open(timeout=0.5)
        except tempoact.Error as error:
            return error.code
        raise AssertionError("a session opened")

    wait_for(lambda: code() == "loading")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Adder(tempoact.Model):
    """Adds up its inputs. Other keys of an input make it misbehave."""

    rate = 200
    chunk_items = 4

    def open(self, init, seed):
        if init == "bad":
            raise ValueError("init is bad")
        return {"total": np.array(seed), "kind": init}

    def check_input(self, value):
        if not isinstance(value, dict) or "add" not in value:
            raise ValueError("an input needs the key 'add'")

    def batch_key(self, state):
        return state["kind"]

    def step(self, states, inputs):
        results = []
        for state, each in zip(states, inputs, strict=True):
            if "raise" in each:
                raise RuntimeError(each["raise"])
            total = state["total"] + each["add"]
            output = each.get(
                "output", {"values": np.full(self.chunk_items, total), "pid": os.getpid()}
            )
            results.append(
                (state | {"total": total}, tempoact.Final(output) if "end" in each else output)
            )
        return results


class Gated(Adder):
    """Records its calls, and waits in each for `gate`."""

    def __init__(self):
        self.gate = threading.Event()
        self.gate.set()
        self.batches = []
        self.open_states = 0

    def open(self, init, seed):
        state = super().open(init, seed)
        self.open_states += 1
        return state

    def close(self, state):
        self.open_states -= 1

    def step(self, states, inputs):
        self.batches.append([each["add"] for each in inputs])
        assert self.gate.wait(PATIENCE_S)
        return super().step(states, inputs)


class Measurable(Adder):
    rate = 4
    example_inputs = ({"add": 1},)


class SlowToLoad(Adder):
    def __init__(self, gate):
        self.gate = Path(gate)

    def load(self, device):
        wait_for(self.gate.exists)


class Unloadable(Adder):
    def load(self, device):
        raise OSError("the weights are missing")


class RawClient:
    """Speaks the wire protocol by hand, and does nothing unless told to."""

    def __init__(self, address):
        self.codec = Codec(kinds_in(client))
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.connect(address)
        self.link = secrets.token_bytes(16)
        self.seq = self.ack = 0
        self.acknowledges = True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.destroy()

    def send(self, message):
        self.seq += not isinstance(message, Beat)
        ack = self.ack if self.acknowledges else 0
        self.socket.send_multipart(self.codec.encode(Packet(self.link, self.seq, ack, message)))

    def receive(self, kind):
        """Return the next message of this kind."""
        while True:
            assert self.socket.poll(PATIENCE_S * 1000), f"no {kind} came"
            packet = self.codec.decode(self.socket.recv_multipart())
            if isinstance(packet.message, Beat):
                self.send(Beat())
            elif packet.seq == self.ack + 1:
                self.ack += 1
            if isinstance(packet.message, kind):
                return packet.message

    def greet(self):
        self.send(client.Hello())
        return self.receive(client.Welcome)

    def open(self, name="raw", **options):
        self.send(client.Open(name, b"t" * 16, pack(None), **options))
        return self.receive(client.Assigned)
