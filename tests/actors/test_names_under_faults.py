"""Named sessions under the virtual clock, where hubs can be paused and workers can go astray."""

import math
from functools import partial

import pytest
from msgspec.structs import replace
from simulated_rig import Rig, Watcher

import tempoact
from tempoact.actors.messages import client, store
from tempoact.actors.node import HangUp
from tempoact.errors import Error
from tempoact.sdk import arguments, operations
from tempoact.sdk.call import Call
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import Crash


def start_worker_at(rig, address, name):
    rig.cluster.start_worker(name)
    rig.cluster.workers[name].process.address = address


def two_hubs(model=StandIn, **settings):
    """Each has a worker. The client is with `rig.process.address`."""
    rig = Rig(model=model, hubs=2, workers=0, **settings)
    for address in (0, 1):
        start_worker_at(rig, address, f"w{address}")
    rig.run(1)
    return rig


def open_and_step(rig, value=None, **options):
    session = rig.open(stream=False, **{"name": "ann"} | options)
    rig.submit(session, "step", value)
    rig.run(1)
    return session


def test_a_hub_that_wakes_neither_deletes_nor_takes_what_has_gone_on_elsewhere():
    rig = two_hubs()
    sessions = [open_and_step(rig)]
    rig.world.hubs[rig.process.address].freeze(6)
    rig.ask(client.Delete(1, "ann"))
    given_up = rig.open(stream=False, name="bob")
    rig.invoke(rig.actor.close, given_up)
    rig.run(3)
    sessions.append(open_and_step(rig, name="bob"))
    rig.run(8)
    for session in sessions:
        rig.submit(session, "step")
    rig.run(1)
    assert [(each.closed, each.received) for each in sessions] == [(None, 2)] * 2


def test_an_open_that_waited_through_a_pause_is_asked_again():
    rig = Rig()
    rig.cluster.hub.freeze(2)
    session = open_and_step(rig)
    rig.run(3)
    assert session.attempt and session.received == 1


def test_no_two_hubs_give_a_session_the_same_epoch():
    rig = two_hubs()
    first = rig.process.address
    session = rig.open(stream=False, name="ann")
    rig.run(0.0001)
    rig.world.cut.add(rig.process.name)  # so that it never hears of its first epoch
    rig.run(1.3)
    rig.world.cut.clear()
    rig.cluster.store.tables.database.run("DELETE FROM tempoact_sessions")
    actors = rig.cluster.workers[f"w{first}"].process.node.actors.values()
    (unheard,) = (each.epoch for each in actors if hasattr(each, "epoch"))
    rig.run(2)
    assert session.epoch > unheard > 0


def test_a_holder_goes_on_at_a_hub_that_has_yet_to_hear_of_its_takeover():
    rig = two_hubs(lease_s=60)
    open_and_step(rig)
    first = rig.process.address
    rig.actor = Watcher()
    rig.process = rig.cluster.add_client(rig.actor)
    rig.process.address = 1 - first
    rig.run(1)
    session = open_and_step(rig)
    rig.world.hubs[1 - first].alive = False
    rig.submit(session, "step")
    rig.run(6)
    assert (session.closed, session.received) == (None, 3)


def test_a_client_leaves_a_hub_whose_workers_have_gone():
    rig = two_hubs()
    session = open_and_step(rig)
    rig.cluster.workers[f"w{rig.process.address}"].kill()
    rig.submit(session, "step")
    rig.ask(client.Save(1, session.id))  # which waits for a worker, and must not keep it there
    rig.run(15)
    assert session.received == 2


def crowd_out(rig):
    """Return a session whose worker has died, at a hub whose other worker is full."""
    here = rig.process.address
    session = open_and_step(rig)
    start_worker_at(rig, here, "full")
    rig.run(1)
    return session, rig.cluster.workers[f"w{here}"]


def test_a_client_leaves_a_hub_that_has_no_room_for_its_session():
    rig = two_hubs(slots=1)
    session, owner = crowd_out(rig)
    ours = rig.actor, rig.process
    rig.actor = Watcher()
    rig.process = rig.cluster.add_client(rig.actor)
    rig.process.address = owner.process.address
    rig.run(1)
    assert open_and_step(rig, name="bob").received == 1
    rig.actor, rig.process = ours
    owner.kill()
    rig.submit(session, "step")
    rig.run(15)
    assert session.received == 2


def test_a_session_that_waits_for_room_hears_why_and_moves_none_that_is_served():
    rig = two_hubs(slots=1)
    session, owner = crowd_out(rig)
    served = open_and_step(rig, name="bob")
    epoch = served.epoch
    owner.kill()
    rig.run(15)
    assert "no worker with room" in session.delay
    assert served.epoch == epoch


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_session_that_kills_workers_takes_its_blame_to_the_next_hub(is_queued):
    """If its fatal step is queued behind others, the next hub sees those go well first."""
    deaths = []

    class Fatal(StandIn):
        def step(self, states, inputs, *form):
            if "fatal" in inputs:
                deaths.append(rig.cluster.executing)
                raise Crash
            return super().step(states, inputs, *form)

    rig = two_hubs(Fatal, lease_s=2)
    session = open_and_step(rig)
    if is_queued:
        for value in (1, 2):
            rig.submit(session, "step", value)
    rig.submit(session, "step", "fatal")
    if is_queued:
        rig.run(0.05)
        deaths.append(owner := rig.cluster.workers[session.assigned.worker])
        owner.kill()
    for _ in range(4):  # each comes back only when the client has left its hub
        rig.run(13)
        for name, worker in list(rig.cluster.workers.items()):
            if not worker.process.alive and worker.process.address != rig.process.address:
                start_worker_at(rig, worker.process.address, name)
    assert session.closed.reason == "poisoned" and len(deaths) <= 3


def test_a_named_session_outlasts_the_recovery_timeout():
    rig = Rig(workers=0, recovery_timeout_s=1)
    rig.start_workers("w0")
    session = open_and_step(rig)
    rig.cluster.workers["w0"].kill()
    rig.submit(session, "step")
    rig.run(10)
    rig.start_workers("w1")
    rig.run(2)
    assert (session.closed, session.received) == (None, 2)


@pytest.mark.parametrize("recovery", ["snapshot", "reopen"])
def test_a_named_session_that_is_replaced_keeps_its_exact_state(recovery):
    rig = Rig(model=type("Model", (StandIn,), {"recovery": recovery}), max_sessions=1)
    first = open_and_step(rig)
    second = open_and_step(rig, name="bob", replaces=first.id)
    assert first.closed.reason == "closed" and second.received == 1
    again = open_and_step(rig, replaces=second.id)
    assert (again.assigned.cause, again.received) == ("replay", 2)


def test_a_client_that_missed_a_replacement_can_go_on_from_the_chunk_that_it_lacks():
    rig = Rig(model=type("Model", (StandIn,), {"recovery": "snapshot"}))
    parent = open_and_step(rig, name="pa")
    first = open_and_step(rig, parent=parent.id)  # so that its `init` is no way back
    rig.submit(first, "step")
    rig.run(0.01)
    rig.open(stream=False, name="bob", replaces=first.id)
    rig.world.cut.add(rig.process.name)
    rig.run(1)
    rig.send(HangUp("it was dropped"))
    rig.world.cut.clear()
    rig.run(2)
    assert not first.closed or first.closed.reason == "closed"


def test_a_hubs_own_pause_is_not_the_stores_delay():
    rig = Rig(store_timeout_s=3)
    rig.cluster.store.down_until = rig.world.now + 1.5
    session = open_and_step(rig)
    rig.cluster.hub.freeze(3)
    rig.run(6)
    assert (session.closed, session.received) == (None, 1)


def park(rig, session):
    rig.invoke(rig.actor.close, session)
    rig.run(1)


def test_rows_that_the_database_cannot_read_hold_up_no_other_name(monkeypatch):
    def serve(request):
        if isinstance(request, store.Read) and request.id == 1:
            raise Error("store_failed", "a page is corrupt")
        return sound(request)

    rig = Rig()
    for name in ("ann", "bob"):
        park(rig, open_and_step(rig, name=name))
    sound = rig.cluster.store.tables.serve
    monkeypatch.setattr(rig.cluster.store.tables, "serve", serve)
    damaged = open_and_step(rig)
    for visit in range(2, 8):  # nor do these keep its error from coming
        park(rig, session := open_and_step(rig, name="bob"))
        assert session.received == visit
    assert (damaged.closed.code, damaged.closed.message) == ("store_failed", "a page is corrupt")


@pytest.mark.parametrize("is_used_meanwhile", [False, True])
def test_an_open_that_was_repeated_still_says_that_it_began_the_session(is_used_meanwhile):
    def cut_off(_, request, __):
        if isinstance(request, store.Commit):
            rig.world.cut.add(first.name)

    rig = Rig(lease_s=2)
    first, rig.cluster.store.tap = rig.process, cut_off
    session = rig.open(stream=False, name="ann")
    rig.run(3)
    if is_used_meanwhile:
        rig.actor = Watcher()
        rig.process = rig.cluster.add_client(rig.actor)
        rig.run(1)
        assert open_and_step(rig).is_resumed
    rig.cluster.store.tap = lambda *_: None
    rig.world.cut.clear()
    rig.run(5)
    assert session.attempt and session.assigned.resumed is is_used_meanwhile


def test_a_control_loops_session_is_still_one_at_the_next_hub():
    rig = Rig()
    session = rig.open(stream=False, name="ann", control=(control := client.Control(weight=2)))
    rig.run(1)
    rig.restart_hub()
    rig.run(5)
    assert rig.cluster.director.pools.session(session.id).spec.control == control


class Large(tempoact.Model):
    def open(self, init, seed):
        return {"pad": bytes(8 * 2**20)}

    def step(self, states, inputs):
        return [(state, {}) for state in states]

    def fingerprint(self):
        return "large"


def large_rig():
    return Rig(model=lambda *_: Large(), snapshot_store_bytes=2**20)


def test_a_session_that_was_parked_comes_back_whatever_its_size():
    rig = large_rig()
    for name in ("ann", "bob"):
        park(rig, open_and_step(rig, name=name))
    assert open_and_step(rig).received == 2
    taker = open_and_step(rig)
    assert taker.received == 3
    assert open_and_step(rig, name="bob").closed.code == "at_capacity"
    park(rig, taker)
    assert open_and_step(rig, name="bob").received == 2


def test_sessions_that_wait_for_a_slow_store_cannot_fill_the_hubs_memory():
    rig = large_rig()
    rig.cluster.store.delay_s, held_bytes = 0.2, []
    for number in range(6):
        rig.submit(session := rig.open(stream=False, name=str(number)), "step")
        rig.world.run_until(lambda session=session: session.received, 60, 0.05)
        rig.invoke(rig.actor.close, session)
        rig.run(0.5)
        held_bytes.append(rig.cluster.director.pools.first.snapshots.nbytes)
    assert 0 < max(held_bytes) < 9 * 2**20


def test_a_full_hub_takes_no_name_from_its_holder_at_another():
    rig = two_hubs(max_sessions=1)
    session, holder = open_and_step(rig), rig.process
    rig.actor = Watcher()
    rig.process = rig.cluster.add_client(rig.actor)
    rig.process.address = 1 - holder.address
    rig.run(1)
    open_and_step(rig, name="bob")
    assert open_and_step(rig).closed.code == "at_capacity"
    rig.process = holder
    rig.submit(session, "step")
    rig.run(1)
    assert (session.closed, session.received) == (None, 2)


def test_a_fork_that_was_given_up_never_takes_its_name_from_the_next():
    rig = Rig()
    parent = open_and_step(rig, name=None)
    rig.cluster.store.down_until = rig.world.now + 0.05
    given_up = rig.open(stream=False, name="ann", parent=parent.id)
    rig.run(0.06)
    rig.invoke(rig.actor.close, given_up)
    rig.cluster.workers["w0"].process.freeze(1)  # so that the next has yet to be stored
    fork = open_and_step(rig, parent=parent.id)
    rig.run(2)
    assert (fork.closed, fork.received) == (None, 2)


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_session_that_cannot_be_written_holds_up_no_other(monkeypatch, is_mended):
    def serve(request):
        if isinstance(request, store.Commit) and any(each.id == 1 for each in request.writes):
            raise Error("store_failed", "a page is corrupt")
        return sound(request)

    rig = Rig(store_timeout_s=3)
    damaged, other = (open_and_step(rig, name=name) for name in ("ann", "bob"))
    sound = rig.cluster.store.tables.serve
    monkeypatch.setattr(rig.cluster.store.tables, "serve", serve)
    rig.run(5)  # an idle session writes too
    for session in (damaged, other):
        rig.submit(session, "step")
    assert open_and_step(rig, name="eve").received == 1
    assert (damaged.received, other.received) == (1, 2)
    if is_mended:
        monkeypatch.undo()
    rig.run(4)
    if is_mended:
        assert (damaged.closed, damaged.received) == (None, 2)
    else:
        assert (damaged.closed.message, damaged.received) == ("a page is corrupt", 1)
    assert other.closed is None


def stored_names(rig):
    lines = rig.cluster.store.tables.database.run("SELECT name FROM tempoact_sessions")
    return sorted(name.decode() for (name,) in lines)


def test_a_session_that_is_held_through_an_outage_does_not_expire():
    rig = Rig(lease_s=2, store_expiry_s=4)
    session = open_and_step(rig)
    park(rig, open_and_step(rig, name="parked"))
    for _ in range(12):
        assert stored_names(rig) == ["ann", "parked"]
        rig.cluster.store.clock_ahead_s += 49
        rig.run(1.1)
    rig.run(2)
    assert stored_names(rig) == ["ann"]
    rig.cluster.store.down_until = rig.world.now + 5
    rig.run(12)
    rig.cluster.store.clock_ahead_s += 86400  # as when a laptop wakes
    rig.run(2)
    assert session.closed is None and stored_names(rig) == ["ann"]


def test_a_client_leaves_a_hub_whose_only_worker_is_drained():
    rig = two_hubs(admission_queue=1)
    rig.invoke(rig.actor.close, open_and_step(rig))
    rig.run(1)
    rig.ask(client.Drain(1, f"w{rig.process.address}"))
    rig.run(1)
    session = open_and_step(rig)
    rig.run(15)
    assert session.received == 2


def test_a_worker_that_greeted_a_paused_hub_and_left_does_not_keep_its_id():
    rig = Rig(hubs=2, workers=0)
    rig.cluster.heartbeats = False
    here = rig.process.address
    rig.world.hubs[1 - here].alive = False
    rig.world.hubs[here].freeze(5)
    start_worker_at(rig, here, "w0")
    rig.run(15)
    assert open_and_step(rig).received == 1


def test_short_waits_for_snapshots_do_not_add_up_to_a_timeout():
    rig = Rig(journal_bytes=700, transfer_timeout_s=1)
    session = rig.open(stream=False, name="ann")
    rig.run(1)
    for _ in range(20):
        rig.submit(session, "step", "x" * 1000)
        rig.run(0.25)
    rig.run(5)
    assert (session.closed, session.received) == (None, 20)


def test_the_wait_for_a_snapshot_begins_again_on_the_next_worker():
    hangs = [True] * 2

    class Hanging(StandIn):
        def export(self, state):
            if hangs and hangs.pop():
                raise Crash(hangs=True)
            return super().export(state)

    rig = Rig(model=Hanging, workers=3, journal_bytes=700, step_timeout_s=1, transfer_timeout_s=1.8)
    session = rig.open(stream=False, name="ann")
    rig.run(1)
    for _ in range(20):
        rig.submit(session, "step", "x" * 1000)
    rig.run(20)
    assert (hangs, session.closed, session.received) == ([], None, 20)


def test_openings_outlast_an_outage_though_the_store_then_serves_them_slowly():
    rig = Rig(store_timeout_s=4)
    rig.cluster.store.delay_s, rig.cluster.store.down_until = 0.3, rig.world.now + 3
    sessions = [rig.open(stream=False, name=str(number)) for number in range(8)]
    rig.run(30)
    assert [each.closed for each in sessions] == [None] * 8


@pytest.mark.parametrize("is_fork", [False, True])
def test_an_open_that_is_given_up_leaves_only_a_name_that_was_there(is_fork):
    rig = Rig()
    park(rig, open_and_step(rig))
    parent = open_and_step(rig, name=None).id if is_fork else None
    for wait_s in (0, 0.001, 0.002, 0.004, 0.008, 0.02, 0.1, 1):
        specs = [arguments.new_spec(name=name, parent=parent) for name in ("ann", "new")]
        for spec in specs:
            call = Call(rig.actor, operations.open_session(rig.actor, spec), math.inf, None)
            rig.invoke(call.advance)
            rig.run(wait_s)
            rig.invoke(call.cancel)
        following = open_and_step(rig, name="new")
        assert (following.is_resumed, following.received) == (False, 1), wait_s
        rig.invoke(partial(rig.actor.close, following, undo=True))
        rig.run(1)
        assert stored_names(rig) == ["ann"]


def fatal_to_open(deaths):
    class Fatal(StandIn):
        def open(self, init, seed):
            if init == "fatal":
                deaths.append(seed)
                raise Crash
            return super().open(init, seed)

    return Fatal


def restart_dead_workers(rig):
    for name, worker in list(rig.cluster.workers.items()):
        if not worker.process.alive:
            start_worker_at(rig, worker.process.address, name)


def test_an_open_that_kills_workers_finds_its_blame_at_each_hub_that_it_returns_to():
    rig = two_hubs(fatal_to_open(deaths := []), lease_s=2)
    innocent, fatal = open_and_step(rig), rig.open("fatal", stream=False, name="bob")
    for _ in range(6):  # each worker stays away until the client has left its hub
        rig.run(13)
        restart_dead_workers(rig)
    rig.submit(innocent, "step")
    rig.run(5)
    assert fatal.closed.reason == "poisoned" and len(deaths) <= 5
    assert innocent.received == 2


def test_an_open_that_is_repeated_after_each_death_kills_three_workers():
    """A client that is told "loading" asks again under another id, but with the same token."""
    rig = Rig(model=fatal_to_open(deaths := []), workers=0)
    rig.start_workers("w0")
    spec = arguments.new_spec("fatal", name="bob")
    call = Call(rig.actor, operations.open_session(rig.actor, spec), math.inf, None)
    rig.invoke(call.advance)
    for _ in range(5):
        rig.run(8)
        rig.send(HangUp("it was dropped"))
        rig.run(1)
        restart_dead_workers(rig)
    assert len(deaths) == 3
    with pytest.raises(Error, match="failed 2 times"):
        call.outcome()


def test_an_open_whose_client_has_not_heard_that_it_is_poisoned_kills_no_more():
    rig = Rig(model=fatal_to_open(deaths := []), workers=0, lease_s=60)
    rig.start_workers("w0", "w1", "w2", "w3")
    fatal = rig.open("fatal", stream=False, name="bob")
    rig.world.run_until(lambda: deaths, 1)
    rig.world.cut.add(rig.process.name)
    rig.run(25)
    rig.send(HangUp("it was dropped"))
    rig.world.cut.clear()
    rig.run(10)
    assert (fatal.closed.reason, fatal.attempt, len(deaths)) == ("poisoned", 1, 3)


def test_a_death_counts_against_a_session_that_was_parked_during_the_call():
    deaths = []

    class Hanging(StandIn):
        def step(self, states, inputs, *form):
            deaths.append(rig.world.now)
            raise Crash(hangs=True)

    rig = Rig(model=Hanging, workers=0, lease_s=2, step_timeout_s=5)
    rig.start_workers("w0", "w1", "w2", "w3")
    session = open_and_step(rig)
    rig.world.run_until(lambda: len(deaths) == 3, 30)
    rig.world.cut.add(rig.process.name)
    rig.run(8)
    rig.world.cut.clear()
    rig.run(10)
    assert (session.closed.reason, len(deaths)) == ("poisoned", 3)


def test_a_name_that_is_deleted_as_its_first_holder_comes_back_says_so():
    rig = two_hubs(lease_s=60)
    session, first = open_and_step(rig), rig.process.address
    tables = rig.cluster.store.tables

    def delete_once_read(hub, request, result):
        if isinstance(request, store.Read) and request.series == 0:
            tables.serve(store.Delete(request.id, request.fence))

    rig.cluster.store.tap = delete_once_read
    rig.world.hubs[first].alive = False
    rig.run(10)
    assert session.closed.reason == "deleted"


def test_a_suspect_that_was_parked_is_still_one_when_its_client_returns():
    rig = Rig(workers=2, lease_s=2)
    session = open_and_step(rig)
    rig.cluster.workers[session.assigned.worker].kill()
    rig.run(2)
    rig.world.cut.add(rig.process.name)
    rig.run(5)
    pool = rig.cluster.director.pools.first
    assert not pool.lifecycle.sessions
    rig.world.cut.clear()
    rig.run(3)
    assert pool.lifecycle.sessions[session.id] in pool.blame.suspects


def test_a_named_stream_gets_ahead_by_as_much_as_its_commits_have_lately_taken():
    def least_credit_s(delay_s):
        rig = Rig()
        rig.cluster.store.delay_s = delay_s
        session = rig.open(name="ann")
        rig.run(60)
        return min(rig.credits_s(session)[10:])

    assert least_credit_s(0.001) < 0.1 < least_credit_s(0.06)


def test_a_hub_that_has_never_seen_a_name_does_not_only_blame_a_deletion():
    rig = Rig()
    session = open_and_step(rig)
    rig.cluster.kill_hub()
    rig.cluster.store._tables = None
    rig.cluster.start_hub()
    rig.run(5)
    assert "this hub has another store" in session.closed.message


@pytest.mark.parametrize("stall_s", [2, 60])
@pytest.mark.parametrize("kind", ["save", "fork"])
def test_a_copy_has_no_chunk_that_the_store_may_never_get(kind, stall_s):
    rig = Rig()
    session = open_and_step(rig)
    rig.cluster.store.stalled_until = rig.world.now + stall_s
    rig.submit(session, "step")
    rig.run(0.5)
    if kind == "save":
        number = rig.invoke(rig.actor.ask, partial(client.Save, session=session.id))
    else:
        fork = rig.invoke(rig.actor.open, replace(arguments.new_spec(), parent=session.id))

    def outcome():
        return rig.actor.replies[number] if kind == "save" else fork.assigned or fork.closed

    assert rig.world.run_until(outcome, 15)
    if stall_s == 2:
        assert session.received == 2 and not getattr(outcome(), "code", None)
        assert rig.world.now < rig.cluster.store.stalled_until + 0.2
    else:
        assert session.received == 1 and "before its chunks were stored" in outcome().message


def test_a_copy_that_waited_for_its_name_has_all_its_patience_for_its_first_commit():
    rig = Rig(store_timeout_s=4)
    parent = rig.open(stream=False)
    rig.run(1)
    database = rig.cluster.store
    database.stalled_until = rig.world.now + 3

    def stall_again(_, request, __):
        if isinstance(request, store.Take):
            database.stalled_until = rig.world.now + 3

    database.tap = stall_again
    fork = rig.invoke(rig.actor.open, replace(arguments.new_spec(name="ann"), parent=parent.id))
    rig.run(8)
    assert fork.assigned and not fork.closed
