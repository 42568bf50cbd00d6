"""Named sessions among real processes, which are killed or stopped."""

import json
import shutil
import signal
from contextlib import ExitStack

import psutil
import psycopg
import pytest
from store_support import PostgresStore, SnapshotNotes, SQLiteStore, refused, serving, write
from support import PATIENCE_S, wait_for

import tempoact
from tempoact.bench.checks.kills.__main__ import main
from tempoact.bench.checks.kills.model import Chain, RecordedChain, advance
from tempoact.bench.checks.kills.oracle import Oracle, Violation
from tempoact.bench.checks.kills.rounds import playing
from tempoact.bench.cluster import Cluster
from tempoact.bench.scripting import name_of


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("postgres")
def test_nothing_is_lost_to_a_kill_of_each_kind(tmp_path):
    assert main([f"--out={tmp_path}", "--stores=postgres", "--sessions=4", "--kills=5"]) == 0
    result = json.loads((tmp_path / "kills.json").read_text())["postgres"]
    assert result["kills"] == dict.fromkeys(("client", "worker", "hub", "postgres", "all"), 1)


@pytest.mark.timeout(300)
def test_sqlite_loses_nothing_until_a_loss_is_planted(tmp_path):
    store, backup = tmp_path / "store", tmp_path / "backup"
    with playing(str(store), None, name_of(RecordedChain), sessions=4, seed=0) as run:
        run.kill_at_random(4)
        run.kill(run.everyone)
        shutil.copytree(store, backup)
        run.start(run.everyone)
        run.await_progress()
        run.kill(run.everyone)
        shutil.rmtree(store)
        backup.rename(store)
        run.start(run.everyone)
        with pytest.raises(Violation, match="has forgotten chunks"):
            run.await_progress()


@pytest.mark.parametrize(
    ("next_index", "lines", "complaint"),
    [
        (1, ["1", "4"], None),
        (2, ["1", "2", "4"], None),
        (2, ["1", "2 3", "4"], None),
        (0, ["4"], "forgotten chunks 0 to 0"),
        (2, ["1", "3", "4"], "the input 2 was lost"),
        (2, ["1", "1", "4"], "applied 1 twice"),
        (1, ["1", "2 4"], "applied 2 twice, or too late"),
        (1, ["9", "4"], "does not follow"),
    ],
)
def test_the_oracle_knows_what_a_killed_client_may_have_left(next_index, lines, complaint):
    oracle, digest = Oracle(seed=7), 7
    for line in lines:
        digest = advance(digest, line)
    oracle.opened(0)
    for value in (1, 2, 3):
        oracle.sent(value)
    oracle.received(0, None, advance(7, "1"), "1")
    with pytest.raises(Violation, match=complaint) if complaint else ExitStack():
        oracle.opened(next_index)
        oracle.sent(4)
        oracle.received(next_index, None, digest, "\n".join(lines))


def apply(session, value, timeout=None, **extra):
    """Return all that the session has applied."""
    chunk = session.step({"values": [value]} | extra, timeout=timeout)
    assert chunk.reset is None
    return chunk.data["recent"].split()


def two_hubs(store):
    return Cluster(store.address, f"--model={name_of(Chain)}", 2, lease_s=60, store_timeout_s=60)


def pause(process):
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


def test_a_client_and_a_worker_leave_a_stopped_hub_and_then_a_killed_one(postgres):
    with two_hubs(PostgresStore(postgres)) as cluster:
        cluster.start_all()
        with tempoact.connect(cluster.addresses, timeout=PATIENCE_S) as client:
            apply(session := client.open(name="ann"), 1)
            pause(cluster.processes["hub0"])
            session.emit(2)
            assert apply(session, 3) == list("123")
            cluster.processes["hub0"].send_signal(signal.SIGCONT)
            assert apply(session, 4) == list("1234")
            cluster.kill("hub1")
            assert apply(session, 5) == list("12345")
            [worker] = client.status()["workers"]
            assert worker["pid"] == cluster.processes["worker0"].pid


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_stopped_hub_that_wakes_can_neither_write_nor_deliver(postgres, in_transaction):
    with two_hubs(store := PostgresStore(postgres)) as cluster, ExitStack() as cleanup:
        cluster.start_all()
        cluster.start_worker(1, first_hub=1)
        here, there = (
            cleanup.enter_context(tempoact.connect(address, timeout=PATIENCE_S))
            for address in cluster.addresses
        )
        unnamed = here.open()  # so that the hub still has its worker when it wakes
        apply(stale := here.open(name="ann"), 1)
        with psycopg.connect(store.address) as obstacle:
            if in_transaction:
                obstacle.execute("LOCK tempoact_rows IN EXCLUSIVE MODE")
            else:
                pause(cluster.processes["hub0"])
            with refused("timeout"):  # so large a commit takes several statements
                apply(stale, 9, timeout=0.2, padding=bytes(3 * 2**20))
            if in_transaction:
                waits = "SELECT 1 FROM pg_locks WHERE NOT granted"
                wait_for(lambda: store.run(waits))
                pause(cluster.processes["hub0"])
        with there.open(name="ann") as session:
            assert apply(session, 2) == list("12")
        its_rows = "SELECT series, number, md5(data) FROM tempoact_rows"
        stored = store.run("SELECT * FROM tempoact_sessions"), set(store.run(its_rows))

        cluster.processes["hub0"].send_signal(signal.SIGCONT)
        wait_for(lambda: stale.close_reason)
        assert (stale.close_reason, stale.next_index) == ("taken_over", 1)
        assert apply(unnamed, 1) == ["1"]
        assert store.run("SELECT * FROM tempoact_sessions") == stored[0]
        assert set(store.run(its_rows)) <= stored[1]  # some may have been swept
        assert apply(here.open(name="ann"), 3) == list("123")


def test_an_interrupt_that_reaches_the_workers_too_still_parks_the_exact_state(tmp_path):
    with tempoact.serve(model=SnapshotNotes, store=tmp_path, isolation="process") as runtime:
        holder = tempoact.connect(runtime.address, timeout=PATIENCE_S)
        write(holder.open(name="ann"), *"abc")
        [worker] = holder.status()["workers"]
        psutil.Process(worker["pid"]).send_signal(signal.SIGINT)
        wait_for(lambda: [each["state"] for each in holder.status()["workers"]] != ["ready"])
    holder.close()
    with serving(SQLiteStore(tmp_path), SnapshotNotes) as client:
        assert write(client.open(name="ann"), "d") == list("abcd")
