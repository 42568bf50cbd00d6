"""Snapshots whose buffers take many chunks to prepare, under the virtual clock."""

from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import local
from tempoact.sim.stand_in import StandIn
from tempoact.sim.worker import SimulatedWorker

PREPARING_S = 12.0  # longer than the budget makes the next snapshot wait


class Large(StandIn):
    def state_bytes(self):
        return 2 * 10**9


@pytest.fixture
def asked_at(monkeypatch):
    times, obey = [], SimulatedWorker._obey

    def obey_slowly(worker, message):
        if isinstance(message, local.PrepareCopy):
            times.append(worker.now())
            worker.process.later(worker.now() + PREPARING_S, lambda: obey(worker, message))
        else:
            obey(worker, message)

    monkeypatch.setattr(SimulatedWorker, "_obey", obey_slowly)
    return times


def test_large_snapshots_go_one_at_a_time(asked_at):
    rig = Rig(replace(FAST, state_bytes=2 * 10**9), Large, workers=2)
    for _ in range(2):
        rig.open()
    rig.run(35)
    first_at, second_at = asked_at
    assert second_at - first_at > PREPARING_S


def test_a_stream_earns_its_credit_once_the_buffer_is_ready(asked_at):
    rig = Rig(replace(FAST, state_bytes=2 * 10**9, handoff_s=1.5), Large)
    session = rig.open()
    rig.run(35)
    assert rig.hub.counters["snapshots"] == len(asked_at) == 1
    assert min(rig.credits_s(session)) > 0
