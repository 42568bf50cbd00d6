import logging

import pytest

from tempoact.actors.hub import director, journal
from tempoact.actors.worker.session import Session
from tempoact.bench.sim.chaos import Scenario


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "tempoact")


@pytest.mark.parametrize("seed", range(100))
def test_the_invariants_hold(seed):
    assert Scenario(seed).run()["chunks"] > 0


def test_a_seed_decides_everything():
    assert Scenario(3).run() == Scenario(3).run() != Scenario(4).run()


def owned_in_any_epoch(worker, session_id, epoch):
    session = worker.sessions.get(session_id)
    return session if session and session.owner is worker else None


def replay_all_but_the_last(self, next_index):
    return list(self._inputs)[:-1]


@pytest.mark.parametrize(
    ("where", "name", "bug"),
    [
        (director, "_owned", owned_in_any_epoch),
        (journal.Journal, "inputs_before", replay_all_but_the_last),
        (Session, "_grant", lambda self: None),
    ],
    ids=["a missing epoch check", "a short replay", "credit that is never returned"],
)
def test_a_planted_bug_is_caught(monkeypatch, where, name, bug):
    monkeypatch.setattr(where, name, bug)
    with pytest.raises(AssertionError):
        for seed in range(100):
            Scenario(seed).run()
