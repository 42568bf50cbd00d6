import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pytest
from msgspec import Meta

from tempoact import Error
from tempoact.validation import PositiveInt, parse_table


@dataclass(frozen=True)
class Part:
    side: Literal["left", "right"]


@dataclass(frozen=True)
class Sample:
    name: str
    count: PositiveInt | None = None
    share: Annotated[float, Meta(ge=0, le=1)] = 0.5
    sizes: tuple[int, ...] = ()
    mode: Literal["slow", "fast"] = "slow"
    parts: list[Part] | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self):
        if self.sizes and self.mode == "fast":
            raise ValueError("fast takes no sizes")


def test_numbers_take_the_annotated_type_but_a_free_table_is_left_alone():
    extra = {"scale": 2.0, "limit": math.inf, "shape": (1, 2)}
    table = {"name": "a", "count": 3.0, "share": 1, "sizes": [8.0], "extra": extra}
    assert repr(parse_table(Sample, table, "here")) == repr(Sample("a", 3, 1.0, (8,), extra=extra))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"name": None}, "'name' must be text, not None"),
        ({"name": math.nan}, "'name' must be text, not nan"),
        ({"count": "3"}, "'count' must be a whole number, not '3'"),
        ({"count": 0.0}, "'count' must be positive, not 0.0"),
        ({"share": True}, "'share' must be a finite number, not True"),
        ({"share": 2}, "'share' must be at most 1.0, not 2"),
        ({"sizes": 8}, "'sizes' must be a list, not 8"),
        ({"sizes": [[]]}, "'sizes' must be a list in which each item is a whole number, not [[]]"),
        ({"mode": 1}, "'mode' must be one of slow, fast, not 1"),
        ({"parts": [{"side": "up"}]}, "'parts.side' must be one of left, right"),
        ({"parts": [{}]}, "'parts.side' is missing"),
        ({"extra": []}, "'extra' must be a table, not []"),
        ({"Cuont": 1}, "'Cuont' is not a known key; did you mean 'count'?"),
        ({"sizes": [1], "mode": "fast"}, "fast takes no sizes"),
    ],
)
def test_an_error_names_the_place_the_key_and_the_value(change, problem):
    with pytest.raises(Error) as caught:
        parse_table(Sample, {"name": "a"} | change, "here", "bad_log")
    assert caught.value.args == ("bad_log", f"here: {problem}")


def test_unknown_keys_can_be_ignored_but_missing_ones_cannot():
    assert parse_table(Sample, {"name": "a", "new": 1}, "here", ignore_unknown=True) == Sample("a")
    with pytest.raises(Error, match="here: 'name' is missing"):
        parse_table(Sample, {"new": 1}, "here", ignore_unknown=True)
