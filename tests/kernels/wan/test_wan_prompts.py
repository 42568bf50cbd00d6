"""The text encoder: streamed from the host, and run where no other session waits for it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from abot_support import assert_identical, make, write_checkpoint
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.kernels.wan import encoders, prompts

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
SIZES = {"latent_channels": 48}
IRIS = {"version": "iris", "event_len": 3, "references": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"), **SIZES)


def loaded(folder, **options):
    model = make(weights=folder, image_encoder="taehv", **SIZES | options)
    model.load("cpu")
    return model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_streamed_encoder_gives_the_resident_ones_values(folder, dtype):
    resident, streamed = (
        loaded(folder, text_encoder_on=x, dtype=dtype) for x in ("device", "host")
    )
    for text in ("", "a red hill", "red " * 50):
        got, expected = (x.conditioner.prompt(text).embedding for x in (streamed, resident))
        assert_identical(got, expected)
    assert streamed.fingerprint() == resident.fingerprint()


def test_a_streamed_encoder_has_one_layer_on_the_device_at_a_time(folder):
    """The file is bfloat16, so here a weight in float32 is one that is "on the device"."""
    model, layers, counts = loaded(folder, text_encoder_on="host"), [], []

    def note(module, _):
        if isinstance(module, encoders._Visitor):
            layers.append(module)
        elif isinstance(module, torch.nn.Linear):
            counts.append(sum(next(x.parameters()).dtype == torch.float32 for x in layers))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        model.conditioner.prompt("a hill")
    assert len(layers) == 2 and set(counts) == {1}
    assert {x.dtype for layer in layers for x in layer.parameters()} == {torch.bfloat16}


def test_a_text_is_known_while_it_is_recent_or_in_use():
    cache = prompts.TextCache(lambda *_: torch.zeros(1), torch.device("cpu"))
    held = cache("held", 1)
    for number in range(prompts.CACHED_TEXTS + 1):
        cache(str(number), 1)
    assert [cache.knows(x, 1) for x in ("held", "0", "1")] == [True, False, True]
    assert cache("held", 1) is held


class Gate:
    """Stands in the text encoder: a text with "red" in it waits there until it is let through."""

    def __init__(self, monkeypatch):
        self.is_open, self.waiting, self.threads = threading.Event(), [], set()
        load = encoders.load_umt5
        monkeypatch.setattr(encoders, "load_umt5", lambda *given: self._wrap(load(*given)))

    def _wrap(self, encode):
        def gated(text, most_tokens):
            if "red" in text:
                self.waiting.append(text)
                self.threads.add(threading.current_thread().name)
                assert self.is_open.wait(PATIENCE_S)
            return encode(text, most_tokens)

        return gated


def serve(folder, **options):
    options = {"weights": os.fspath(folder), "image_encoder": "taehv"} | SIZES | options
    return tempoact.serve(model=make(recovery="rebuild", **options), max_batch=2, max_sessions=4)


def frames_of(chunk):
    return chunk.data["frames"]


@pytest.mark.parametrize("way", ["open", "prompt", "event", "restore"])
def test_nobody_else_waits_for_a_new_text(folder, monkeypatch, tmp_path, way):
    init, save = {"image": IMAGE, "prompt": "a hill"}, tmp_path / "save"

    def act(client):
        if way == "restore":
            return frames_of(client.restore(save).step({"keys": "W"}))
        session = client.open(init | ({"prompt": "red"} if way == "open" else {}))
        return frames_of(session.step({"keys": "W"} | ({} if way == "open" else {way: "red"})))

    with serve(folder, **IRIS) as runtime, tempoact.connect(runtime.address) as client:
        with client.open(init) as saved:
            saved.step({"keys": "A", "prompt": "a red hill"})
            saved.save(save, compact=True)
        expected = act(client)

    gate = Gate(monkeypatch)
    with (
        serve(folder, **IRIS) as runtime,
        tempoact.connect(runtime.address, timeout=PATIENCE_S) as client,
        ThreadPoolExecutor() as pool,
    ):
        bystander = client.open(init)
        waiting = pool.submit(act, client)
        wait_for(lambda: gate.waiting)
        assert [bystander.step({"keys": "W"}).index for _ in range(3)] == [0, 1, 2]
        assert not waiting.done()
        gate.is_open.set()
        np.testing.assert_array_equal(waiting.result(), expected)
    assert len(gate.waiting) == 1 and not any("executor" in name for name in gate.threads)


def test_an_encoder_that_fails_costs_only_that_input(folder, monkeypatch):
    def load(*_):
        return lambda text, _: torch.ones(1, 8) / ("red" not in text or 1 // 0)

    monkeypatch.setattr(encoders, "load_umt5", load)
    with serve(folder) as runtime, tempoact.connect(runtime.address) as client:
        session = client.open({"image": IMAGE})
        with pytest.raises(tempoact.Error, match="ZeroDivisionError"):
            session.step({"keys": "W", "prompt": "red"})
        assert session.step({"keys": "W", "prompt": "a hill"}).index == 0
