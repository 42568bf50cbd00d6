"""A hub, its workers and its clients in a simulated world."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tempoact.actors.actor import (
    CLIENT,
    DIRECTOR,
    DRIVER,
    EXECUTOR,
    GATEWAY,
    HOST,
    HUB,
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
from tempoact.actors.worker.driver import Channels, Envelope, SideTask, SideThread
from tempoact.actors.worker.executor import Executor
from tempoact.actors.worker.host import Host
from tempoact.actors.worker.inputs import input_checker
from tempoact.actors.worker.transfers import stage
from tempoact.config import Config
from tempoact.kernels.device.backends import Device, DeviceFailure
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.profile import Profile
from tempoact.kernels.state.buffers import BufferPool
from tempoact.runtime.describing import describe_model
from tempoact.runtime.importing import build_policy
from tempoact.runtime.loading import count_slots
from tempoact.runtime.pools import pool_specs
from tempoact.sdk.actor import ClientActor, Invoke
from tempoact.sdk.remote import Action
from tempoact.sim.store import SimulatedStore
from tempoact.sim.world import Crash, Echo, Process, World
from tempoact.transport.wire.codec import Message, Packet

Spend = Callable[[float], None]  # how a simulated model takes time
MakeModel = Callable[[Spend], Model]


def _plain_director(config: Config, term: int) -> Director:
    return Director(pool_specs(config), term)


def director_of(hub: Process[Listener]) -> Director:
    director = hub.node.actors[DIRECTOR]
    assert isinstance(director, Director)
    return director


def invoke(client: Process[Dialler], action: Action) -> None:
    """Have a client's actor call `action`, as soon as the world runs."""
    client.later(client.world.now, lambda: client.node.tell(CLIENT, Invoke(action)))


_LONGEST_PREPARATION_S = 0.2
_UNIX_TIME_S = 1_800_000_000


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


class _SimulatedDevice(Device):
    def used_bytes(self) -> int:
        return 0


class SimulatedWorker:
    """Its executor runs each job at once, on a private clock that the model moves forward."""

    def __init__(self, home: Cluster, join: cluster.Join, make_model: MakeModel) -> None:
        config, profile = home.config.pools()[join.pool or "default"], home.profile
        self.id = join.worker
        self.incarnation = join.incarnation
        self.channels: Channels = _ChannelEnd(home.channels, self)
        self.buffers = BufferPool()
        self.heartbeat: Process[Echo] | None = None
        self.left_at = math.inf
        self._home = home
        self._world = home.world
        self._jobs: deque[Message] = deque()
        self._job: Message | None = None
        self._sessions: dict[str, str] = {}  # by address
        self._busy = False
        self._job_clock: float | None = None
        self.executor_free_at = -math.inf  # when its last job ends
        self._threads_free_at: dict[SideThread, float] = {}

        model = self.model = make_model(self._spend)
        info = describe_model(model)
        info.repeats = home.repeats
        self.executor = Executor(model, _SimulatedDevice(), self, info, config.max_message_bytes)
        host = Host(join, config, build_policy(config.policy), input_checker(model), model.accepts)
        handlers: Handlers = {EXECUTOR: self._take_job, DRIVER: self._obey}
        self.process = home.dial(self.id, HOST, host, handlers, self._stop_heartbeat)
        self.process.on_crash = self._crash_loop
        if check := home.after_worker_turn:
            self.process.after_turn = lambda: check(self)
        try:
            model.load("sim")
        except (Exception, Crash):
            self.process.later(self._world.now + 0.1, lambda: self.kill("it could not load"))
            return
        slots = count_slots(config, profile.free_bytes, profile.state_bytes)
        ready = cluster.Ready(
            info,
            slots,
            profile.state_bytes,
            profile.free_bytes,
            "sim",
            profile.hardware,
            channel_backend=home.channels.backend,
            handoff_s=profile.handoff_s,
        )
        forms_batch_s = profile.forms_batch_s(ready.model.forms)
        self.emit([(HOST, local.Loaded(ready, profile.batch_s, profile.open_s, forms_batch_s))])

    def kill(self, cause: str = "it was killed") -> None:
        if self.process.alive and self.incarnation:
            parent, exit = (
                self._home.supervisor,
                local.WorkerExited(self.id, self.incarnation, cause),
            )
            parent.later(self._world.now + 0.001, lambda: parent.node.tell(SUPERVISOR, exit))
        self.stop()

    def terminate(self, grace_s: float) -> None:
        """What SIGTERM does."""
        self.emit([(HOST, cluster.Leave(grace_s))])

    def stop(self) -> None:
        for process in self.processes:
            process.alive = False

    @property
    def processes(self) -> list[Process[Any]]:
        return [self.process, self.heartbeat] if self.heartbeat else [self.process]

    @property
    def work(self) -> local.Work | None:
        return self._job.work if isinstance(self._job, local.Run) else None

    @property
    def is_stepping(self) -> bool:
        return isinstance(self._job, local.Run) and self._job.work == "step"

    def session_in_call(self, state: Tree) -> str | None:
        """Whose call the model is in, if it is one session's or `state` says."""
        match self._job:
            case local.Run(_, [task]):
                return task.session
            case local.CopyOut(address) | local.Free(address):
                return self._sessions.get(address)
        held = self.executor.states.items()
        return next((self._sessions[address] for address, each in held if each is state), None)

    def now(self) -> float:
        return self._world.now if self._job_clock is None else self._job_clock

    def emit(self, envelopes: Sequence[Envelope]) -> None:
        self.process.later(self.now(), lambda: self._deliver(envelopes))

    def offload(self, side_thread: SideThread, task: SideTask) -> None:
        """Every state here is small, so the profile says how long it takes to copy or read one."""
        profile, takes_s = self._home.profile, 0.0
        if isinstance(self._job, local.CopyOut):
            takes_s = profile.copy_s
        elif side_thread == "preparations":
            takes_s = self._world.random.uniform(0, _LONGEST_PREPARATION_S)
        elif side_thread == "small states":  # a state arrives through the hub
            included_s = profile.copy_s if profile.handoff_path == "pieces" else 0.0
            takes_s = max(0.0, profile.handoff_s - included_s)
        done_at = max(self.now(), self._threads_free_at.get(side_thread, 0.0)) + takes_s
        self._threads_free_at[side_thread] = done_at
        self.process.later(done_at, lambda: self._run_side_task(task))

    def _run_side_task(self, task: SideTask) -> None:
        try:
            self.emit([result] if (result := task()) else [])
        except Crash:
            self.kill("a side thread crashed")

    def _deliver(self, envelopes: Sequence[Envelope]) -> None:
        for to, message in envelopes:
            self.process.node.tell(to, message, EXECUTOR)

    def _spend(self, duration_s: float) -> None:
        assert self._job_clock is not None
        self._job_clock += duration_s

    def _take_job(self, job: Message) -> None:
        self._jobs.append(job)
        if not self._busy:
            self._run_next_job()

    def _run_next_job(self) -> None:
        self._busy = bool(self._jobs)
        if self._busy:
            self._job, self._job_clock = self._jobs.popleft(), self._world.now
            if isinstance(self._job, local.Run) and self._job.work in ("open", "restore"):
                self._sessions[self._job.tasks[0].address] = self._job.tasks[0].session
            self._home.executing = self
            try:
                self.executor.handle(self._job)
                self.process.later(self._job_clock, self._run_next_job)
            except Crash as crash:
                if not crash.hangs:
                    self.process.later(self._job_clock, lambda: self.kill("the model crashed it"))
            except DeviceFailure:
                self.emit([(HOST, cluster.Failed("start_failed", "its device failed"))])
            self.executor_free_at = self._job_clock
            self._job = self._job_clock = self._home.executing = None

    def _crash_loop(self, crash: Crash) -> None:
        if crash.hangs:
            self.process.alive = False  # but its heartbeat goes on
        else:
            self.kill("the model crashed it")

    def _stop_heartbeat(self) -> None:
        if self.heartbeat:
            self.heartbeat.alive = False

    def _obey(self, message: Message) -> None:
        if isinstance(message, local.Stage):
            stage(message, self)
        elif isinstance(message, local.PrepareCopy):  # the size is the profile's, not the state's
            self.emit([(message.address, local.CopyPrepared())])
        elif isinstance(message, cluster.Failed):
            self.process.later(self._world.now, lambda: self.kill(message.message))
        elif isinstance(message, cluster.ForgetChannel):
            self._home.channels.forgotten.add(message.group)
        elif isinstance(message, local.Left):
            self.left_at = self._world.now
            self.process.node.tell(HUB, cluster.Failed("closed", "it was asked to stop"))
            self.process.later(self._world.now, lambda: self.kill("it has left"))
        elif isinstance(message, cluster.Join) and self._home.heartbeats:
            self._stop_heartbeat()
            echo = Echo(Packet(self._world.new_token(), 1, 0, message))
            self.heartbeat = Process(self._world, f"{self.id}'s heartbeat", echo)
            self.heartbeat.address = self.process.address


@dataclass
class SimulatedChannels:
    """A transfer completes if both ends stay alive and reachable, and else times out.

    As with NCCL, each end starts its part between two jobs of its executor. The restore that
    follows is a job too, and so waits for a call that began during the transfer.
    """

    world: World
    takes_s: float
    timeout_s: float
    backend: str | None = "sim"
    enabled: bool = True  # whether they carry this model's states
    failure_rate: float = 0.0
    offered: dict[str, tuple[SimulatedWorker, list[Any]]] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)  # by either end


class _ChannelEnd:
    def __init__(self, channels: SimulatedChannels, worker: SimulatedWorker) -> None:
        self._channels = channels
        self._worker = worker

    def carries(self, skeleton: str) -> bool:
        return self._channels.enabled

    def send(self, group: str, leaves: list[Any], done: Callable[[str | None], None]) -> None:
        self._channels.offered[group] = (self._worker, leaves)

    def receive(
        self, group: str, sizes: list[int], done: Callable[[list[Any] | str], None]
    ) -> None:
        channels, world, process = self._channels, self._channels.world, self._worker.process
        sender, leaves = channels.offered.pop(group)

        def finish() -> None:
            reachable = not {sender.process.name, process.name} & world.cut
            if (
                sender.process.alive
                and reachable
                and group not in channels.forgotten
                and world.random.random() >= channels.failure_rate
            ):
                # Copied only now, so that a source that moved on too early would show.
                done([np.array(leaf).reshape(-1).view(np.uint8) for leaf in leaves])
            else:
                process.later(world.now + channels.timeout_s, lambda: done("it timed out"))

        process.later(max(world.now, self._worker.executor_free_at) + channels.takes_s, finish)
