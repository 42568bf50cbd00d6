"""Clients that send well-typed nonsense break neither the server nor a neighbour."""

import logging
import random

import pytest
from msgspec.structs import replace

from tempoact.actors.actor import BATCHER, HOST, HUB, Wake
from tempoact.actors.messages import client
from tempoact.config import Config
from tempoact.kernels.state import skeletons, snapshot
from tempoact.sdk.actor import ClientActor
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.hash_chain import ENDS, FORMS, INVALID, RAISES, HashChain, RecordingHashChain
from tempoact.sim.monitor import leftovers
from tempoact.sim.scenario import _PROFILE
from tempoact.sim.user import User
from tempoact.sim.world import Network, World
from tempoact.transport.wire.payload import Payload, pack

WORKERS = ("w0", "w1")
NAMES = ("a", "b", "c")  # few, so that ids are reused and clients collide
TOKEN = b"t" * 16
EXTREMES = (-(2**63), -1, 0, 1, 2**63, 2**64 - 1)


def saved_state(index):
    flat = skeletons.flatten(HashChain(random.Random(0), lambda _: None, lambda: 0).open(None, 0))
    return b"".join(snapshot.encode(*flat, fingerprint="HashChain", index=index))


def restoring(file, count):
    piece_bytes = -(-len(file) // count)
    parts = [file[at : at + piece_bytes] for at in range(0, len(file), piece_bytes)]
    pieces = [client.Piece("a", 0, Payload(b"", (part,))) for part in parts]
    return [client.Open("a", TOKEN, pack(None), snapshot_bytes=len(file)), *pieces]


@pytest.mark.parametrize("delay_ms", range(38, 80, 2))
@pytest.mark.parametrize("pieces", [38, 1])  # all are sent within the shortest delay
def test_nothing_from_a_past_life_reaches_a_session_that_reuses_its_id(delay_ms, pieces):
    world = World(0)
    world.network.delay_s = 0.002
    cluster = Cluster(
        world, Config(model=""), _PROFILE, lambda spend: HashChain(world.random, spend, lambda: 0)
    )
    process = cluster.add_client(actor := ClientActor())

    def say(messages, then_s):
        invoke(process, lambda: [actor.out.send(HUB, each) for each in messages])
        world.run(world.now + then_s)

    say([], 0.1)
    say(restoring(saved_state(1000), pieces), delay_ms / 1000)
    say([client.Close("a"), *restoring(saved_state(0), 1)], 1)
    say([client.Input("a", 1, 1, "step", pack({"value": 1}))], 0.2)
    assert cluster.director.pools.first.lifecycle.sessions["a"].ledger.next_index == 1


class Babbler(ClientActor):
    """Remembers just enough for most of its messages to get past the first check."""

    def __init__(self, chance):
        super().__init__()
        self.busy = True
        self.chance = chance
        self.epochs, self.received, self.last_id = {}, {}, 0

    def receive(self, message, sender):
        super().receive(message, sender)
        if isinstance(message, client.Assigned):
            self.epochs[message.session] = message.epoch
            self.received[message.session] = message.next_index
        elif isinstance(message, client.Chunk):
            self.received[message.session] = message.index + 1
        elif isinstance(message, Wake) and self.busy:
            for _ in range(self.chance.choice((1, 1, 3, 8))):
                for each in self.babble():
                    self.out.send(HUB, each)
            self.out.wake_at(self.out.now + self.chance.choice((0.001, 0.01, 0.1)))

    def near(self, number):
        draw = self.chance.random()
        if draw < 0.05:
            return self.chance.choice(EXTREMES)
        return number + self.chance.randint(-4, 2) if draw < 0.25 else number

    def babble(self):
        pick, near = self.chance.choice, self.near
        name = pick(NAMES)
        epoch, received = near(self.epochs.get(name, 1)), near(self.received.get(name, 0))
        self.last_id += 1
        mode = pick(("hold", "once", "step", "step", "event", "pause"))
        number = pick([*[1] * 12, INVALID, RAISES, ENDS])
        fitting = pack(number if mode == "event" else {"value": number})
        value = pick([*[fitting] * 14, pack("text"), Payload(b"\xc1")])
        form = pick((*[None] * 8, tuple(FORMS[-1]), (near(0), near(0))))
        credit_s = pick((None, 0.0, 0.3, -1.0, 1e308, -1e308))
        kinds = [
            *[client.Input(name, epoch, near(self.last_id), mode, value, received, form=form)] * 6,
            *[client.Report(name, received, near(4 + self.received.get(name, 0)), credit_s)] * 2,
            client.Report(name, received, near(0), None, hungry=True),
            client.Resume(name, TOKEN, epoch, received),
            client.Close(name),
            client.Save(near(0), name),
            client.Fetch(near(0), name, near(1), near(0)),
            client.Migrate(near(0), name, pick(WORKERS)),
            client.Piece(name, near(0), value),
            client.Status(near(0)),
            None,
            None,
        ]
        message = pick(kinds)
        return [message] if message else self.opening(name)

    def opening(self, name):
        pick = self.chance.choice
        file = pick((b"", b"", saved_state(0), saved_state(1000), b"junk"))
        spec = client.Open(
            name,
            TOKEN,
            pack(None),
            seed=self.near(5),
            priority=pick(("high", "normal", "bulk")),
            rate=pick((None, None, 1e-3, 1e6)),
            parent=pick((None, None, None, *NAMES)),
            snapshot_bytes=self.near(len(file)) if file else 0,
        )
        parts = [file[at : at + 40] for at in range(0, len(file), 40)]
        return [spec, *(client.Piece(name, 0, Payload(b"", (part,))) for part in parts)]


class Rewinder(Babbler):
    """Also forks and saves the past, and uploads compact saves."""

    def babble(self):
        if self.chance.random() > 0.1:
            return super().babble()
        name = self.chance.choice(NAMES)
        at = self.chance.choice((None, self.near(self.received.get(name, 0))))
        return [client.Save(self.near(0), name, self.chance.random() < 0.9, at)]

    def opening(self, name):
        pick, near = self.chance.choice, self.near
        spec, *pieces = super().opening(name)
        if self.chance.random() < 0.3:
            return [spec, *pieces]
        if spec.parent:
            return [replace(spec, at=near(self.received.get(spec.parent, 0))), *pieces]
        at = pick((0, 1, 9, 2**53 - 1))
        chunks = [near(index) for index in sorted({0, at - 2, at - 1}) if 0 <= index < at]
        spec = replace(spec, at=near(at), chunks=chunks, fingerprint="Chain")
        record = pack({"index": 1, "last": [0, 1], "trigger": 0, "left": -1})
        records = [pick([*[record] * 9, pack(None), Payload(b"\xc1")]) for _ in chunks]
        spec = replace(spec, snapshot_bytes=pick((0, 0, 0, spec.snapshot_bytes)))
        return [spec, *(client.Piece(name, 0, each) for each in records)]


@pytest.mark.parametrize(
    ("seed", "recovery"),
    [
        *((seed, None) for seed in (*range(16), 17, 44, 82, 112, 135)),
        *((seed, recovery) for seed in range(3) for recovery in ("replay", "rebuild")),
    ],
)
def test_nonsense_costs_only_its_sender(seed, recovery, caplog):
    caplog.set_level(logging.ERROR, "tempoact")
    chance, world = random.Random(seed), World(seed, encode=True)
    world.network = Network(0.001, chance.choice((0, 0.02)))
    config = Config(
        model="HashChain",
        workers=len(WORKERS),
        max_sessions=chance.choice((5, 16)),
        admission_queue=2,
        slots=chance.choice((3, 16)),
        suspend_after_s=chance.choice((None, 0.1)),
        snapshot_every_chunks=2,
        snapshot_bytes_per_s=chance.choice((1e3, 1e9)),
        lease_s=2,
    )
    kind = type("Chain", (RecordingHashChain,), {"recovery": recovery}) if recovery else HashChain
    cluster = Cluster(world, config, _PROFILE, lambda spend: kind(chance, spend, lambda: 0))
    neighbour = User(chance, WORKERS, [INVALID, RAISES, ENDS])  # it checks its own chunks
    neighbour.rebuilds, babbler = recovery == "rebuild", Rewinder if recovery else Babbler
    clients = [neighbour, *(babbler(chance) for _ in range(chance.choice((1, 2))))]
    processes = [cluster.add_client(each) for each in clients]
    world.run(5)

    reasons = {
        each.remote.closed.reason
        for each in neighbour.tracked_sessions.values()
        if each.remote.closed
    }
    assert not reasons & {"lost", "poisoned", "lease_expired"}
    for process in processes:
        process.alive = False
    world.run(world.now + 2 * config.lease_s)

    hub = cluster.director.pools.first.registry
    assert not hub.counters["worker_failures"]
    assert not hub.counters["internal_errors"]
    assert not leftovers(cluster)
    assert not any(each.sessions or each.handoff for each in hub.workers.values())
    for worker in cluster.workers.values():
        assert worker.process.node.actors.keys() == {HOST, BATCHER}
        assert not worker.executor.states
