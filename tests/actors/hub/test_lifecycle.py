"""The table of transitions is complete, and nothing else changes a session's owner or epoch."""

import ast
import dataclasses
import logging
from pathlib import Path

from tempoact.actors.hub import lifecycle
from tempoact.actors.hub.lifecycle import TRANSITIONS, Event, Lifecycle, State
from tempoact.sim.chaos import Scenario


def test_no_other_module_assigns_to_a_session():
    fields = {each.name for each in dataclasses.fields(lifecycle.Session)}
    writers = {
        path.name
        for path in Path(lifecycle.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and node.attr in fields
        and ast.unparse(node.value) == "session"
    }
    assert writers == {"lifecycle.py"}


def test_chaos_takes_every_transition_and_ends_sessions_in_every_state(monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "tempoact")
    untaken = {(state, event) for state, row in TRANSITIONS.items() for event in (*row, Event.END)}

    def change(self, session, event, *arguments, plain=Lifecycle._change, **options):
        untaken.discard((session.state, event))
        plain(self, session, event, *arguments, **options)

    monkeypatch.setattr(Lifecycle, "_change", change)
    faults = ["kill", "kill", "redial", "redial", "redial", "kill hub"] * 2
    for seed in range(400):
        Scenario(seed, faults=faults, separate_workers=True).run()
        if not untaken:
            break
    assert not untaken and State.ENDED not in TRANSITIONS
