"""A simulated worker: the real host and executor, with a driver on the virtual clock."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tempoact.actors.actor import (
    DRIVER,
    EXECUTOR,
    HOST,
    HUB,
    SUPERVISOR,
)
from tempoact.actors.messages import cluster, local
from tempoact.actors.node import Handlers
from tempoact.actors.worker.driver import Channels, Envelope, SideTask, SideThread
from tempoact.actors.worker.executor import Executor
from tempoact.actors.worker.host import Host
from tempoact.actors.worker.inputs import input_checker
from tempoact.actors.worker.transfers import stage
from tempoact.kernels.device.backends import Device, DeviceFailure
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.buffers import BufferPool
from tempoact.runtime.describing import describe_model
from tempoact.runtime.importing import build_policy
from tempoact.runtime.loading import count_slots
from tempoact.sim.channels import ChannelEnd
from tempoact.sim.world import Crash, Echo, Process
from tempoact.transport.wire.codec import Message, Packet

if TYPE_CHECKING:
    from tempoact.sim.cluster import Cluster

_LONGEST_PREPARATION_S = 0.2

Spend = Callable[[float], None]  # how a simulated model takes time
MakeModel = Callable[[Spend], Model]


class _SimulatedDevice(Device):
    def used_bytes(self) -> int:
        return 0


class SimulatedWorker:
    """Its executor runs each job at once, on a private clock that the model moves forward."""

    def __init__(self, home: "Cluster", join: cluster.Join, make_model: MakeModel) -> None:
        config, profile = home.config.pools()[join.pool or "default"], home.profile
        self.id = join.worker
        self.incarnation = join.incarnation
        self.channels: Channels = ChannelEnd(home.channels, self)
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

    @property
    def sessions_in_call(self) -> list[str]:
        match self._job:
            case local.Run(_, tasks):
                return [task.session for task in tasks]
            case local.CopyOut(address) | local.Free(address) if address in self._sessions:
                return [self._sessions[address]]
        return []

    def session_in_call(self, state: Tree) -> str | None:
        """Whose call the model is in, if it is one session's or `state` says."""
        if len(sessions := self.sessions_in_call) == 1:
            return sessions[0]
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
