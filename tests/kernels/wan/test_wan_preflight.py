"""What a worker refuses or plans before it fetches a weight, on GPUs that are only sizes."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from abot_support import TINY, build, make, write_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tempoact
from tempoact.config import builtin_names, load_config
from tempoact.kernels.device.backends import Device
from tempoact.kernels.wan import attention, checkpoint, fp8, paths
from tempoact.runtime import fitting, loading
from tempoact.runtime.importing import build_model

GPU_CONFIGS = [name for name in builtin_names() if load_config(name).device == "cuda"]
CAPABILITIES = {16: (8, 9), 24: (8, 9), 32: (12, 0), 48: (8, 9), 80: (9, 0)}  # by GB
CONTEXT_BYTES = 600_000_000
IMAGE = np.zeros((32, 64, 3), np.uint8)


class Card(Device):
    def __init__(self, monkeypatch, gb, capability=None):
        super().__init__("cuda:0")
        self.nbytes = gb * 10**9
        properties = SimpleNamespace(total_memory=self.nbytes)
        capability = capability or CAPABILITIES[gb]
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(checkpoint, "require", lambda *_: pytest.fail("it went to the hub"))

    def free_bytes(self):
        return self.nbytes - CONTEXT_BYTES

    def describe(self):
        return "a card"


def plan_slots(card, name, **options):
    """What `bring_up` would reserve, if the estimate is what the device then shows."""
    config = load_config(name, {"model_options": options})
    model = build_model(config)
    config = fitting.fit_config(model, card, config)
    fixed, workspace, state = model.preflight(card.name)
    usable_bytes = int((card.free_bytes() - fixed) * (1 - config.memory_reserve))
    return loading.count_slots(config, usable_bytes - config.max_batch * workspace, state)


def refusal(card, name, overrides=(), **options):
    config = load_config(name, dict(overrides, model_options=options))
    with pytest.raises(tempoact.Error) as caught:
        loading.bring_up(build_model(config), card, config, None)
    assert caught.value.code == "bad_config" and "\n" not in caught.value.message
    return caught.value.message


SLOTS = {  # on 24, 32, 48 and 80 GB, as the manual lists them
    "abot-24gb": [2, 2, 2, 2],
    "abot-h100": [1, 4, 5, 12],
    "abot-h100-fp8": [3, 5, 6, 14],
    "abot-official": [1, 1, 1, 5],
    "dreamx-h100": [1, 2, 3, 8],
    "iris-h100": [1, 3, 4, 10],
    "iris-official": [1, 1, 1, 5],
}


def test_every_gpu_config_plans_these_slots(monkeypatch):
    cards = (24, 32, 48, 80)
    planned = {x: [plan_slots(Card(monkeypatch, gb), x) for gb in cards] for x in GPU_CONFIGS}
    assert planned == SLOTS


@pytest.mark.parametrize("name", GPU_CONFIGS)
def test_every_gpu_config_compiles(name):
    assert load_config(name).model_options["compile"]


@pytest.mark.parametrize("name", sorted(set(GPU_CONFIGS) - {"abot-24gb", "abot-h100-fp8"}))
def test_a_config_that_does_not_fit_names_one_that_does(monkeypatch, name):
    card = Card(monkeypatch, 16)
    assert "15.4 GB free for each worker: the config abot-24gb fits" in refusal(card, name)
    assert plan_slots(card, "abot-24gb") == 1


def test_it_names_no_config_that_the_card_cannot_run(monkeypatch):
    assert "no built-in config fits" in refusal(Card(monkeypatch, 16, (8, 6)), "abot-h100")


def test_a_resident_text_encoder_does_not_fit_24_gb(monkeypatch):
    text = refusal(Card(monkeypatch, 24), "abot-h100", text_encoder_on="device")
    assert "needs about 26.8 GB" in text and "abot-24gb fits" in text


def test_too_small_a_memory_bytes_is_named_as_the_cause(monkeypatch):
    assert "raise it" in refusal(Card(monkeypatch, 80), "abot-h100", {"memory_bytes": 10**9})


@pytest.mark.parametrize(
    ("card", "options", "cure"),
    [
        ((80, (8, 0)), {}, 'set dtype = "bfloat16"'),
        ((80,), {"compile": False}, "set compile = true"),
        ((80,), {"text_encoder": "none"}, "never saw: remove that line"),
        ((80,), {"image_encoder": "none"}, 'set image_encoder = "wan"'),
        ((80,), {"num_heads": 12}, "num_heads is 24"),
        ((80,), {"text_len": 64}, "text_len is 512"),
        ((80,), {"eps": 1.0}, "eps is 1e-06"),
    ],
)
def test_a_hopeless_setting_stops_the_start_and_names_the_cure(monkeypatch, card, options, cure):
    assert cure in refusal(Card(monkeypatch, *card), "abot-h100-fp8", **options)


def test_the_small_cards_config_runs_with_its_cure_without_fp8(monkeypatch):
    assert plan_slots(Card(monkeypatch, 24, (8, 6)), "abot-24gb", dtype="bfloat16") == 2


@pytest.mark.parametrize(
    ("linear", "elementwise", "cure"),
    [("fp8-widened", "compiled", "update torch"), ("fp8", "eager", "Python's headers")],
)
def test_a_gpu_never_serves_fp8_on_a_fallback(monkeypatch, linear, elementwise, cure):
    Card(monkeypatch, 80)
    monkeypatch.setattr(fp8, "native_product", lambda _: fp8.widened_product)
    wanted = iter([linear, elementwise, "flash2"])
    monkeypatch.setattr(paths, "_first_right", lambda _, x, __: (name := next(wanted), x[name]))
    with pytest.raises(tempoact.Error, match=f'{cure}, or set dtype = "bfloat16"'):
        make(dtype="fp8", compile=True).load("cuda")


@pytest.mark.parametrize(("generation", "first"), [(9, "cudnn"), (10, "cudnn"), (12, "flash2")])
def test_cudnn_is_not_preferred_on_an_rtx_5090(monkeypatch, generation, first):
    Card(monkeypatch, 32, (generation, 0))
    names = attention.preferred(torch.device("cuda"), torch.bfloat16)
    assert next(name for name in names if name in ("cudnn", "flash2")) == first


class Allocations(TorchDispatchMode):
    """The bytes of the meta tensors that are alive, and the most that they have been."""

    def __init__(self):
        super().__init__()
        self.storages, self.nbytes, self.peak_bytes = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            is_meta = isinstance(x, torch.Tensor) and x.is_meta
            if is_meta and (storage := x.untyped_storage()) not in self.storages:
                self.storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.nbytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.nbytes)


@pytest.mark.parametrize("name", ["abot-24gb", "iris-h100", "dreamx-h100"])
def test_the_estimate_is_what_the_full_size_model_allocates(monkeypatch, name):
    monkeypatch.setattr(paths, "_first_right", lambda _, choices, __: [*choices.items()][-1])
    config = load_config(name, {"model_options": {"weights": "random", "num_layers": 3}})
    model = build_model(config)
    fixed, workspace, state = model.preflight("meta")
    with Allocations() as held:
        model.load("meta")
        loaded_bytes = held.nbytes
        model.reserve(1)
        model.engine.dit.attend = attention.flash2
        states = [model.open(None, 0)]
        held.peak_bytes = reserved_bytes = held.nbytes
        for _ in range(2):
            states = [each for each, _ in model.step(states, [{"keys": "W"}])]
            model.commit(states)
    assert state == model.state_bytes()
    assert abs(fixed - loaded_bytes) < 100e6
    assert 0.9 < workspace / (held.peak_bytes - reserved_bytes) < 1.3


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It has the released files, and so no starting views."""
    folder = write_checkpoint(tmp_path_factory.mktemp("checkpoint"), latent_channels=48)
    return TINY | {"weights": str(folder), "latent_channels": 48}


@pytest.mark.parametrize("encoder", ["text_encoder", "image_encoder"])
def test_weights_that_come_with_an_encoder_are_not_served_without_it(trained, encoder):
    with pytest.raises(tempoact.Error, match=f'{encoder} = "none"'):
        tempoact.serve(model="abot-world", model_options=trained | {encoder: "none"})


def test_trained_weights_need_a_picture_but_a_world_saved_without_one_opens(trained, tmp_path):
    def serve(model):
        return tempoact.serve(model=model, max_batch=1, max_sessions=2)

    class Lenient(type(make())):
        def load(self, device):
            super().load(device)
            self.required_init_fields = ()

    with serve(Lenient(**trained)) as runtime, tempoact.connect(runtime.address) as client:
        session = client.open({"prompt": "a hill"})
        session.save(tmp_path / "unplayed", compact=True)
        expected = [session.step({"keys": "W"}).data["frames"]]
        session.save(tmp_path / "played", compact=True)
        expected.append(session.step({"keys": "W"}).data["frames"])
    with serve(make(**trained)) as runtime, tempoact.connect(runtime.address) as client:
        for init in (None, {"prompt": "a hill"}, {"image": None}):
            with pytest.raises(tempoact.Error, match=r'without "image".*client\.open'):
                client.open(init)
        with client.open({"image": IMAGE}) as session:
            assert session.step({"keys": "W"}).items == 9
        for name, frames in zip(("unplayed", "played"), expected, strict=True):
            with client.restore(tmp_path / name) as session:
                np.testing.assert_array_equal(session.step({"keys": "W"}).data["frames"], frames)


@pytest.mark.parametrize("options", [{}, load_config("demo").model_options])
def test_random_weights_and_starting_views_need_no_picture_and_offer_no_grey_one(options):
    model = build(**options)
    assert (model.required_init_fields, model.example_init) == ((), None)
