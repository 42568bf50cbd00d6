"""Pools and their versions, under the virtual clock."""

import logging
from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import client, cluster
from tempoact.sim.stand_in import StandIn

GRACE_S = 20
TWO_POOLS = {"arm": {"model": "StandIn"}, "world": {"model": "StandIn", "max_sessions": 1}}


class Weights(StandIn):
    def fingerprint(self):
        return self.weights


class Site(Rig):
    def __init__(self, **settings):
        super().__init__(workers=0, **settings)

    def join(self, name, weights, pool="default", *, upgrade=False, **attributes):
        def make_model(spend):
            model = Weights(FAST, self.world.random, spend)
            vars(model).update(attributes, weights=weights)
            return model

        self.cluster.start_worker(name, 0, pool, make_model, upgrade=upgrade)
        self.run(1)
        return self.cluster.workers[name]

    def play(self, **options):
        session = self.open(**options)
        self.run(3)
        return session

    def request(self, request):
        self.ask(request)
        self.actor.replies[request.request] = None
        self.run(3)
        return self.actor.replies[request.request]

    def versions(self, pool="default"):
        versions = self.cluster.director.status()["models"][pool]["versions"]
        return {each["fingerprint"]: each["current"] for each in versions}


def upgraded(**settings):
    """Sessions that may and may not reopen, which opened on v1 before v2 joined."""
    site = Site(**settings)
    old = site.join("old", "v1")
    mover, stayer = site.play(reopen=True), site.play()
    site.join("new", "v2", upgrade=True)
    return site, old, mover, stayer


def places(*sessions):
    assert not any(each.closed for each in sessions)
    return [(each.assigned.worker, each.assigned.version) for each in sessions]


def test_each_pool_has_its_own_workers_and_admission():
    site = Site(models=TWO_POOLS)
    site.join("a", "same", "arm"), site.join("b", "same", "world")
    world, refused, first = site.play(model="world"), site.play(model="world"), site.play()
    assert refused.closed.code == "at_capacity"
    assert places(first, world) == [("a", "same"), ("b", "same")]
    assert "another model" in site.request(client.Migrate(7, world.id, "a")).message
    site.cluster.workers["b"].kill()
    site.run(10)
    assert [each["worker"] for each in site.cluster.director.status()["sessions"]] == ["a", None]


def test_a_pool_without_workers_has_demand_while_clients_ask():
    site = Site(models=TWO_POOLS)
    site.join("a", "v1", "arm")

    def demands():
        models = site.cluster.director.status()["models"]
        return [each["demand_workers"] for each in models.values()]

    assert demands() == [0, 0]
    assert site.play(model="world").closed.code == "loading"
    assert demands() == [0, 1]
    site.play(model="arm")
    one = demands()[0]
    site.play(model="arm")
    assert one > 0 and demands() == [pytest.approx(2 * one, rel=0.3), 0]


def test_other_weights_are_refused_unless_the_pool_is_empty():
    site = Site()
    old = site.join("old", "v1")
    assert not site.join("stray", "v2").process.alive
    old.terminate(GRACE_S)
    site.run(1)
    site.join("new", "v2")
    assert site.versions() == {"v2": True} and places(site.play()) == [("new", "v2")]


@pytest.mark.parametrize("key", cluster.SHARED_LIMITS)
def test_a_worker_with_an_earlier_hubs_limits_is_refused(key):
    site = Site()
    worker = site.join("w", "v1")
    site.cluster.director.pools.named(None).registry.settings = replace(
        site.cluster.config, **{key: 3}
    )
    stale = site.join("stale", "v1")
    assert worker.process.alive and not stale.process.alive


def test_the_log_tells_a_reopening_from_a_move_and_names_the_versions(caplog):
    caplog.set_level(logging.INFO, "tempoact.hub")
    site, old, mover, _ = upgraded()
    old.terminate(GRACE_S)
    site.run(5)
    said = [(each.event, each.version, getattr(each, "session", None)) for each in caplog.records]
    assert ("worker_ready", "v2", None) in said
    assert [each[:2] for each in said if each[2] == mover.id] == [
        ("opened", "v1"),
        ("reopened", "v2"),
    ]


def test_new_sessions_get_the_new_version_and_old_ones_stay_until_a_drain():
    site, _, mover, stayer = upgraded()
    site.join("late", "v1")  # which is no upgrade
    assert site.versions() == {"v1": False, "v2": True}
    assert places(site.play()) == [("new", "v2")]
    site.run(30)
    assert [version for _, version in places(mover, stayer)] == ["v1", "v1"]


def test_a_drain_moves_those_that_may_reopen_and_waits_for_the_others():
    site, _, mover, stayer = upgraded()
    assert site.request(client.Drain(7, "old")) is None
    assert places(mover, stayer) == [("new", "v2"), ("old", "v1")]
    assert mover.assigned.cause == "reopen"
    assert min(site.credits_s(mover) + site.credits_s(stayer)) > 0
    site.invoke(site.actor.close, stayer)
    site.run(1)
    assert not site.actor.replies[7].code


def test_a_session_that_may_not_reopen_moves_only_within_its_version():
    site, old, mover, stayer = upgraded()
    assert "another version" in site.request(client.Migrate(7, stayer.id, "new")).message
    site.join("spare", "v1")
    old.terminate(GRACE_S)
    site.run(GRACE_S / 2)
    assert places(mover, stayer) == [("new", "v2"), ("spare", "v1")]


def test_when_its_version_is_gone_a_session_is_lost_and_not_moved():
    site, old, mover, stayer = upgraded(recovery_timeout_s=20)
    old.kill()
    site.run(30)
    assert places(mover) == [("new", "v2")]
    assert (stayer.closed.reason, stayer.assigned.version) == ("lost", "v1")
    assert "its version 'v1' has been replaced" in stayer.closed.message
    assert site.versions() == {"v2": True}


def test_its_version_may_come_back_for_it_without_becoming_current():
    site, old, _, stayer = upgraded()
    old.kill()
    site.run(10)
    site.join("again", "v1")
    site.run(10)
    assert places(stayer, site.play()) == [("again", "v1"), ("new", "v2")]


def test_no_session_reopens_on_a_version_with_another_rate():
    site = Site()
    site.join("old", "v1")
    session = site.play(reopen=True)
    site.join("new", "v2", upgrade=True, rate=2 * FAST.rate)
    site.request(client.Drain(7, "old"))
    assert places(session) == [("old", "v1")]


def test_going_back_is_the_same_step():
    site, _, _, _ = upgraded()
    session = site.play(reopen=True)
    site.join("back", "v1", upgrade=True)
    assert site.versions() == {"v1": True, "v2": False}
    site.cluster.workers["new"].terminate(GRACE_S)
    site.run(5)
    assert session.assigned.version == "v1" and site.versions() == {"v1": True}


def test_new_sessions_fall_back_while_the_new_version_has_no_worker():
    site, _, _, _ = upgraded()
    site.cluster.workers["new"].kill()
    site.run(10)
    assert places(site.play()) == [("old", "v1")]


def test_a_fork_stays_on_its_parents_version():
    site, _, mover, stayer = upgraded()
    assert places(site.play(parent=stayer.id)) == [("old", "v1")]
    assert site.play(parent=mover.id).closed.code == "bad_input"
    site.request(client.Drain(7, "old"))
    assert "replaced version v1" in site.play(parent=stayer.id).closed.message


@pytest.mark.parametrize("late", ["old", "new"])
def test_a_new_hub_finds_the_same_versions_in_either_order(late):
    site, _, mover, stayer = upgraded()
    fresh = site.play()
    site.restart_hub()
    site.cluster.workers[late].process.freeze(2)
    site.run(8)
    assert site.hub.counters["adopted"] == 3 and site.versions() == {"v1": False, "v2": True}
    assert places(mover, stayer, fresh) == [("old", "v1"), ("old", "v1"), ("new", "v2")]


@pytest.mark.parametrize(("release", "joins"), [("0.2.9", True), ("0.3.0", False), ("", False)])
def test_only_the_last_number_of_a_release_may_differ(monkeypatch, release, joins):
    site = Site()
    monkeypatch.setattr(cluster, "RELEASE", release)
    site.cluster.start_worker("other")
    monkeypatch.setattr(cluster, "RELEASE", "0.2.0")
    site.run(1)
    assert site.cluster.workers["other"].process.alive == bool(site.hub.workers) == joins
