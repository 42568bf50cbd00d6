"""A fingerprint's name is in users' saves, so it must never change, and must cover every size."""

from dataclasses import fields

import pytest

from tempoact.bench.speed.kernel_speed import config_options
from tempoact.kernels.abot.model import Abot, Iris
from tempoact.kernels.dreamx.model import DreamX
from tempoact.kernels.identity import name_of
from tempoact.kernels.wan import checkpoint
from tempoact.kernels.wan.dims import Dims, Settings
from tempoact.runtime.importing import find_model_class

# With one layer of weights that have no values, so that no CPU's rounding enters.
FINGERPRINTS = {
    "abot-h100": "abot-world:d920ca28ce28374a3c1eea4de4feb811",
    "abot-h100-fp8": "abot-world:385754a562ebfe986e6d00751b9281b2",
    "iris-h100": "abot-world:d7dc0f3056ab58e002a1d05c1e382c2d",
    "dreamx-h100": "dreamx-world:7827bd465927d5e9c8605e44925000d4",
}


@pytest.mark.parametrize("config", FINGERPRINTS)
def test_a_config_keeps_its_fingerprint(config, monkeypatch):
    model = find_model_class(FINGERPRINTS[config].partition(":")[0])(
        **config_options(config) | {"weights": "random", "compile": False, "num_layers": 1}
    )
    monkeypatch.setattr(checkpoint, "_digest", lambda x: repr(tuple(x.shape)).encode())
    model.load("meta")
    assert name_of(model.fingerprint()) == FINGERPRINTS[config]


@pytest.mark.parametrize(
    ("family", "refused"),
    [
        (Abot, {"event_len"}),
        (Iris, set()),
        (DreamX, {"event_len", "references", "reference_height", "reference_width"}),
    ],
)
def test_a_new_size_or_setting_cannot_be_left_out_of_an_identity(family, refused):
    names = {each.name for kind in (Dims, Settings, family) for each in fields(kind)}
    covered = {name for name in names if any(f"{{{name}{x}" in family.identity for x in "}!")}
    assert names - covered == refused
