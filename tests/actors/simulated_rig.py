"""A cluster and one client under the virtual clock, for scenarios written by hand."""

from dataclasses import replace

from tempoact.actors.actor import HUB
from tempoact.actors.messages import client
from tempoact.config import BUILTIN_FOLDER, Config
from tempoact.kernels.profile import read_profile
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.arguments import new_spec
from tempoact.sim.cluster import Cluster, invoke
from tempoact.sim.stand_in import StandIn
from tempoact.sim.world import World
from tempoact.transport.wire.payload import pack

H100 = read_profile(BUILTIN_FOLDER / "h100-published.json")
FAST = replace(H100, batch_s=[0.1, 0.15, 0.2])


class Watcher(ClientActor):
    """Notes, for each session, how much credit was left as each chunk arrived."""

    def __init__(self):
        super().__init__()
        self.credits_s = {}
        self.chunks = {}

    def receive(self, message, sender):
        if isinstance(message, client.Chunk):
            credit_s = self.sessions[message.session].playback.credit_s(self.now)
            self.credits_s.setdefault(message.session, []).append(credit_s)
            self.chunks.setdefault(message.session, []).append(message)
        super().receive(message, sender)


class Rig:
    def __init__(self, profile=FAST, model=StandIn, hubs=1, **settings):
        self.world = world = World(0)
        config = Config(model="", max_batch=3, **settings)
        self.cluster = Cluster(
            world,
            config,
            profile,
            lambda spend: model(profile, world.random, spend),
            addresses=hubs,
        )
        self.actor = Watcher()
        self.process = self.cluster.add_client(self.actor)
        world.run(1)

    def invoke(self, action, *arguments):
        """Call `action` in the client's turn, without letting time pass, and return its result."""
        results = []
        invoke(self.process, lambda: results.append(action(*arguments)))
        self.run(0)
        return results[0]

    def open(self, init=None, *, stream=True, **options):
        session = self.invoke(self.actor.open, new_spec(init, **options))
        if stream:
            self.submit(session, "hold")
        return session

    def submit(self, session, mode, value=None):
        return self.invoke(session.submit, mode, pack(value))

    def send(self, message):
        self.invoke(self.actor.out.send, HUB, message)

    def run(self, duration_s):
        self.world.run(self.world.now + duration_s)

    @property
    def hub(self):
        return self.cluster.director.pools.first.registry

    def ask(self, request):
        """The reply appears in `actor.replies`."""
        self.invoke(self.actor.ask, lambda _: request)

    def start_workers(self, *names):
        for name in names:
            self.cluster.start_worker(name)
        self.run(1)

    def restart_hub(self):
        self.cluster.kill_hub()
        self.cluster.start_hub()

    def credits_s(self, session):
        return self.actor.credits_s[session.id][2:]
