import re

import pytest
from msgspec.structs import replace

from tempoact.actors.hub.names.commits import Commits
from tempoact.actors.hub.names.pauses import Pauses
from tempoact.actors.messages import client
from tempoact.sim.names.scenario import NamedScenario
from tempoact.store.tables import Tables

pytestmark = pytest.mark.usefixtures("without_warnings")


@pytest.mark.parametrize("seed", [*range(15), *range(16, 26)])  # 15 makes no named chunk
def test_the_invariants_hold(seed):
    assert NamedScenario(seed).run()["chunks under a name"] > 0


def test_a_seed_decides_everything():
    assert NamedScenario(3).run() == NamedScenario(3).run()


def deliver_at_once(self, session, message, hold=Commits._hold):
    keeper = self.by_session.get(session.id)
    if keeper and isinstance(message, client.Chunk) and not keeper.held:
        self._out.send(session.link, message)
        self.make_due(keeper)
    else:
        hold(self, session, message)


def write_under_any_fence(self, writes, write=Tables._write):
    lines = self._run("SELECT id, fence, last_write FROM tempoact_sessions").fetchall()
    passing = {line[0]: {"fence": line[1], "number": line[2]} for line in lines}
    return write(self, [replace(each, **passing.get(each.id, {})) for each in writes])


def take_with_any_attempt(self, request, take=Tables._take):
    self._run("UPDATE tempoact_sessions SET attempt = -1")
    return take(self, request)


class PausedAsAsked(NamedScenario):
    """A pause waits for a Resume to be on its way, which chance alone would seldom arrange."""

    def _befall(self, disaster):
        def befall(*_):
            del self.world.taps[client.Resume]
            super(PausedAsAsked, self)._befall(disaster)

        self.world.taps[client.Resume] = befall


PLAIN = {"flaw": None, "recovery": "replay", "unusual_inputs": [0], "pools": 1, "faults": []}
PAUSES = {"hubs": 2, "disasters": ["pause hub"] * 3}

# What to replace with what, the conditions in which that soon shows, and how it shows.
BUGS = {
    "delivery before the commit": (
        (Commits, "_hold", deliver_at_once),
        {"disasters": ["store down", "kill all"] * 3},
        "a chunk that was received was forgotten",
    ),
    "a missing fence": (
        (Tables, "_write", write_under_any_fence),
        PAUSES,
        "a chunk that was received was forgotten",
    ),
    "a store that ignores attempts": (
        (Tables, "_take", take_with_any_attempt),
        PAUSES | {"faults": ["redial"] * 8},
        "a hub that woke has undone|a chunk that was received was forgotten",
    ),
    "a hub that wakes and does what it was asked long ago": (
        (Pauses, "may_be_stale", lambda *_: False),
        PAUSES,
        "a hub that woke has undone",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    planted, conditions, complaint = BUGS[bug]
    monkeypatch.setattr(*planted)
    kind = PausedAsAsked if "redial" in conditions.get("faults", ()) else NamedScenario
    for seed in range(200):
        try:
            kind(seed, **PLAIN | conditions).run()
        except AssertionError as failure:
            print(f"seed {seed}: {failure}")
            if re.search(complaint, str(failure)):
                return
    pytest.fail(f"no run complained of {complaint!r}")
