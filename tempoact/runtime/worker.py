"""A worker's driver: a loop for its actors, a thread for its executor, and side threads."""

import logging
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tempoact.actors.actor import DRIVER, EXECUTOR, HOST, HUB, Wake
from tempoact.actors.messages import client, cluster, kinds_in, local
from tempoact.actors.node import Dialler, Handlers, Hubs
from tempoact.actors.worker.driver import Channels, Envelope, SideTask, SideThread
from tempoact.actors.worker.executor import Executor
from tempoact.actors.worker.host import Host
from tempoact.actors.worker.inputs import CheckInput, input_checker
from tempoact.actors.worker.transfers import prepare_copy, stage
from tempoact.config import Config
from tempoact.errors import Error, describe
from tempoact.kernels.device.backends import Device, DeviceFailure, find_device_fault
from tempoact.kernels.model import Model, without_autograd
from tempoact.kernels.state.buffers import BufferPool
from tempoact.runtime.channels import StateChannels, choose_link
from tempoact.runtime.heartbeat import Heartbeat
from tempoact.runtime.importing import build_model, build_policy
from tempoact.runtime.loading import Siblings, bring_up, choose_device, load_profile
from tempoact.transport.curve import Keys
from tempoact.transport.loop import Loop
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.threads import start_thread
from tempoact.transport.wire.codec import LINK_TOKEN_BYTES, Codec, Message

_log = logging.getLogger("tempoact.worker")
_CHANNEL_POLL_S = 0.001
_IDLE_WAIT_S = 1.0  # a signal that comes just before a wait is handled only after it
_LAST_CALL_TIMEOUT_S = 2.0
_TIDY_INTERVAL_S = 0.5

# A pool's threads have one way to make their model.
_SIBLINGS = WeakKeyDictionary[Callable[[], Model], Siblings]()

_Tasks = queue.SimpleQueue[SideTask | None]


@dataclass(frozen=True)
class WorkerSpec:
    """A worker's place in its cluster."""

    id: str
    hub: str
    incarnation: int = 0
    rank: int = 0  # among the workers of its host
    link_host: str | None = None  # None: no tensor channels
    pool: str | None = None
    upgrade: bool = False
    other_hubs: Sequence[str] = ()  # to turn to if that one falls silent

    @property
    def is_thread(self) -> bool:
        return self.hub.startswith("inproc://")


class Worker:
    def __init__(
        self,
        config: Config,
        spec: WorkerSpec,
        context: Context,
        keys: Keys | None = None,
        make_model: Callable[[], Model] | None = None,
    ) -> None:
        self.failure: Error | None = None
        self._config = config
        self._spec = spec
        self._keys = keys
        self._heartbeat: Heartbeat | None = None
        self._make_model = make_model or partial(build_model, config)
        self._check_input: CheckInput = lambda *_: None  # until the model is loaded
        self._accepts: Callable[..., object] = lambda _: False
        self._executor: Executor | None = None
        self._state_channels = StateChannels()
        self.channels: Channels = self._state_channels
        self.buffers = BufferPool()
        # No queue needs a bound of its own: a session has at most a step and a copy under way.
        self._jobs: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._tasks: dict[SideThread, _Tasks] = {
            each: queue.SimpleQueue() for each in get_args(SideThread)
        }
        self._threads: list[threading.Thread] = []
        self._executed = threading.Event()

        join = cluster.Join(
            spec.id, spec.incarnation, os.getpid(), None, spec.pool, spec.upgrade, cluster.RELEASE
        )
        join.is_thread = spec.is_thread
        host = self._host = Host(
            join,
            config,
            build_policy(config.policy),
            lambda *given: self._check_input(*given),
            lambda version: self._accepts(version),
        )
        handlers: Handlers = {EXECUTOR: self._jobs.put, DRIVER: self._obey}
        self._hubs = deque([spec.hub, *spec.other_hubs])  # the first is the one in use
        hubs = Hubs(len(self._hubs), self._dial_next, host.loyalty_s)
        new_token = partial(secrets.token_bytes, LINK_TOKEN_BYTES)
        self._node = Dialler({HOST: host}, HOST, handlers, new_token, hubs)
        socket = self._socket = Socket(context, listens=False)
        socket.connect(spec.hub, keys)
        self._loop = Loop(socket, Codec(kinds_in(client, cluster)), self._node, answers_junk=False)

    def run(self) -> None:
        """Serve until `stop`, or until `failure`, with the executor on a new thread."""
        start_thread("executor", self.execute)
        self.serve()

    def serve(self) -> None:
        """Run the actors. Another thread must call `execute`."""
        try:
            self._loop.run()
            if not self._spec.incarnation:  # no supervisor will tell the hub
                self.emit([(HUB, cluster.Failed("closed", "it was asked to stop"))])
        finally:
            self._loop.close(linger=self.failure is not None or not self._spec.incarnation)
            self._replace_heartbeat(None)
            self._jobs.put(None)
            if self.failure is None:  # a hung call is left behind
                self._executed.wait(_LAST_CALL_TIMEOUT_S)

    def execute(self) -> None:
        self._guard(self._execute)
        self._executed.set()

    def stop(self) -> None:
        self._loop.stop()

    def leave(self, grace_s: float) -> None:
        """Stop once the hub has moved all sessions elsewhere, or else after `grace_s`."""
        with self._loop:
            self._node.tell(HOST, cluster.Leave(grace_s))

    def find_obstacle(self) -> str | None:
        """Why it is not ready for sessions."""
        with self._loop:
            is_cut_off = self._node.silent_s >= self._config.worker_timeout_s
            return self._host.obstacle or ("the hub does not answer" if is_cut_off else None)

    # The executor's driver.

    now = staticmethod(time.monotonic)

    def emit(self, envelopes: Sequence[Envelope]) -> None:
        with self._loop:
            for to, message in envelopes:
                self._node.tell(to, message, EXECUTOR)

    def offload(self, side_thread: SideThread, task: SideTask) -> None:
        self._tasks[side_thread].put(task)

    # Threads.

    def _start_thread(self, name: str, target: Callable[[], None]) -> None:
        self._threads.append(start_thread(name, self._guard, target))

    def _guard(self, target: Callable[[], None]) -> None:
        try:
            target()
        except BaseException as error:  # even a model's sys.exit
            failure = self._explain(error)
            if not isinstance(error, Error):
                _log.error("worker %s failed: %s", self._spec.id, failure, exc_info=error)
            self.emit([(HOST, cluster.Failed(*failure.args))])

    def _explain(self, error: BaseException) -> Error:
        fault = str(error) if isinstance(error, DeviceFailure) else find_device_fault(error)
        if fault is None:
            return describe(error, "start_failed")
        if self._spec.is_thread and not (self._executor and self._executor.has_served):
            text = (
                f"its device has failed for this whole process ({fault:.500}); restart the "
                'program, and set isolation = "process" to have such workers replaced'
            )
            return Error("bad_config", text)
        return Error("start_failed", f"its device failed: {fault:.500}")

    def _run_tasks(self, side_thread: SideThread, device: Device) -> None:
        device.make_current()
        while task := self._next_task(side_thread):
            with without_autograd():
                envelope = task()
            if envelope:
                self.emit([envelope])
            del task, envelope  # they may hold gigabytes

    def _next_task(self, side_thread: SideThread) -> SideTask | None:
        idle_s = _TIDY_INTERVAL_S if side_thread == "large states" else None
        try:
            return self._tasks[side_thread].get(timeout=idle_s)
        except queue.Empty:
            return self.buffers.tidy

    def _execute(self) -> None:
        device = choose_device(self._config, self._spec.rank)
        executor = self._load(device)
        for side_thread in self._tasks:
            self._start_thread(side_thread, partial(self._run_tasks, side_thread, device))
        channels = self._state_channels.tensor_channels
        try:
            while True:
                try:
                    job = self._jobs.get(
                        timeout=_CHANNEL_POLL_S if channels and channels.poll() else _IDLE_WAIT_S
                    )
                except queue.Empty:
                    continue
                if job is None:
                    return
                if not isinstance(job, Wake):
                    with without_autograd():
                        executor.handle(job)
                del job
        finally:
            for tasks in self._tasks.values():
                tasks.put(None)
            for thread in self._threads:
                thread.join()
            if channels:
                channels.close()
            executor.close()

    def _load(self, device: Device) -> Executor:
        config, link_host = self._config, self._spec.link_host
        profile = load_profile(config, device)
        model = self._make_model()
        self._check_input, self._accepts = input_checker(model), model.accepts
        loaded = bring_up(
            model, device, config, profile, _SIBLINGS.setdefault(self._make_model, Siblings())
        )
        if link_host and device.has_channels:
            host, loopback = choose_link(config, link_host)
            backend = self._state_channels.start(
                device.name,
                host,
                config.transfer_timeout_s,
                lambda *key: self.emit([(HUB, cluster.ChannelKey(*key))]),
            )
            loaded.ready = replace(loaded.ready, channel_backend=backend, channel_loopback=loopback)
        info = loaded.ready.model
        executor = self._executor = Executor(model, device, self, info, config.max_message_bytes)
        self.emit([(HOST, loaded)])
        return executor

    def _obey(self, message: Message) -> None:
        channels = self._state_channels.tensor_channels
        match message:
            case local.Stage():
                stage(message, self)
                self._jobs.put(Wake())  # the executor may have a channel to poll now
            case local.PrepareCopy():
                prepare_copy(message, self)
            case cluster.ChannelKey() if channels:
                channels.deliver(message.group, message.key, message.value)
            case cluster.ForgetChannel() if channels:
                channels.forget(message.group)
            case cluster.Join():
                self._replace_heartbeat(message)
            case local.Left(sessions):
                if sessions:
                    _log.warning("its time is up, with %d sessions left to recover", sessions)
                self.stop()
            case cluster.Failed():
                self.failure = self.failure or Error(message.code, message.message)
                self.stop()

    def _dial_next(self) -> None:
        self._replace_heartbeat(None)  # or the hub would take it for alive, and wait for it
        self._hubs.rotate(-1)
        self._socket.reconnect(self._hubs[0])

    def _replace_heartbeat(self, join: cluster.Join | None) -> None:
        if self._heartbeat:
            self._heartbeat.close()
        self._heartbeat = Heartbeat(self._hubs[0], self._keys, join) if join else None
