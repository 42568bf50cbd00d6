"""A session follows the table of transitions, and nothing else changes its owner or epoch."""

import ast
import dataclasses
from dataclasses import replace
from pathlib import Path

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.hub.core import lifecycle, members
from tempoact.actors.hub.core.states import State
from tempoact.actors.messages import client


def test_no_other_module_assigns_to_a_session():
    fields = {each.name for each in dataclasses.fields(members.Session)}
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


@pytest.mark.parametrize(
    ("victim", "states"),
    [
        ("a", [State.UNPLACED, State.BUILDING, State.RUNNING]),
        ("b", [State.SUSPENDED]),
    ],
)
def test_a_worker_dies_while_a_suspended_session_is_drained(victim, states):
    rig = Rig(replace(FAST, handoff_s=1), workers=0, suspend_after_s=5, worker_timeout_s=0.5)
    rig.start_workers("a")
    session = rig.open(stream=False)
    rig.start_workers("b")
    rig.run(7)
    seen = []
    rig.cluster.director.pools.first.lifecycle.listeners.append(
        lambda each, *_: seen.append(each.state)
    )
    rig.ask(client.Drain(1, "a"))
    rig.run(0.1)
    rig.cluster.workers[victim].kill()
    rig.run(2)
    assert seen == [State.MOVING_SUSPENDED, *states]
    assert session.assigned.worker != victim and not session.closed
