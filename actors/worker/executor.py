"""The executor: owns the model and every session's state, and does one job at a time.

It is the one actor that blocks, so it has a thread of its own and speaks through its `Driver`.
"""

import logging
import math
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from itertools import count
from typing import Any, Literal

from tempoact.actors.actor import BATCHER
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import Call
from tempoact.actors.worker.driver import Driver, Envelope
from tempoact.actors.worker.inputs import input_checker
from tempoact.actors.worker.outputs import Output, read_output
from tempoact.actors.worker.transfers import Exporter
from tempoact.errors import Code, Error, describe
from tempoact.kernels.device.backends import Device, DeviceFailure, is_out_of_memory
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state.skeletons import state_bytes, unflatten
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import unpack

_log = logging.getLogger("tempoact.executor")
_GAUGE_INTERVAL_S = 1.0
_MOST_BATCH_KEYS = 4096


class Executor:
    def __init__(self, model: Model, device: Device, driver: Driver, max_output_bytes: int) -> None:
        self.states: dict[str, Tree] = {}
        self.has_served = False
        self._model = model
        self._device = device
        self._driver = driver
        self._max_output_bytes = max_output_bytes
        self._exporter = Exporter(model, device, driver)
        self._check_input = input_checker(model)
        self._commits = type(model).commit is not Model.commit
        self._envelopes: list[Envelope] = []
        self._calls: list[Call] = []
        self._out_of_memory = False
        self._gauges = local.Gauges()
        self._declared_bytes = int(model.state_bytes() or 0)
        self._sizes_bytes: dict[str, int] = {}
        self._states_by_size: Counter[int] = Counter()
        self._largest_bytes = 0
        self._batch_keys: dict[Hashable, str] = {}
        self._numbers = count()
        self._memory_read_at = -math.inf

    def handle(self, job: Message) -> None:
        started_at = self._driver.now()
        self._calls, self._out_of_memory = [], False
        match job:
            case local.Run("step", tasks):
                self._step(tasks)
            case local.Run(work, [task]):
                self._build(work, task)
            case local.CopyOut() if job.address in self.states:
                self._exporter.copy_out(job, self.states[job.address])
                self._measure(job.address)  # it may have grown
            case local.Free():
                self._free(job.address)
        elapsed_s = self._driver.now() - started_at
        self._envelopes.append(
            (BATCHER, local.Finished(self._calls, elapsed_s, self._out_of_memory))
        )
        self._read_gauges()
        self._flush()

    def close(self) -> None:
        for address in list(self.states):
            with suppress(DeviceFailure):
                self._free(address)

    def _build(self, work: local.Work, task: local.Task) -> None:
        try:
            if staged := task.staged:
                state = self._model.restore(
                    unflatten(staged.skeleton, staged.buffers, self._device.name)
                )
            else:
                assert task.value is not None
                state = self._model.open(unpack(task.value), task.seed)
            self.states[task.address] = state
            self._device.wait()
            self._measure(task.address)
            self._envelopes.append((task.address, local.Built(self._batch_key(state))))
            self.has_served = True
        except Exception as error:
            self._device.check_after(error)
            if not isinstance(error, ValueError | Error):
                _log.warning("the model could not %s a session", work, exc_info=error)
            refusal: Code = "bad_input" if work == "open" else "bad_snapshot"
            code = refusal if isinstance(error, ValueError) else "model_error"
            self._break(task, describe(error, code), guilty=True)

    def _step(self, tasks: list[local.Task]) -> None:
        inputs = {}
        # A session whose commit failed may be here again before it has heard so.
        for task in (each for each in tasks if each.address in self.states):
            assert task.value is not None
            try:
                if task.unchecked:
                    self._check_input(task.value)
                inputs[task.address] = unpack(task.value)
            except Error as error:
                self._envelopes.append((task.address, local.StepFailed(*error.args)))
        tasks = [task for task in tasks if task.address in inputs]
        if tasks and not self._try_batch(tasks, list(inputs.values())):
            for task in tasks:  # outside the handler, whose traceback pins the batch's memory
                self._step([task])

    def _try_batch(self, tasks: list[local.Task], inputs: list[Tree]) -> bool:
        """Return whether each session has its outcome, and so needs no retry."""
        started_at = self._driver.now()
        try:
            results = self._call_model(tasks, inputs)
        except Exception as error:
            self._device.check_after(error)
            self._record(tasks, started_at, [0] * len(tasks), "error")
            self._out_of_memory |= is_out_of_memory(error)
            failure = describe(error, "model_error")
            if len(tasks) == 1:
                _log.warning("the model's step failed", exc_info=error)
                self._envelopes.append((tasks[0].address, local.StepFailed(*failure.args)))
            for task in tasks if self._model.steps_in_place else ():
                self._break(task, failure, guilty=False)  # rebuilt, each runs alone at first
            return len(tasks) == 1 or bool(self._model.steps_in_place)
        self._accept(tasks, results, started_at)
        return True

    def _call_model(
        self, tasks: list[local.Task], inputs: list[Tree]
    ) -> list[tuple[Tree, str, Output]]:
        results = list(self._model.step([self.states[task.address] for task in tasks], inputs))
        if len(results) != len(tasks) or not all(
            isinstance(result, (tuple, list)) and len(result) == 2 for result in results
        ):
            raise Error("model_error", "step must return one (state, output) for each session")
        return [
            (state, self._batch_key(state), self._read(output, task))
            for (state, output), task in zip(results, tasks, strict=True)
        ]

    def _read(self, output: Any, task: local.Task) -> Output:
        return read_output(
            output, task.output, self._device, int(self._model.chunk_items), self._max_output_bytes
        )

    def _accept(
        self, tasks: list[local.Task], results: list[tuple[Tree, str, Output]], started_at: float
    ) -> None:
        for task, (state, batch_key, output) in zip(tasks, results, strict=True):
            self.states[task.address] = state
            self._publish(task.address, output, batch_key, started_at, len(tasks))
        try:
            if self._commits:
                if tasks[0].output != "discard":  # a replay has gone well only once it commits
                    self._flush()
                self._model.commit([state for state, _, _ in results])
            self._device.wait()
        except Exception as error:
            self._device.check_after(error)
            _log.warning("the model's commit failed", exc_info=error)
            self._out_of_memory |= is_out_of_memory(error)
            for task in tasks:
                self._break(task, describe(error, "model_error"), guilty=len(tasks) == 1)
        self._record(tasks, started_at, [output.items for _, _, output in results], "ok")

    def _publish(
        self, address: str, output: Output, batch_key: str, started_at: float, batch_size: int
    ) -> None:
        def finish() -> Envelope:
            try:
                data, jpeg = output.finish()
            except Exception as error:  # too late to undo the step
                self._device.check_after(error)
                return address, local.Broken(*describe(error, "model_error").args)
            compute_s = self._driver.now() - started_at
            return address, local.Stepped(
                data, output.items, output.final, batch_key, started_at, compute_s, batch_size, jpeg
            )

        if output.slow:
            self._driver.offload("outputs", finish)
        else:
            self._envelopes.append(finish())

    def _record(
        self,
        tasks: list[local.Task],
        started_at: float,
        items: list[int],
        outcome: Literal["ok", "error"],
    ) -> None:
        mode = self._model.graphs.mode if self._model.graphs else "eager"
        sessions = [task.session for task in tasks]
        self._calls.append(Call(started_at, self._driver.now(), sessions, items, mode, outcome))

    def _batch_key(self, state: Tree) -> str:
        """Equal keys get one name, which can travel in a message."""
        key = self._model.batch_key(state)
        if key not in self._batch_keys:
            if len(self._batch_keys) >= _MOST_BATCH_KEYS:
                self._batch_keys.clear()  # sessions learn the new names as they step
            self._batch_keys[key] = str(next(self._numbers))
        return self._batch_keys[key]

    def _break(self, task: local.Task, error: Error, *, guilty: bool) -> None:
        self._free(task.address)
        self._envelopes.append((task.address, local.Broken(error.code, error.message, guilty)))

    def _free(self, address: str) -> None:
        self._forget_size(address)
        if address in self.states:
            try:
                self._model.close(self.states.pop(address))
                self._device.wait()
            except Exception as error:
                self._device.check_after(error)
                _log.warning("the model could not close a session", exc_info=error)

    def _measure(self, address: str) -> None:
        nbytes = self._declared_bytes or state_bytes(self.states[address])
        self._states_by_size[nbytes] += 1
        self._largest_bytes = max(self._largest_bytes, nbytes)
        self._forget_size(address)
        self._sizes_bytes[address] = nbytes
        self._read_gauges()

    def _forget_size(self, address: str) -> None:
        if (nbytes := self._sizes_bytes.pop(address, None)) is not None:
            self._states_by_size[nbytes] -= 1
            if not self._states_by_size[nbytes]:
                del self._states_by_size[nbytes]
                if nbytes == self._largest_bytes:
                    self._largest_bytes = max(self._states_by_size, default=0)

    def _read_gauges(self) -> None:
        memory_bytes, now = self._gauges.memory_bytes, self._driver.now()
        if now >= self._memory_read_at + _GAUGE_INTERVAL_S:
            memory_bytes, self._memory_read_at = self._device.used_bytes(), now
        fallbacks = self._model.graphs.fallbacks if self._model.graphs else 0
        gauges = local.Gauges(len(self.states), self._largest_bytes, fallbacks, memory_bytes)
        if gauges != self._gauges:
            self._gauges = gauges
            self._envelopes.append((BATCHER, gauges))

    def _flush(self) -> None:
        if self._envelopes:
            envelopes, self._envelopes = self._envelopes, []
            self._driver.emit(envelopes)
