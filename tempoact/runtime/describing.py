"""What a model declares, checked and put in the form that the hub is told."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, get_args

from tempoact.actors.messages.cluster import ModelInfo, Recovery
from tempoact.errors import Error
from tempoact.kernels.actions import is_declaration, parse_actions
from tempoact.kernels.controls import Controls, parse_controls
from tempoact.kernels.identity import name_of
from tempoact.kernels.model import Form, Model, are_valid_forms, has_records
from tempoact.transport.wire.payload import pack

_RECOVERIES = get_args(Recovery)


def describe_model(model: Model, fingerprint: str | None = None) -> ModelInfo:
    """Also put the model's attributes in the one form that the rest of the runtime reads."""
    name = type(model).__name__
    try:
        rate, chunk_items = float(_attribute(model, "rate")), int(_attribute(model, "chunk_items"))
    except (TypeError, ValueError, OverflowError):
        rate, chunk_items = 0.0, 0
    if not 0 < rate < math.inf or chunk_items < 1:
        raise Error("bad_config", f"{name}.rate and {name}.chunk_items must be positive numbers")
    if (recovery := _attribute(model, "recovery")) not in _RECOVERIES:
        raise Error("bad_config", f"{name}.recovery must be one of {', '.join(_RECOVERIES)}")
    inputs, fields = _attribute(model, "example_inputs"), _attribute(model, "init_fields")
    about = {
        "example_init": model.example_init,
        "example_inputs": [inputs] if isinstance(inputs, Mapping) else _as_list(inputs),
        "init_fields": _as_list(fields),
    }
    if required := _as_list(_attribute(model, "required_init_fields")):
        about["required_init_fields"] = required
    vars(model).update(about)
    if model.chunk_items is not chunk_items:  # whether it declares them must stay plain to see
        vars(model)["chunk_items"] = chunk_items
    if model.controls is not None:
        if not isinstance(model.controls, Controls):
            raise Error("bad_config", f"{name}.controls must be a tempoact.Controls")
        about["controls"] = parse_controls(model.controls, f"{name}.controls")
    try:
        packed = pack(about)
    except Error as error:
        raise Error(error.code, f"{name}'s examples cannot be sent: {error.message}") from None
    fingerprint = model.fingerprint() if fingerprint is None else fingerprint
    info = ModelInfo(str(fingerprint), rate, chunk_items, recovery, packed)
    info.parts = getattr(fingerprint, "parts", {})
    if (earlier := name_of(info.fingerprint)) != info.fingerprint:
        info.accepted = {earlier: getattr(fingerprint, "name_covers_state", False)}
    info.may_accept = getattr(model.accepts, "__func__", None) is not Model.accepts
    info.rows_take_slots = type(model).reserve is not Model.reserve
    info.forms = _check_forms(model)
    if is_declaration(actions := getattr(model, "actions", None)):
        try:
            info.actions = parse_actions(actions)
        except ValueError as error:
            raise Error("bad_config", f"{name}.{error}") from None
    if has_records(model):
        info.has_records, info.kept_records = True, _kept_records(model)
    if recovery == "rebuild" and not info.kept_records:
        text = f'{name}.recovery is "rebuild", which needs `record`, `redo` and `kept_records`'
        raise Error("bad_config", text)
    return info


def _check_forms(model: Model) -> list[tuple[int, int]]:
    name, forms = type(model).__name__, []
    if not model.forms:
        return []
    with suppress(TypeError, ValueError, OverflowError):
        forms = [(int(items), int(effort)) for items, effort in model.forms]
    if not forms or forms != list(model.forms):
        text = "must be a list of tempoact.Form, with whole numbers for items and effort"
        raise Error("bad_config", f"{name}.forms {text}")
    if not (forms[0][0] == model.chunk_items and are_valid_forms(forms)):
        text = "must differ, have 1 to chunk_items items, and begin with the most items and effort"
        raise Error("bad_config", f"{name}.forms {text}")
    vars(model)["forms"] = [Form(*form) for form in forms]
    return forms


def _kept_records(model: Model) -> tuple[int, int] | None:
    if model.kept_records is None:
        return None
    with suppress(TypeError, ValueError):
        first, latest = model.kept_records
        if first == int(first) >= 0 and latest == int(latest) >= 1:
            return int(first), int(latest)
    text = "must be two whole numbers: how many of the first, and at least 1 of the latest"
    raise Error("bad_config", f"{type(model).__name__}.kept_records {text}")


def _attribute(model: Model, name: str) -> Any:
    """None means the default."""
    value = getattr(model, name)
    return getattr(Model, name) if value is None else value


def _as_list(value: Any) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return list(value) if several else [value]
