import pytest
from support import Adder

import tempoact
from tempoact import Controls
from tempoact.runtime.describing import describe_model

W, S = {"key": "W"}, {"key": "S"}


def declaring(controls):
    model = Adder()
    model.controls = controls
    return model


def test_a_client_reads_the_controls_with_every_field_filled_in():
    controls = Controls(
        keys=(W, {"key": "1"}, {"key": "_", "label": "Jump", "codes": ("Space", "Gamepad0")}),
        axes=[{"keys": "W1", "gamepad": 1.0}, {"field": "turn", "mouse": "x"}],
        text={"field": "event"},
    )
    with (
        tempoact.serve(model=declaring(controls)) as runtime,
        tempoact.connect(runtime.address) as client,
    ):
        assert client.describe()["controls"] == {
            "keys": [
                {"key": "W", "label": "W", "codes": ["KeyW"]},
                {"key": "1", "label": "1", "codes": ["Digit1"]},
                {"key": "_", "label": "Jump", "codes": ["Space", "Gamepad0"]},
            ],
            "axes": [
                {"label": "W1", "keys": "W1", "field": None, "mouse": None, "gamepad": 1},
                {"label": "turn", "keys": None, "field": "turn", "mouse": "x", "gamepad": None},
            ],
            "text": {"field": "event", "label": "event"},
        }


@pytest.mark.parametrize(
    ("controls", "text"),
    [
        ({"throttle": 0.5}, "tempoact.Controls"),
        (Controls(keys="WASD"), "keys must be a list of dicts"),
        (Controls(keys=["W"]), r"keys\[0\] must be a dict"),
        (Controls(keys=[W, {"key": "Space"}]), r"keys\[1\]: 'key' must be one character"),
        (Controls(keys=[{"key": " "}]), "needs 'codes'"),
        (Controls(keys=[W | {"codes": ["w"]}]), "'w' is not a code such as KeyW"),
        (Controls(keys=[W | {"lable": "Go"}]), "did you mean 'label'"),
        (Controls(keys=[W, W]), "key 'W' is already taken"),
        (Controls(keys=[W, {"key": "w"}]), "code 'KeyW' is already taken"),
        (Controls(keys=[W], axes=[{"keys": "WS"}]), "steers 'S', which is not a key"),
        (Controls(keys=[W, S], axes=[{"keys": "WW"}]), "two different keys"),
        (Controls(keys=[W, S], axes=[{"keys": "WS", "field": "v"}]), "either 'keys' or 'field'"),
        (Controls(axes=[{"field": "v"}]), "nothing moves 'v'"),
        (Controls(axes=[{"field": "v", "mouse": "z"}]), "one of x, y"),
        (Controls(axes=[{"field": "v", "gamepad": -1}]), "at least 0"),
        (Controls(axes=[{"field": name, "gamepad": 0} for name in "uv"]), "axis 0 is already"),
        (Controls(text={"field": "events"}), "field 'events' is already taken"),
        (Controls(text="event"), "text must be a dict"),
    ],
)
def test_a_bad_declaration_stops_the_start_and_names_its_fault(controls, text):
    with pytest.raises(tempoact.Error, match=rf"Adder\.controls.*{text}.*bad_config"):
        describe_model(declaring(controls))
