"""A hub, its workers and its clients in a simulated world."""

from collections.abc import Callable, Mapping

from tempoact.actors.actor import (
    CLIENT,
    DIRECTOR,
    DRIVER,
    GATEWAY,
    OBSERVER,
    STORE,
    SUPERVISOR,
    Actor,
)
from tempoact.actors.hub.director import Director
from tempoact.actors.hub.gateway import Gateway
from tempoact.actors.messages import cluster, local
from tempoact.actors.node import Dialler, Handlers, Hubs, Listener
from tempoact.actors.supervisor import Supervisor
from tempoact.actors.worker.host import Host
from tempoact.config import Config
from tempoact.kernels.profile import Profile
from tempoact.runtime.pools import pool_specs
from tempoact.sdk.actor import ClientActor, Invoke
from tempoact.sdk.remote import Action
from tempoact.sim.channels import SimulatedChannels
from tempoact.sim.store import SimulatedStore
from tempoact.sim.worker import MakeModel, SimulatedWorker
from tempoact.sim.world import Process, World
from tempoact.transport.wire.codec import Message

_UNIX_TIME_S = 1_800_000_000


def _plain_director(config: Config, term: int) -> Director:
    return Director(pool_specs(config), term)


def director_of(hub: Process[Listener]) -> Director:
    director = hub.node.actors[DIRECTOR]
    assert isinstance(director, Director)
    return director


def invoke(client: Process[Dialler], action: Action) -> None:
    """Have a client's actor call `action`, as soon as the world runs."""
    client.later(client.world.now, lambda: client.node.tell(CLIENT, Invoke(action)))


class Cluster:
    def __init__(
        self,
        world: World,
        config: Config,
        profile: Profile,
        make_model: MakeModel | Mapping[str, MakeModel],
        make_director: Callable[[Config, int], Director] = _plain_director,
        addresses: int = 1,
    ) -> None:
        """Each address has a hub. `hub` and `director` are those that have started last."""
        self.addresses = addresses
        self.world = world
        self.config = config
        self.profile = profile
        self.make_models = (
            make_model
            if isinstance(make_model, Mapping)
            else dict.fromkeys(config.pools(), make_model)
        )
        self.make_director = make_director
        self.heartbeats = False  # which only a run with a GIL to hold has any use for
        self.repeats: bool | None = None  # as the start-up trials would find, which do not run here
        self.after_worker_turn: Callable[[SimulatedWorker], None] | None = None
        self.executing: SimulatedWorker | None = None
        self.workers: dict[str, SimulatedWorker] = {}
        self.calls: list[local.Called] = []
        self.channels = SimulatedChannels(world, profile.handoff_s, config.transfer_timeout_s)
        self.channels.backend = None if profile.handoff_path == "rebuild" else "sim"
        self.channels.enabled = profile.handoff_path == "channel"
        self.clock_error_s = 0.0  # of the host that the next hub starts on
        self.store = SimulatedStore(world)
        self.on_stop: Callable[[Process[Listener]], None] = lambda hub: None  # an orderly one
        for address in range(addresses):
            self.start_hub(address)
        if any(pool.workers or pool.max_workers for pool in config.pools().values()):
            actors = {SUPERVISOR: Supervisor(config.pools())}
            node = Dialler(actors, SUPERVISOR, {DRIVER: self._obey}, world.new_token)
            self.supervisor = Process(world, "supervisor", node)

    @property
    def directors(self) -> list[Director]:
        return [director_of(hub) for hub in self.world.hubs.values() if hub.alive]

    def start_hub(self, address: int = 0) -> None:
        handlers: Handlers = {
            DRIVER: lambda message: self._obey_hub(hub, message),
            OBSERVER: self._observe,
            STORE: lambda ask: self.store.ask(hub, ask),
        }
        node = Listener(self._begin_term(0), GATEWAY, handlers)
        hub = self.hub = self.world.hubs[address] = Process(self.world, "hub", node)
        hub.address = address

    def kill_hub(self) -> None:
        self.hub.alive = False

    def start_worker(
        self,
        worker_id: str,
        incarnation: int = 0,
        pool: str = "default",
        make_model: MakeModel | None = None,
        *,
        upgrade: bool = False,
    ) -> None:
        if (last := self.workers.get(worker_id)) and not last.process.alive:
            last.stop()
        pid = len(self.world.processes)
        join = cluster.Join(worker_id, incarnation, pid, None, pool, upgrade, cluster.RELEASE)
        self.workers[worker_id] = SimulatedWorker(self, join, make_model or self.make_models[pool])

    def add_client(self, actor: ClientActor) -> Process[Dialler]:
        actor.has_several_hubs = self.addresses > 1
        process = self.dial("client", CLIENT, actor, {})
        process.node.transcode = None  # an Invoke carries a function
        return process

    def dial(
        self,
        name: str,
        entry: str,
        actor: ClientActor | Host,
        handlers: Handlers,
        on_leaving: Callable[[], None] = lambda: None,
    ) -> Process[Dialler]:
        def dial_next() -> None:
            on_leaving()
            process.address = (process.address + 1) % self.addresses

        hubs = Hubs(self.addresses, dial_next, actor.loyalty_s)
        node = Dialler({entry: actor}, entry, handlers, self.world.new_token, hubs)
        process = Process(self.world, name, node)
        if self.addresses > 1:  # each has them in an order of its own
            process.address = self.world.random.randrange(self.addresses)
        return process

    def is_ready(self) -> bool:
        known = list(self.director.pools.workers())
        return bool(known) and all(worker.stats for worker in known)

    def _begin_term(self, least: int) -> dict[str, Actor]:
        clock_ms = round(1000 * (_UNIX_TIME_S + self.world.now + self.clock_error_s))
        self.director = self.make_director(self.config, max(least, clock_ms))
        return {GATEWAY: Gateway(self.config, {}), DIRECTOR: self.director}

    def _obey_hub(self, hub: Process[Listener], message: Message) -> None:
        if isinstance(message, local.StartOver):
            hub.node.start_over(self._begin_term(message.term))
        elif isinstance(message, local.Shutdown):
            self.on_stop(hub)

    def _obey(self, message: Message) -> None:
        if isinstance(message, local.StartWorker):
            self.start_worker(message.worker, message.incarnation, message.pool)
        elif isinstance(message, local.StopWorker) and message.worker in self.workers:
            self.workers[message.worker].stop()

    def _observe(self, message: Message) -> None:
        if isinstance(message, local.Called):
            self.calls.append(message)
