import math
import re

import pytest
from msgspec.structs import replace

from tempoact.actors.hub.copies.blame import Blame
from tempoact.actors.hub.copies.moves import Moves
from tempoact.actors.hub.copies.saves import Saves
from tempoact.actors.hub.copies.snapshots import Snapshots
from tempoact.actors.hub.core import journal, lifecycle
from tempoact.actors.hub.core.ledger import Ledger
from tempoact.actors.hub.gateway import Gateway
from tempoact.actors.hub.placement import drains
from tempoact.actors.hub.placement.placement import Placement
from tempoact.actors.hub.pools import fleet, pool
from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.hub.traffic.relay import Relay
from tempoact.actors.messages import client, cluster
from tempoact.actors.worker.backlog import Backlog
from tempoact.actors.worker.batcher import Batcher
from tempoact.actors.worker.builder import Builder
from tempoact.actors.worker.executor import Executor
from tempoact.actors.worker.inbox import Inbox
from tempoact.actors.worker.verifier import Notes, Verifier
from tempoact.errors import Error
from tempoact.sim.hash_chain import INVALID, RAISES, TRIGGER_OF
from tempoact.sim.scenario import Scenario

pytestmark = pytest.mark.usefixtures("without_warnings")


@pytest.mark.parametrize("seed", range(100))
def test_the_invariants_hold(seed):
    assert Scenario(seed).run()["chunks"] > 0


def test_a_seed_decides_everything():
    assert Scenario(3).run() == Scenario(3).run() != Scenario(4).run()


def owned_in_any_epoch(worker, session_id, epoch):
    session = worker.sessions.get(session_id)
    return session if session and session.owner is worker else None


def replay_all_but_the_last(self):
    return [index for span in self.spans for index in span][:-1]


def rebuilds_without_a_base(self, next_index, recipe=journal.Journal.recipe):
    self.from_init = True
    return recipe(self, next_index)


def fork_the_present(self, session, at):
    return session.ledger.next_index


def skip_the_oldest_of_the_latest(self):
    first, latest = self.spans or ((), ())
    return [*first, *(latest[1:] if first and latest and first.stop < latest.start else latest)]


def hide_rebuilds(self, session, name=Moves._cause):
    return "handoff" if (cause := name(self, session)) == "rebuild" else cause


def forget_resets(self, _, earlier_version, extend=Ledger.with_handover):
    return extend(self, "handoff", earlier_version)


def keep_snapshots_in_a_cycle(self, nbytes, next_index=0, new=Snapshots.allocate):
    snapshot = new(self, nbytes, next_index)
    snapshot.itself = snapshot
    return snapshot


def retry_in_place(self, tasks, inputs, attempt=Executor._try_batch):
    self._break = lambda *_, **__: None
    try:
        return attempt(self, tasks, inputs)
    finally:
        del self._break


def start_state_jobs_unnamed(self):
    self._start(self._state_jobs.popleft())


def blame_a_neighbour(self, worker, judge=Blame.judge_death, **options):
    return judge(self, worker, **options) and next(iter(worker.sessions.values()), None)


def poison_on_any_error(self, session, refused, relay=Relay.refusal):
    relay(self, session, refused)
    self._lifecycle.end(session, "poisoned", Error("model_error", "it raised"))


def keep_the_journal(self, session, version, start=lifecycle.Lifecycle.start_afresh):
    kept = session.journal
    start(self, session, version)
    session.journal = kept


def fork_onto_the_newest(self, spec, link, version, create=lifecycle.Lifecycle.create):
    return create(self, spec, link, self._hub.current if spec.parent else version)


def place_only_new_sessions(self, session, place=Placement._place):
    return not session.epoch and place(self, session)


def join_in_any_term(self, link, join, accept=fleet.Fleet.join):
    accept(self, link, replace(join, standing=cluster.Standing()))


def any_later_id_ends_the_wait(self):
    return self.mailbox.last_id < self.awaited_id


SMALL = {"pools": 1, "awkward_share": 0, "robot_share": 0, "heavy": False, "encoding": "raw"}
SMALL |= {"unusual_inputs": [0], "pauses": False, "rate": math.inf, "autoscales": False}
UPGRADES = {"separate_workers": True, "faults": ["upgrade", "kill"] * 3, "recovery": "replay"}
RESTARTS = {"separate_workers": True, "faults": ["kill hub", "kill", "cut client"] * 4}
CRASHING_EXPORTS = {
    "unusual_inputs": [TRIGGER_OF["export", "crash"]],
    "recovery": "replay",
    "faults": [],
}

# What to replace with what, the conditions in which that soon shows, and how it shows.
BUGS = {
    "a missing epoch check": (
        (pool, "_owned", owned_in_any_epoch),
        {"jitter_s": 0.03, "faults": ["redial"] * 8},
        "an owner numbers its chunks in order",
    ),
    "a short replay": (
        (journal.Recipe, "indices", property(replay_all_but_the_last)),
        {"recovery": "replay"},
        "untold|another chunk",
    ),
    "credit that is never returned": (
        (Inbox, "grant", lambda _: None),
        {"unusual_inputs": [INVALID]},
        "stall|unanswered",
    ),
    # A hub's restart.
    "a hub that adopts nothing": (
        (Adoption, "_pair", lambda *_: None),
        {"faults": ["kill hub"]},
        "lost for no cause.*the hub lost this session",
    ),
    "a stale hub's order": (
        (fleet.Fleet, "join", join_in_any_term),
        {"faults": ["stale hub"]},
        "a stale hub gave an order",
    ),
    # Limits.
    "resends that count as a flood": (
        (Gateway, "_add_spare", lambda *_: None),
        {"rate": 10, "faults": ["kill", "cut client"] * 4},
        "a sound input was refused.*rate_limited",
    ),
    # Accounting of bytes.
    "no bound on a connection": (
        (Backlog, "stops", lambda *_: False),
        {"heavy": True, "max_batch": 1, "faults": ["cut client"] * 4},
        "too many bytes",
    ),
    "memory left to the collector": (
        (Snapshots, "allocate", keep_snapshots_in_a_cycle),
        {},
        "bytes of snapshots",
    ),
    # A wrong state, silently.
    "a fork rebuilt from open": (
        (journal.Journal, "recipe", rebuilds_without_a_base),
        RESTARTS | {"recovery": "reopen"},
        "untold|never had",
    ),
    "a spoilt state kept": (
        (Executor, "_try_batch", retry_in_place),
        {"steps_in_place": True, "unusual_inputs": [RAISES]},
        "untold",
    ),
    "a model that is taken not to step in place": (
        (Verifier, "are_spoilt", lambda *_: False),
        {"steps_in_place": None, "unusual_inputs": [RAISES]},
        "untold",
    ),
    "a prompt that the next input replaces": (
        (client.Input, "outlasts", lambda *_: False),
        {},
        "a prompt was lost",
    ),
    "a key lost in a handoff": ((Ledger, "resent_input_id", 0), {}, "a superseded input"),
    "a superseded input after a handoff, let in by an event": (
        (Inbox, "is_outdated", property(any_later_id_ends_the_wait)),
        SMALL | {"recovery": "replay", "input_window": 2, "jitter_s": 0.03, "faults": []},
        "a superseded input",
    ),
    "a held input that outlasts the model's pause": (
        (client.Chunk, "spent_id", 0),
        {"pauses": True, "faults": ["kill"] * 4},
        "woke with no new input",
    ),
    "a reset that goes untold": (
        (Ledger, "with_handover", forget_resets),
        RESTARTS | {"recovery": "reopen", "steps_in_place": True, "unusual_inputs": [RAISES]},
        "untold",
    ),
    "a random model's replay taken on trust": (
        (Verifier, "settle", lambda self, task, form, state, output: (state, False)),
        {"flaw": "random", "recovery": "replay", "records": False},
        "the state changed, untold",
    ),
    "only outputs compared": (
        (Verifier, "_compare", lambda *_: (None, False)),
        {"flaw": "random, unseen", "large_states": True, "recovery": "replay", "records": False},
        "the state changed, untold",
    ),
    "a small state that is not its own record": (
        (Verifier, "_whole", lambda *_: None),
        {"flaw": "random", "large_states": False, "recovery": "replay", "records": False},
        "a state that can be exact was reset",
    ),
    "an export taken on trust": (
        (Verifier, "copy_differs", lambda *_: False),
        {"flaw": "lossy export"},
        "the state changed, untold",
    ),
    "a copy without its parent's reset": (
        (Verifier, "describe", lambda *_: Notes()),
        {"recovery": "reopen", "faults": ["kill"] * 6},
        "the state changed, untold",
    ),
    # Records.
    "a rebuild from too few records": (
        (journal.Recipe, "indices", property(skip_the_oldest_of_the_latest)),
        {"recovery": "rebuild"},
        "untold|what its input gives",
    ),
    "a rebuild that goes untold": (
        (Moves, "_cause", hide_rebuilds),
        {"recovery": "rebuild"},
        "rebuilt, untold",
    ),
    "a fork of the past that is of the present": (
        (Saves, "_past_index", fork_the_present),
        {"recovery": "rebuild"},
        "another chunk",
    ),
    "a move that ends before its target has caught up": (
        (Builder, "is_level", True),
        {"recovery": "rebuild", "channels": False, "jitter_s": 0.0},
        "the state changed, untold",
    ),
    # Versions.
    "new weights taken for the old": (
        (fleet, "mismatch", lambda *_: None),
        UPGRADES,
        "crossed versions|other weights",
    ),
    "a journal that outlives its version": (
        (lifecycle.Lifecycle, "start_afresh", keep_the_journal),
        UPGRADES,
        "crossed versions",
    ),
    "a fork that opens on the newest version": (
        (lifecycle.Lifecycle, "create", fork_onto_the_newest),
        UPGRADES,
        "crossed versions",
    ),
    "room that is overlooked in an upgrade": (
        (Placement, "_place", place_only_new_sessions),
        UPGRADES,
        "lost for no cause.*no worker had room",
    ),
    "a fork that waits in vain in an upgrade": (
        (Snapshots, "want", lambda *_: None),
        UPGRADES | {"faults": ["upgrade"]},
        "lost for no cause.*its parent gave no snapshot",
    ),
    # Blame and progress.
    "exports that nobody answers for": (
        (Batcher, "_start_state_job", start_state_jobs_unnamed),
        CRASHING_EXPORTS,
        "kills on and on|innocent",
    ),
    "blame on a neighbour": (
        (Blame, "judge_death", blame_a_neighbour),
        CRASHING_EXPORTS,
        "innocent|kills on and on",
    ),
    "poisoning for an ordinary error": (
        (Relay, "refusal", poison_on_any_error),
        {"unusual_inputs": [RAISES], "faults": []},
        "innocent",
    ),
    "a drain that never gives up": (
        (drains, "_ATTEMPTS", 10**9),
        {"unusual_inputs": [TRIGGER_OF["export", "raise"]], "faults": [], "jitter_s": 0.03},
        "endless drains",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    planted, conditions, complaint = BUGS[bug]
    monkeypatch.setattr(*planted)
    for seed in range(500):
        try:
            Scenario(seed, **{"flaw": None} | conditions).run()
        except AssertionError as failure:
            print(f"seed {seed}: {failure}")
            if re.search(complaint, str(failure)):
                return
    pytest.fail(f"no run complained of {complaint!r}")
