"""Embedded in a robot's process, the runtime leaves that process as it found it."""

import asyncio
import math
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from robot_support import Tracer, connected
from support import wait_for

import tempoact

# In an interpreter of its own, which shows what importing does too.
HOST = """
import logging, signal, sys, warnings
import numpy as np, torch, zmq

def settings():
    return {
        "signals": [signal.getsignal(each) for each in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "wakeup": signal.set_wakeup_fd(-1),
        "logging": (logging.root.level, logging.root.handlers[:], logging.getLoggerClass()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
        "zmq": zmq.Context._instance,
        "gil": sys.getswitchinterval(),
    }

module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Unflatten(1, (8, 1)))
torch.set_num_threads(3)
before = settings()
import tempoact
for model, isolation, observation in [
    (tempoact.wrap(module, np.zeros(3), rate=50), "thread", np.ones(3)),
    ("support:Adder", "process", {"add": 1}),
]:
    with tempoact.serve(model=model, isolation=isolation) as runtime:
        with tempoact.connect(runtime.address) as client, client.control(action_key=None) as loop:
            loop.prime(observation)
            during = settings()
    for after in (during, settings()):
        assert after == before, [key for key in before if after[key] != before[key]]
print("untouched")
"""


def test_signals_logging_torch_and_zeromq_are_left_alone():
    command = [sys.executable, "-c", HOST]
    host = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (host.stdout, host.stderr) == ("untouched\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it counts through /proc")
@pytest.mark.parametrize(("isolation", "rounds"), [("thread", 10), ("process", 2)])
def test_starting_and_stopping_leaks_no_thread_or_descriptor(isolation, rounds):
    def run_once():
        with connected("robot_support:Tracer", isolation=isolation) as client:
            client.control().prime({"x": 1.0})

    def held():
        return [len(list(Path("/proc/self", each).iterdir())) for each in ("task", "fd")]

    run_once()
    before = held()
    for _ in range(rounds):
        run_once()
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert not [each for each in threading.enumerate() if each.name.startswith("tempoact")]


def test_closed_loops_leave_nothing_in_their_client():
    with connected(Tracer()) as client:
        for _ in range(5):
            with client.control() as loop:
                loop.prime({"x": 1.0})
        wait_for(lambda: not client._actor.timers)
        assert client.status()["sessions"] == []


def test_runtimes_in_one_process_are_independent():
    def constant(value):
        return tempoact.wrap(lambda batch: np.full((len(batch), 8), value), 0.0, rate=50)

    with connected(constant(1)) as first:
        survivor = first.control(max_age=math.inf)
        with connected(constant(2)) as second:
            loop = second.control(max_age=math.inf)
            loop.prime(0.0)
            assert loop.tick(0.0).action == 2
        survivor.prime(0.0)
        assert survivor.tick(0.0).action == 1


def test_the_hosts_event_loop_runs_on_while_the_model_works():
    async def host(model):
        with tempoact.serve(model=model) as runtime:
            async with (
                tempoact.connect_async(runtime.address) as client,
                await client.control(max_age=math.inf) as loop,
            ):
                model.hold()
                priming = asyncio.create_task(loop.prime({"x": 1.0}))
                while not model.batches:
                    await asyncio.sleep(0.001)
                assert not priming.done()
                model.release(1000)
                await priming
                return loop.tick({"x": 1.0})

    assert asyncio.run(host(Tracer())).action.tolist() == [1, 0]


def test_a_runtime_starts_off_the_main_thread():
    def host():
        with connected("robot_support:Tracer") as client, client.control() as loop:
            loop.prime({"x": 1.0})
            chunks.append(loop.counters.chunks)

    chunks = []
    thread = threading.Thread(target=host)
    thread.start()
    thread.join()
    assert chunks == [1]
