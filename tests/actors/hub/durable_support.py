"""Ways to start, watch and disturb a server, all through its public face."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from durable_models import fold
from support import PATIENCE_S, wait_for

import tempoact

COMMAND = [sys.executable, "-m", "tempoact"]
HERE = Path(__file__).parent  # commands run here, where they find the models


@contextmanager
def refused(code, match=None):
    with pytest.raises(tempoact.Error, match=match) as caught:
        yield
    assert caught.value.code == code


@contextmanager
def serving(model, **settings):
    """A client of a new server. A bare name is that of one of `durable_models`."""
    is_bare = isinstance(model, str) and ":" not in model
    with (
        tempoact.serve(
            model=f"durable_models:{model}" if is_bare else model, **settings
        ) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
    ):
        yield client


def record(client, session):
    return next(each for each in client.status()["sessions"] if each["id"] == session.id)


def workers(client):
    return {each["id"]: each for each in client.status()["workers"]}


def ready_workers(client, count):
    def all_ready():
        found = workers(client)
        return [each["state"] for each in found.values()] == ["ready"] * count and found

    return wait_for(all_ready)


def counter(client, name):
    return client.status()["counters"].get(name, 0)


def other_worker(client, session):
    return next(name for name in workers(client) if name != session.worker)


class Account:
    """A session of a Ledger, which checks each chunk against its own sum."""

    def __init__(self, session, total=0, index=0):
        self.session, self.total, self.index = session, total, index

    def step(self, times=1, **extra):
        for _ in range(times):
            add = self.index + 1
            chunk = self.session.step({"add": add, **extra})
            self.check(chunk, add)
        return chunk

    def check(self, chunk, add):
        self.total = fold(self.total, add)
        assert (chunk.index, chunk.data["total"][0]) == (self.index, self.total)
        self.index += 1


def open_account(client, init=None, seed=0, **options):
    return Account(client.open(init, seed=seed, **options), total=seed)


def run_command(*arguments):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=HERE,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


@contextmanager
def running(*arguments, program=COMMAND):
    """A command in the background, whose output is on its `stdout`."""
    with subprocess.Popen(
        [*program, *map(str, arguments)],
        cwd=HERE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_S)
            finally:
                process.kill()


@contextmanager
def bare_hub(model, *arguments, bind="tcp://127.0.0.1:*"):
    """`tempoact serve` without workers of its own: its process, and its address."""
    flags = ["--model", f"durable_models:{model}", "--workers", 0, "--set", "isolation=thread"]
    with running("serve", *flags, "--bind", bind, *arguments) as process:
        yield process, re.fullmatch(r"listening on (\S+)\n", process.stdout.readline())[1]
