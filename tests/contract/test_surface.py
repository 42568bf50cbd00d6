"""What is public may grow, but nothing in it goes or changes."""

import json

import pytest
from surface import PARTS, SNAPSHOT, losses, signature

RELEASED = json.loads(SNAPSHOT.read_text())


@pytest.mark.parametrize("part", RELEASED)
def test_the_public_surface_is_still_there(part):
    assert list(losses(RELEASED[part], PARTS[part]())) == []


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda path, mode="r", *, timeout=None: 0, []),
        (lambda path="-", mode="r", timeout=None, *, more=1: 0, []),
        (lambda path, mode="w", *, timeout=None: 0, ["/defaults/mode was 'r', and is 'w'"]),
        (lambda path, mode="r", *, timeout=None, more: 0, [" now requires more"]),
        (lambda path, more=1, mode="r", *, timeout=None: 0, ["/positions/mode was 1, and is 2"]),
        (lambda path, mode="r": 0, ["/keywords has lost timeout", "/defaults/timeout is gone"]),
    ],
)
def test_the_comparison_tells_growth_from_breakage(today, expected):
    released = signature(lambda path, mode="r", *, timeout=None: 0)
    assert list(losses(released, signature(today))) == expected
