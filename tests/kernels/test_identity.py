"""A model's default version follows its weights and its options, and nothing else."""

import array
import collections
import dataclasses
import functools
import os
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import tempoact
from tempoact.actors.hub.core.versions import mismatch
from tempoact.config import Config
from tempoact.kernels.state.checksums import checksum
from tempoact.runtime.describing import describe_model
from tempoact.runtime.importing import build_model

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

GAIN = np.ones(3)
CALLS = []


class Holding(tempoact.Model):
    def __init__(self, held=None, **_):
        self.held = held

    def open(self, init, seed):
        return 0

    def step(self, states, inputs):
        return [(state, {"held": repr(self.held)}) for state in states]


@dataclasses.dataclass(slots=True)
class Layer:
    gain: float

    def __call__(self, x):
        return x * self.gain


def linear(gain):
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(layer.weight, gain)
    return torch.nn.Sequential(layer)


class Scale(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain


def one_of_many(gain):
    weights = np.zeros((3000, 2000), np.float32)
    weights[1234, 567] = gain
    return weights


HOLDERS = {
    "a number": lambda gain: gain,
    "text": str,
    "an array": lambda gain: np.full(3, gain),
    "one item of a large array": one_of_many,
    "a tensor of 16 bits": lambda gain: torch.full((3,), gain).bfloat16(),
    "a module": linear,
    "nested containers": lambda gain: {"layers": [(np.ones(2), np.full(2, gain))]},
    "a long list": lambda gain: [0.0] * 500 + [gain],
    "a set": lambda gain: {"a", "b", str(gain)},
    "a set of tuples": lambda gain: {(0, gain)},
    "a dict's tuple keys": lambda gain: {(0, gain): 1},
    "a long dict in any order": lambda gain: {int(x): gain for x in np.random.permutation(99)},
    "a read-only dict": lambda gain: MappingProxyType({"gain": gain}),
    "ragged arrays": lambda gain: np.array([np.ones(2), np.full(3, gain)], object),
    "a plain array": lambda gain: array.array("d", [gain]),
    "a cached function": lambda gain: functools.cache(lambda x: x * gain),
    "a namespace": lambda gain: SimpleNamespace(gain=gain),
    "an object with slots": Layer,
    "a closure": lambda gain: lambda x: x * gain,
    "a default": lambda gain: lambda x, gain=gain: x * gain,
    "a partial": lambda gain: functools.partial(np.multiply, np.array(gain)),
    "a bound method": lambda gain: Layer(gain).__call__,
    "another model": Holding,
    "a dict of another kind": lambda gain: collections.UserDict(gain=gain),
    "bytes among objects": lambda gain: np.array([b"%d" % gain], object),
    "a dotted name": lambda gain: {1: "np.tanh", 2: "np.sin"}[gain],
    "a library's function": lambda gain: {1: np.tanh, 2: np.sin}[gain],
    "a function": lambda gain: {1: linear, 2: one_of_many}[gain],
    "a lambda": lambda gain: {
        1: lambda x: x * 2,
        2: lambda x: x + 2,
    }[gain],
    "a class": lambda gain: {1: torch.nn.ReLU, 2: torch.nn.Tanh}[gain],
    "a type of number": lambda gain: {1: torch.half, 2: torch.float}[gain],
    "a kind of layer": lambda gain: {1: torch.nn.ReLU, 2: torch.nn.Tanh}[gain](),
    "a layer's bounds": lambda gain: torch.nn.Sequential(torch.nn.Hardtanh(-gain, gain)),
    "a frozen module": lambda gain: torch.jit.freeze(torch.jit.script(linear(gain).eval())),
    "a traced constant": lambda gain: torch.jit.trace(Scale(gain), torch.ones(2)),
    "a scripted attribute": lambda gain: torch.jit.script(Scale(gain)),
    "a graph's constant": lambda gain: torch.fx.symbolic_trace(Scale(gain)),
    "a vocabulary": lambda gain: Tokenizer(WordLevel({"a": 0, str(gain): 1}, "a")),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_it_follows_the_weights_wherever_they_are_kept(make):
    first, again, other = (Holding(make(gain)).fingerprint() for gain in (1.0, 1.0, 2.0))
    assert first == again != other and first.startswith("Holding+")


@pytest.mark.parametrize("name", ["a module", "an object with slots", "a closure", "a partial"])
def test_a_wrapped_policys_version_follows_its_weights(name):
    models = (tempoact.wrap(HOLDERS[name](gain), np.ones(2), rate=1) for gain in (1.0, 1.0, 2.0))
    first, again, other = (each.fingerprint() for each in models)
    assert first == again != other


def global_policy(batch):
    CALLS.append(batch)
    return np.tile(batch[:, None] * GAIN, (1, 2, 1))


def test_a_global_counts_unless_the_policy_writes_to_it(monkeypatch):
    def loaded():
        (model := tempoact.wrap(global_policy, np.ones(3), rate=1)).load("cpu")
        return model.fingerprint()

    assert (first := loaded()) == loaded() and CALLS
    monkeypatch.setitem(globals(), "GAIN", -GAIN)
    assert loaded() != first


class Restless(Holding):
    made = 0

    def load(self, device):
        Restless.made += 1
        self.device, self.pid, self.loaded_at = device, os.getpid(), time.time()
        self.lock, self.chance = threading.Lock(), np.random.default_rng()
        self.cache, self.calls, self.scratch = {}, 0, np.random.rand(4)
        self.table = {"gain": self.held, "hits": 0}
        self.held = None
        self.place()

    def place(self):
        self.net = linear(self.table["gain"])

    def step(self, states, inputs):
        self.place()
        self.net = self.net.to("cpu")
        with self.lock:
            self.calls += 1
            self.table["hits"] += 1
            self.cache[len(self.cache)] = np.ones(2)
            np.add(self.scratch, self.chance.normal(), out=self.scratch)
        return [(state, {"where": [self.device, self.pid]}) for state in states]


def test_it_ignores_caches_counters_and_where_the_model_runs():
    models = Restless(1.0), Restless(1.0), Restless(2.0)
    for model, device in zip(models, ("cpu", "cuda:1", "cpu"), strict=True):
        model.load(device)
    models[1].step([0], [None])
    first, stepped, other = (each.fingerprint() for each in models)
    assert first == stepped != other
    assert set(first.parts) == {"self.table['gain']", "self.net.0", "self.net.0.weight"}


class Learner:
    def __init__(self, gain):
        self.weights, self.training = np.full(2, gain), False

    def __call__(self, x):
        if self.training:
            self.weights += x
        return self.weights * x

    def update(self, gradient):
        self.weights -= gradient


class Converts(Holding):
    def step(self, states, inputs):
        self.held = torch.compile(self.held.to("cpu").eval())


class Adds(Holding):
    def step(self, states, inputs):
        return self.held.add(1)


class UpdatesItsStates(Holding):
    def step(self, states, inputs):
        states[0].update(at=self.held(1))


class Encloses(Holding):
    def __init__(self, held):
        self.held = lambda x: x * held * self.rate


class LoadsInOpen(Holding):
    def __init__(self, held):
        self.waiting = [held]

    def load(self, device):
        self.held = self.waiting.pop()

    def open(self, init, seed):
        return np.load(init)


class FillsGaps(Holding):
    def step(self, states, inputs):
        self.held.pop("old", None)
        self.held[inputs[0]] = self.held.setdefault(inputs[1], 0.0)


class Casts(Holding):
    def step(self, states, inputs):
        self.held = float(self.held)


class ConvertsByTurns(Holding):
    def step(self, states, inputs):
        converted = self.held.half() if inputs[0] else self.held
        self.held, self.calls = converted, 1


class LoadsIfItMust(Holding):
    def step(self, states, inputs):
        if self.held is None:
            self.held = np.zeros(2)
        self.held[0] = 0


class ReadsByName(Holding):
    def __init__(self, held):
        self.gain_up = held

    def step(self, states, inputs):
        return getattr(self, "gain_up", None)


def enclosing(table):
    return lambda word: table.setdefault(word, 0.0)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (FillsGaps, lambda gain: {"word": gain}),
        (Holding, lambda gain: enclosing({"word": gain})),
        (Casts, float),
        (ConvertsByTurns, torch.tensor),
        (LoadsIfItMust, lambda gain: np.full(2, gain)),
        (ReadsByName, float),
        (Converts, linear),
        (Adds, torch.tensor),
        (UpdatesItsStates, Learner),
        (Encloses, np.array),
        (LoadsInOpen, linear),
    ],
)
def test_weights_count_though_some_code_seems_to_change_them(kind, make):
    first, other = (kind(make(gain)) for gain in (1.0, 2.0))
    for model in (first, other):
        model.load("cpu")
    assert first.fingerprint() != other.fingerprint()


class Timer:
    def __init__(self):
        self.started = time.time()


class Practical(Holding):
    def load(self, device):
        self.since = time.monotonic()
        self.load_s: float = round(time.monotonic() - self.since, 6)
        self.about = {"name": f"worker-{uuid.uuid4().hex[:8]}", "folder": Path.cwd().name}
        self.frames = [torch.empty(4).to(device) for _ in range(2)]
        self.static_input, self.key = torch.randn(4), np.random.rand()
        self.frame = np.empty(4)
        self.filled = np.empty(4)
        self.filled[:] = 1
        self.timer, self.scratch = Timer(), np.zeros(4)

    @torch.no_grad()
    def step(self, states, inputs):
        self.scratch[:] = time.monotonic() - self.since - self.timer.started
        np.copyto(self.frame, self.filled * states[0].GAIN)
        self.static_input.copy_(inputs[0])
        self.key, _ = divmod(self.key, 1)
        return self.load_s, self.about, self.frames


def test_it_ignores_what_differs_between_equal_workers():
    (model := Practical()).load("cpu")
    assert set(model.fingerprint().parts) == {"self.filled"}


def test_a_word_counts_though_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, nested = Holding("train").fingerprint(), Holding("train/logs").fingerprint()
    for name in ("train", "train/logs", "test", "a", "b"):
        (tmp_path / name).mkdir()
    assert nested == Holding("train/logs").fingerprint()
    assert before == Holding("train").fingerprint() != Holding("test").fingerprint()
    for name in "ab":
        (tmp_path / name / "policy.onnx").write_text("weights")
    assert Holding("a").fingerprint() == Holding("b").fingerprint()


def test_it_is_the_same_in_another_process():
    code = f"import runpy; m = runpy.run_path({__file__!r}, run_name='other')\n"
    code += "print(m['Holding']([make(1.0) for make in m['HOLDERS'].values()]).fingerprint())"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    expected = Holding([make(1.0) for make in HOLDERS.values()]).fingerprint()
    assert done.stdout.strip() == expected, done.stderr


class FromFile(Holding):
    def __init__(self, path, temperature=1.0, **_):
        self.path, self.temperature = path, temperature
        self.held = np.load(path) if path.endswith(".npy") else None


def built(**options):
    return build_model(Config(model="", model_options=options), FromFile)


@pytest.mark.parametrize("suffix", [".npy", ".onnx"])
def test_it_follows_a_files_contents_and_not_its_place(tmp_path, suffix):
    versions = []
    for name, gain in (("a", 1.0), ("b", 1.0), ("a", 2.0)):
        with (path := tmp_path / f"{name}{suffix}").open("wb") as file:
            np.save(file, [gain])
        versions.append(built(path=str(path)).fingerprint())
    assert versions[0] == versions[1] != versions[2]


@functools.cache
def read_weights(name):
    return np.load(os.environ[name])


@functools.cache
def make_mask(length):
    return np.ones(length)


class CachesItsLoader(Holding):
    def step(self, states, inputs):
        return read_weights("WEIGHTS") * make_mask(len(states))


class CachesAProperty(Holding):
    @functools.cached_property
    def weights(self):
        return np.load(os.environ["WEIGHTS"])

    def step(self, states, inputs):
        return self.weights


class LoadsLate(Holding):
    def __init__(self):
        self.path, self.weights, self.held = os.environ["WEIGHTS"], None, np.ones(2)

    def step(self, states, inputs):
        if self.weights is None:
            self.weights = np.load(self.path)


@pytest.mark.parametrize("kind", [CachesItsLoader, CachesAProperty, LoadsLate])
def test_weights_count_though_they_are_loaded_only_when_needed(kind, tmp_path, monkeypatch):
    versions = []
    for gain, steps in ((1.0, 0), (1.0, 3), (2.0, 0)):
        monkeypatch.setenv("WEIGHTS", str(tmp_path / f"{len(versions)}.npy"))
        np.save(os.environ["WEIGHTS"], [gain])
        read_weights.cache_clear()
        model = kind()
        for size in range(steps):
            model.step([0] * size, [])
        versions.append(model.fingerprint())
    assert versions[0] == versions[1] != versions[2]


def test_an_option_counts_however_it_is_given():
    usual = FromFile("a.txt").fingerprint()
    assert built(path="a.txt").fingerprint() == usual
    assert built(path="a.txt", temperature=1).fingerprint() == usual
    assert built(path="a.txt", temperature=2).fingerprint() != usual
    assert built(path="a.txt", forgotten=True).fingerprint() != usual
    assert len({built(path="a.txt", forgotten=x).fingerprint() for x in (np.sin, np.cos)}) == 2


def test_a_mismatch_says_in_what_but_shows_no_text():
    first, second = (
        describe_model(built(path="a.txt", temperature=temperature, token=token))
        for temperature, token in ((0.5, "secret one"), (0.7, "secret two"))
    )
    why = mismatch(first, second)
    assert "differ in self.temperature (0.5, not 0.7), the option token (" in why
    assert "secret" not in why


def test_the_parts_of_a_large_model_are_few_and_still_tell_where():
    def make(gain):
        return Holding({"a": [np.ones(1)] * 999, "b": [np.full(1, gain)] * 999})

    first, second = describe_model(make(1)), describe_model(make(2))
    assert len(first.parts) == 2 and "differ in self.held['b'] (" in mismatch(first, second)


def test_a_checksum_ignores_the_library_and_the_layout():
    array = np.random.default_rng(0).random((2500, 2000), np.float32)
    alike = [array, np.asfortranarray(array), torch.from_numpy(array.T.copy()).T]
    assert len(set(map(checksum, alike))) == 1
    assert checksum(array.reshape(2000, 2500)) != checksum(array)


def test_workers_that_share_an_instance_agree_whatever_it_has_served():
    class Noting(Holding):
        example_inputs = (None,)

        def step(self, states, inputs):
            notes = self.held  # which hides the write
            notes.append(time.time())
            return [(state, {}) for state in states]

    with (
        tempoact.serve(model=Noting([]), workers=3) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        assert len({each["version"] for each in client.status()["workers"]}) == 1
