"""Sessions carry over to a version that accepts theirs, and are told. Under the virtual clock."""

import pytest
from simulated_rig import FAST, Rig, Watcher

import tempoact
from tempoact.actors.messages import client
from tempoact.sdk import arguments
from tempoact.transport.wire.payload import pack, unpack

GRACE_S = 20


class Log(tempoact.Model):
    """It notes which weights made, or redid, each step. It is too large to be its own record."""

    def __init__(self, weights, accepted=()):
        self.weights, self.accepted = weights, accepted

    def open(self, init, seed):
        return {"log": [], "pad": bytes(2**17)}

    def step(self, states, inputs):
        logs = [[*s["log"], f"{x} {self.weights}"] for s, x in zip(states, inputs, strict=True)]
        return [(s | {"log": log}, {"log": log}) for s, log in zip(states, logs, strict=True)]

    def fingerprint(self):
        return self.weights

    def accepts(self, version):
        return version in self.accepted


class SnapshotLog(Log):
    recovery = "snapshot"


class RecordedLog(Log):
    kept_records = (1, 2)

    def record(self, state):
        return state["log"][-1].split()[0]

    def redo(self, states, records):
        return [state for state, _ in self.step(states, records)]


class RebuiltLog(RecordedLog):
    recovery = "rebuild"


class Picky(Log):
    def restore(self, exported):
        raise ValueError("it cannot read this after all")


class Site(Rig):
    def __init__(self, kind=Log):
        super().__init__(FAST, workers=0)
        self.kind = kind
        self.old = self.join("old", "v1")

    def join(self, name, weights, accepted=(), kind=None, upgrade=True):
        model = (kind or self.kind)(weights, accepted)
        self.cluster.start_worker(name, make_model=lambda _: model, upgrade=upgrade)
        self.run(1)
        return self.cluster.workers[name]

    def begin(self, steps="", **options):
        session = self.open(stream=False, **options)
        self.run(1)
        for value in steps:
            self.step(session, value)
        return session

    def step(self, session, value):
        """Return the chunk's log, its reset and its version."""
        input_id = self.submit(session, "step", value)
        session.answers[input_id] = None
        self.run(1)
        chunk = session.answers.pop(input_id)
        return ", ".join(chunk.data["log"]), chunk.reset, chunk.version

    def close(self, session):
        self.invoke(self.actor.close, session)
        self.run(1)

    def request(self, make):
        number = self.invoke(self.actor.ask, make)
        self.run(1)
        return self.actor.replies[number].value


BY_STATE = "a v1, b v1, c v1, d v1, e v2"
BY_RECORDS = "a v2, c v2, d v2, e v2"
KINDS = {Log: BY_STATE, SnapshotLog: BY_STATE, RecordedLog: BY_RECORDS, RebuiltLog: BY_RECORDS}


@pytest.mark.parametrize("name", [None, "ann"])
@pytest.mark.parametrize(("kind", "log"), KINDS.items())
def test_a_live_session_carries_over_as_its_worker_leaves(kind, log, name):
    site = Site(kind)
    session = site.begin("abcd", name=name)
    new = site.join("new", "v2", ["v1"])
    site.old.terminate(GRACE_S)
    site.run(3)
    assert site.step(session, "e") == (log, "rebuilt", "v2")
    assert site.step(session, "f")[1:] == (None, "v2")
    site.join("spare", "v2", upgrade=False)
    new.kill()
    site.run(10)
    after, reset, _ = site.step(session, "g")
    assert ("d v1" in after) == (kind.kept_records is None)
    assert (after == f"{log}, f v2, g v2") == (reset is None) == (kind.recovery == "replay")


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_hears_of_a_carry_over_that_no_chunk_has_told(kind):
    site = Site(kind)
    session = site.begin("abcd")
    site.join("new", "v2", ["v1"])
    site.old.terminate(GRACE_S)
    site.run(3)
    assert site.step(site.begin(parent=session.id), "e")[1] == "rebuilt"


def test_a_name_goes_to_a_worker_of_its_version_that_joins_while_another_is_asked():
    site = Site()
    site.close(site.begin("a", name="ann"))
    site.old.kill()
    site.run(5)
    site.restart_hub()
    site.run(1)
    site.join("new", "v2").process.freeze(1.2)
    session = site.open(stream=False, name="ann")
    site.run(0.1)
    site.join("old-again", "v1")
    site.run(1)
    assert site.step(session, "b") == ("a v1, b v1", None, "v1")


def test_a_carry_over_does_not_hide_that_the_state_went_back():
    site = Site(SnapshotLog)
    session = site.begin("abcd")
    spare = site.join("spare", "v1")
    site.old.kill()
    site.run(5)
    site.join("new", "v2", ["v1"])
    spare.terminate(GRACE_S)
    site.run(3)
    assert site.step(session, "e")[1:] == ("snapshot", "v2")


@pytest.mark.parametrize(("kind", "log"), KINDS.items())
def test_a_parked_session_carries_over_and_then_belongs_to_the_new_version(kind, log):
    site = Site(kind)
    site.close(site.begin("abcd", name="ann"))
    site.old.terminate(GRACE_S)
    site.run(1)
    new = site.join("new", "v2", ["v1"])
    session = site.begin(name="ann")
    assert site.step(session, "e") == (log, "rebuilt", "v2")
    site.close(session)
    new.terminate(GRACE_S)
    site.run(1)
    site.join("plain", "v2")
    log, reset, _ = site.step(site.begin(name="ann"), "f")
    assert log.endswith("e v2, f v2") and reset == ("rebuilt" if kind is RebuiltLog else None)


@pytest.mark.parametrize("kind", [Log, RecordedLog])
def test_a_session_that_has_carried_over_soon_recovers_exactly_again(kind):
    site = Site(kind)
    site.close(site.begin("abcd", name="ann"))
    site.old.terminate(GRACE_S)
    site.old = site.join("old2", "v2", ["v1"])
    session = site.begin("ef", name="ann")
    site.join("spare", "v2", upgrade=False)
    site.old.kill()
    site.run(10)
    assert site.step(session, "g") == (f"{KINDS[kind]}, f v2, g v2", None, "v2")


def test_a_session_whose_worker_crashed_is_replayed_on_the_new_weights():
    site = Site()
    session = site.begin("ab")
    site.join("new", "v2", ["v1"])
    site.old.kill()
    site.run(10)
    assert site.step(session, "c") == ("a v2, b v2, c v2", "rebuilt", "v2")


def test_a_named_session_that_the_new_weights_cannot_build_stays_with_the_old():
    site = Site()
    site.close(site.begin("ab", name="ann"))
    site.old.terminate(GRACE_S)
    site.join("new", "v2", ["v1"], Picky)
    message = site.begin(name="ann").closed.message
    assert all(each in message for each in ("cannot read this", "'v1'", "'v2'", "is safe"))
    site.join("again", "v1")
    assert site.step(site.begin(name="ann"), "c") == ("a v1, b v1, c v1", None, "v1")


@pytest.mark.parametrize("kind", KINDS)
def test_a_name_that_the_new_weights_have_only_opened_stays_with_the_old(kind):
    site = Site(kind)
    site.close(site.begin("ab", name="ann"))
    site.old.terminate(GRACE_S)
    new = site.join("new", "v2", ["v1"])
    session = site.begin(name="ann", label="latest")
    site.restart_hub()
    site.run(5)
    assert site.cluster.director.pools.session(session.id).spec.label == "latest"
    assert session.attached and session.assigned.version == "v2"
    site.close(session)
    new.terminate(GRACE_S)
    site.join("again", "v1")
    reset = "rebuilt" if kind is RebuiltLog else None
    assert site.step(site.begin(name="ann"), "c") == ("a v1, b v1, c v1", reset, "v1")


def test_when_its_version_has_left_a_session_is_told_at_once_and_a_named_one_waits():
    site = Site()
    unnamed, named = site.begin("a"), site.begin("a", name="ann")
    site.join("new", "v2", ["v0"])
    site.run(site.cluster.config.lease_s)  # after which no more workers are expected
    site.old.terminate(0.1)
    site.run(2)
    for closed in (unnamed.closed, named.closed, site.begin(name="ann").closed):
        assert "'v1'" in closed.message and "'v2'" in closed.message
    site.join("again", "v1")
    assert site.step(site.begin(name="ann"), "b") == ("a v1, b v1", None, "v1")


@pytest.mark.parametrize(("compact", "log"), [(False, BY_STATE), (True, BY_RECORDS)])
def test_a_save_is_restored_only_by_a_version_that_accepts_it(compact, log):
    site = Site(RecordedLog)
    session = site.begin("abcd")
    about = unpack(site.request(lambda n: client.Save(n, session.id, compact)))
    pieces = [
        site.request(lambda n, i=i: client.Fetch(n, session.id, about["save"], i))
        for i in range(about["pieces"])
    ]
    fields = {"snapshot_bytes": sum(piece.nbytes for piece in pieces)}
    if compact:
        pieces, fields = pieces[1:], {"at": about["index"], "chunks": about["chunks"]}
    site.close(session)
    site.old.terminate(GRACE_S)

    def restore():
        spec = arguments.new_spec(fingerprint="v1", **fields)
        restored = site.invoke(site.actor.open, spec, pieces)
        site.run(1)
        return restored

    site.join("other", "v3", ["v0"])
    assert restore().closed.code == "bad_snapshot"
    site.join("new", "v2", ["v1"])
    assert site.step(restore(), "e") == (log, "rebuilt", "v2")


def test_a_compact_save_of_records_that_other_weights_made_says_so():
    site = Site(RecordedLog)
    session = site.begin("ab")
    site.join("new", "v2", ["v1"])
    site.old.terminate(GRACE_S)
    site.run(GRACE_S)
    assert site.step(session, "c")[1:] == ("rebuilt", "v2")
    assert unpack(site.request(lambda n: client.Save(n, session.id, True)))["rebuilt"]


def changed(kind, **attributes):
    return type(kind.__name__, (kind,), attributes)


class FormedLog(Log):
    forms = (tempoact.Form(1, 4), tempoact.Form(1, 2))

    def step(self, states, inputs, form=(1, 4)):
        return super().step(states, [f"{value}{form[1]}" for value in inputs])


def restart_as(site, kind):
    """As after a crash, which leaves no last snapshot. A new client then opens the name."""
    site.process.alive = False
    site.old.kill()
    site.restart_hub()
    site.old = site.join("old", "v1", kind=kind)
    site.actor = Watcher()
    site.process = site.cluster.add_client(site.actor)
    site.run(1)
    return site.begin(name="ann")


@pytest.mark.parametrize(
    ("old", "new", "log", "reset"),
    [
        (RebuiltLog, changed(RebuiltLog, kept_records=(2, 1)), "abd", "rebuilt"),
        (RebuiltLog, changed(RecordedLog, kept_records=None), "abcd", "rebuilt"),
        (RecordedLog, RebuiltLog, "acd", "rebuilt"),
        (RecordedLog, changed(RecordedLog, kept_records=(0, 1)), "abcd", None),
        (SnapshotLog, changed(Log, recovery="reopen"), "", "reopen"),
    ],
)
def test_a_named_session_goes_on_if_its_journal_still_suits_the_model(old, new, log, reset):
    site = Site(old)
    site.begin("abcd", name="ann")
    expected = ", ".join(f"{each} v1" for each in f"{log}e")
    assert site.step(restart_as(site, new), "e") == (expected, reset, "v1")
    assert restart_as(site, new).received == 5


def test_stored_inputs_keep_their_forms_when_the_model_has_others():
    site = Site(FormedLog)
    session = site.begin("a", name="ann")
    site.invoke(session.submit, "step", pack("b"), (1, 2))
    site.run(1)
    closed = restart_as(site, changed(FormedLog, forms=[(1, 4), (1, 3)])).closed
    assert closed.code == "unknown_model" and "(1, 3)" in closed.message
    more = changed(FormedLog, forms=[(1, 4), (1, 3), (1, 2)])
    assert site.step(restart_as(site, more), "c") == ("a4 v1, b2 v1, c4 v1", None, "v1")
    assert site.step(restart_as(site, more), "d") == ("a4 v1, b2 v1, c4 v1, d4 v1", None, "v1")


def test_a_named_session_waits_if_the_model_needs_records_that_were_not_kept():
    site = Site(RebuiltLog)
    site.begin("a" + "b" * 45, name="ann")
    closed = restart_as(site, changed(RebuiltLog, kept_records=(2, 2))).closed
    assert closed.code == "unknown_model" and "kept_records = (1, 2)" in closed.message
    assert site.step(restart_as(site, RebuiltLog), "c")[0] == "a v1, b v1, b v1, c v1"
