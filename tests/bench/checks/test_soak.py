"""A short soak passes, and one with a planted fault does not."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tempoact.bench.checks.soak.model import STATE_BYTES, Chain, noise

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it measures through /proc"),
    pytest.mark.timeout(300),
]


class FlipsABit(Chain):
    """In the last byte of a chunk, and only from a state that has been restored."""

    def open(self, init, seed):
        state = super().open(init, seed)
        return state | {"opened_at": id(state["ballast"])}

    def step(self, states, inputs):
        results = super().step(states, inputs)
        for state, output in results:
            output["pixels"].view(np.uint8)[0, -1] ^= state["opened_at"] != id(state["ballast"])
        return results


class Leaks(Chain):
    """Once in each round, as the session with seed 0 leaves the worker."""

    def __init__(self):
        self.leaked = []

    def close(self, state):
        if state["ballast"][0] == noise(0, STATE_BYTES)[0]:
            self.leaked.append((np.ones(400_000_000, np.uint8), os.open(os.devnull, os.O_RDONLY)))
            threading.Thread(target=threading.Event().wait, daemon=True).start()


def soak(folder, *options):
    command = [
        sys.executable,
        "-m",
        "tempoact.bench.checks.soak",
        "--seconds",
        "0",
        "--out",
        folder,
    ]
    # Two rounds cannot average out what the allocator keeps, so it is told to keep nothing.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    run = subprocess.run([*command, *options], cwd=Path(__file__).parent, env=environment)
    return run.returncode, json.loads((folder / "soak.json").read_text())


def test_a_short_soak_passes_in_both_isolations(tmp_path):
    status, results = soak(tmp_path)
    assert {name: each["failures"] for name, each in results.items()} == {
        "process": [],
        "thread": [],
    }
    assert status == 0
    for each in results.values():
        assert each["counters"]["closed_lease_expired"] == 4
        assert min(each["counters"]["worker_failures"], each["counters"]["recoveries"]) >= 2


def test_one_wrong_bit_fails_the_soak(tmp_path):
    status, results = soak(tmp_path, "--isolation", "process", "--model", "test_soak:FlipsABit")
    (failure,) = results["process"]["failures"]
    assert (status, failure.endswith("is wrong")) == (1, True)


def test_leaks_fail_the_soak(tmp_path):
    status, results = soak(tmp_path, "--isolation", "process", "--model", "test_soak:Leaks")
    assert status == 1
    assert [each.partition(" grew")[0] for each in results["process"]["failures"]] == [
        "the worker's memory_mb",
        "the worker's descriptors",
        "the worker's threads",
    ]
