"""A worker stays on its own GPU. torch.cuda is a stand-in here, so this checks only our calls."""

import queue
import threading
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from support import PATIENCE_S, Adder

import tempoact
from tempoact.actors.worker.driver import SideThread
from tempoact.actors.worker.executor import Executor


@pytest.fixture
def current_gpu(monkeypatch):
    """As in CUDA, each thread has a current GPU of its own, which is 0 until it chooses."""
    thread = threading.local()
    stream = SimpleNamespace(synchronize=lambda: None)
    for name, function in {
        "device_count": lambda: 2,
        "set_device": lambda index: setattr(thread, "gpu", index),
        "get_device_name": lambda: "a stand-in",
        "Stream": lambda: stream,
        "current_stream": lambda *_: stream,
        "mem_get_info": lambda: (10**9, 10**9),
        "memory_reserved": lambda: 0,
        "empty_cache": lambda: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return lambda: getattr(thread, "gpu", 0)


def test_the_executor_and_every_side_thread_are_on_the_workers_gpu(current_gpu, monkeypatch):
    seen = queue.SimpleQueue()

    def make_executor(model, device, driver, *rest):
        seen.put(("executor", current_gpu()))
        for name in get_args(SideThread):
            driver.offload(name, lambda name=name: seen.put((name, current_gpu())))
        return Executor(model, device, driver, *rest)

    monkeypatch.setattr("tempoact.runtime.worker.Executor", make_executor)
    names = ["executor", *get_args(SideThread)]
    with tempoact.serve(model=Adder, device="cuda:1"):
        assert dict(seen.get(timeout=PATIENCE_S) for _ in names) == dict.fromkeys(names, 1)
    assert current_gpu() == 0
