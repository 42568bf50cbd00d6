"""The keys, axes and text that a model takes from a player."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from tempoact.errors import Error
from tempoact.validation import as_plain, parse_table

_Control = TypeVar("_Control")

# The values of a browser's KeyboardEvent.code that a page can take over, and then buttons.
_CODE = re.compile(
    r"Key[A-Z]|Digit\d|Numpad\w+|Arrow(Up|Down|Left|Right)|(Shift|Control|Alt|Bracket)(Left|Right)"
    r"|Space|Enter|Tab|Escape|Backspace|Delete|Insert|Home|End|Page(Up|Down)|F([1-9]|1[0-2])"
    r"|Backquote|Minus|Equal|Backslash|Semicolon|Quote|Comma|Period|Slash"
    r"|Mouse[0-4]|Gamepad([12]?\d|3[01])"
)
_RESERVED_FIELDS = ("keys", "events")


@dataclass(frozen=True)
class Controls:
    """What a page offers a player of this model. Each control is a dict, and may have a `label`."""

    keys: Sequence[Mapping[str, Any]] = ()
    """The keys. Each has a `key`, which is the character that the input's `"keys"` holds while it
    is down. Its `codes` say what presses it: a browser's key codes, `Mouse0` to `Mouse4`, or
    `Gamepad0` to `Gamepad31`. A letter or a digit has its own code by default."""
    axes: Sequence[Mapping[str, Any]] = ()
    """The axes. Each either presses two opposite `keys`, of which the first is for left or up, or
    puts its position from -1 to 1 in a `field` of the input. It is moved by the `mouse`, as `"x"`
    or `"y"`, or by the axis with the number `gamepad`."""
    text: Mapping[str, Any] | None = None
    """A box for text, which the input's `field` holds until the player clears it."""


def parse_controls(controls: Controls, where: str = "controls") -> dict[str, Any]:
    """Check the tables, and fill in what they leave out."""
    keys = _parse_list(_Key, controls.keys, f"{where}.keys")
    axes = _parse_list(_Axis, controls.axes, f"{where}.axes")
    texts = [] if controls.text is None else [_parse(_Text, controls.text, f"{where}.text")]
    names, steered = [each.key for each in keys], "".join(each.keys or "" for each in axes)
    if unknown := sorted(set(steered) - set(names)):
        raise Error("bad_config", f"{where}: an axis steers {unknown[0]!r}, which is not a key")
    fields = [each.field for each in axes] + [each.field for each in texts]
    _check_distinct(where, "key", names)
    _check_distinct(where, "code", [code for each in keys for code in each.codes])
    _check_distinct(where, "field", [*_RESERVED_FIELDS, *fields])
    _check_distinct(where, "mouse direction", [each.mouse for each in axes])
    _check_distinct(where, "gamepad axis", [each.gamepad for each in axes])
    return {
        "keys": list(map(asdict, keys)),
        "axes": list(map(asdict, axes)),
        "text": asdict(texts[0]) if texts else None,
    }


@dataclass
class _Key:
    key: str
    label: str = ""
    codes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.key) != 1:
            raise ValueError(f"'key' must be one character, not {self.key!r:.40}")
        if not self.codes:
            if not (self.key.isascii() and self.key.isalnum()):
                raise ValueError(f"the key {self.key!r} is no letter or digit, so it needs 'codes'")
            self.codes = [("Digit" if self.key.isdigit() else "Key") + self.key.upper()]
        for code in self.codes:
            if not _CODE.fullmatch(code):
                examples = "KeyW, Space, ShiftLeft, Mouse0 or Gamepad0"
                raise ValueError(f"{code!r:.40} is not a code such as {examples}")
        self.label = self.label or self.key


@dataclass
class _Axis:
    label: str = ""
    keys: str | None = None
    field: str | None = None
    mouse: Literal["x", "y"] | None = None
    gamepad: Annotated[int, Meta(ge=0, le=15)] | None = None

    def __post_init__(self) -> None:
        if bool(self.keys) == bool(self.field):
            raise ValueError("an axis needs either 'keys' or 'field'")
        if self.keys and not len(self.keys) == len(set(self.keys)) == 2:
            raise ValueError(f"'keys' must be two different keys, not {self.keys!r:.40}")
        if self.field and self.mouse is None and self.gamepad is None:
            raise ValueError(f"nothing moves {self.field!r:.40}: it needs 'mouse' or 'gamepad'")
        self.keys, self.field = self.keys or None, self.field or None
        self.label = self.label or self.field or self.keys or ""


@dataclass
class _Text:
    field: str
    label: str = ""

    def __post_init__(self) -> None:
        if not self.field:
            raise ValueError("'field' is empty")
        self.label = self.label or self.field


def _parse_list(kind: type[_Control], tables: Any, where: str) -> list[_Control]:
    if not isinstance(tables, list | tuple):
        raise Error("bad_config", f"{where} must be a list of dicts, not {tables!r:.40}")
    return [_parse(kind, table, f"{where}[{n}]") for n, table in enumerate(tables)]


def _parse(kind: type[_Control], table: Any, where: str) -> _Control:
    if not isinstance(table, Mapping):
        raise Error("bad_config", f"{where} must be a dict, not {table!r:.40}")
    return parse_table(kind, as_plain(table), where)


def _check_distinct(where: str, what: str, values: Sequence[object]) -> None:
    for n, value in enumerate(values):
        if value is not None and value in values[:n]:
            raise Error("bad_config", f"{where}: the {what} {value!r} is already taken")


# For a model that declares none.
WASD = Controls(
    keys=[
        {"key": "W", "label": "Forward"},
        {"key": "A", "label": "Left"},
        {"key": "S", "label": "Back"},
        {"key": "D", "label": "Right"},
        {"key": "I", "label": "Look up", "codes": ["KeyI", "ArrowUp"]},
        {"key": "J", "label": "Turn left", "codes": ["KeyJ", "ArrowLeft"]},
        {"key": "K", "label": "Look down", "codes": ["KeyK", "ArrowDown"]},
        {"key": "L", "label": "Turn right", "codes": ["KeyL", "ArrowRight"]},
    ],
    axes=[
        {"keys": "AD", "label": "Step aside", "gamepad": 0},
        {"keys": "WS", "label": "Walk", "gamepad": 1},
        {"keys": "JL", "label": "Turn", "mouse": "x", "gamepad": 2},
        {"keys": "IK", "label": "Look", "mouse": "y", "gamepad": 3},
    ],
)
