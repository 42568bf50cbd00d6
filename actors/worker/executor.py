"""The executor: owns the model and every session's state, and does one job at a time.

It is the one actor that blocks, so it has a thread of its own and speaks through its `Driver`.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import count
from typing import Any, Literal

from msgspec.structs import replace

from tempoact.actors.actor import BATCHER
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import Call, ModelInfo
from tempoact.actors.worker.driver import Driver, Envelope
from tempoact.actors.worker.inputs import check_required, input_checker, read_input
from tempoact.actors.worker.outputs import Output, check_encoding, read_output, with_record
from tempoact.actors.worker.sharing import SharingWatch
from tempoact.actors.worker.transfers import Exporter
from tempoact.actors.worker.vectors.rows import Tools
from tempoact.actors.worker.vectors.runner import Vectors
from tempoact.actors.worker.verifier import Notes, Verifier, check_rows
from tempoact.errors import Code, Error, describe
from tempoact.kernels.device.backends import Device, DeviceFailure, is_out_of_memory
from tempoact.kernels.footprint import Footprint
from tempoact.kernels.heavy import HeavyModel
from tempoact.kernels.model import Model, Tree, check_items, has_records, reseeded, step_in_form
from tempoact.kernels.state.skeletons import flatten, read_notes, state_bytes, unflatten
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import unpack

_log = logging.getLogger("tempoact.executor")
_GAUGE_INTERVAL_S = 1.0
_MOST_BATCH_KEYS = 4096


class Executor:
    def __init__(
        self, model: Model, device: Device, driver: Driver, info: ModelInfo, max_output_bytes: int
    ) -> None:
        self.states: dict[str, Tree] = {}
        self.has_served = False
        self._model = model
        self._device = device
        self._driver = driver
        self._max_output_bytes = max_output_bytes
        self._exporter = Exporter(model, device, driver, info.fingerprint)
        footprint = Footprint(model)
        self._verifier = Verifier(model, info, device, footprint)
        self._sharing = SharingWatch(model, footprint, self.states)
        tools = Tools(model, device, self._verifier, self._sharing)
        self.vectors = Vectors(tools, driver, info, max_output_bytes, self._measure)
        self._check_input = input_checker(model)
        self._commits = type(model).commit is not Model.commit
        self._prepares = isinstance(model, HeavyModel)
        self._envelopes: list[Envelope] = []
        self._calls: list[Call] = []
        self._out_of_memory = False
        self._gauges = local.Gauges()
        self._declared_bytes = int(model.state_bytes() or 0)
        self._has_records = has_records(model)
        self._forms = model.forms or ()
        self._form = 0  # of the job at hand
        # No snapshot shows such a state's size, which can grow until it has all its kept records.
        is_unmeasured = model.recovery == "rebuild" and not self._declared_bytes
        self._growing_chunks = sum(model.kept_records or ()) if is_unmeasured else 0
        self._ages: dict[str, int] = {}  # in chunks, of the states that may still grow
        self._batch_keys: dict[Hashable, str] = {}
        self._numbers = count()
        self._memory_read_at = -math.inf

    def handle(self, job: Message) -> None:
        if isinstance(job, local.Slice):
            self._run_slice(job)
            return
        started_at = self._driver.now()
        self._calls, self._out_of_memory = [], False
        put_off, is_partial = [], False
        if self._prepares and isinstance(job, local.Run):
            put_off = [task.address for task in job.tasks if self._start_preparing(job.work, task)]
            job = replace(job, tasks=[task for task in job.tasks if task.address not in put_off])
        match job:
            case local.Run("step", tasks, form):
                self._form = form
                may_differ = self._commits and len(tasks) > 1
                for batch in self._by_batch_key(tasks) if may_differ else [tasks]:
                    self._step(batch)
            case local.Run("redo", tasks, form):
                self._form = form
                self._redo([task for task in tasks if task.address in self.states])
            case local.Run(work, [task]):
                self._build(work, task)
            case local.CopyOut() if job.address in self.states:
                state = self.states[job.address]
                self._exporter.copy_out(job, state, self._verifier.describe(job, state))
            case local.CopyOut() if job.address in self.vectors.held:
                is_partial = self.vectors.copy_out(job)
            case local.Free():
                self._free(job.address)
        elapsed_s = self._driver.now() - started_at
        finished = local.Finished(self._calls, elapsed_s, self._out_of_memory, put_off, is_partial)
        self._envelopes.append((BATCHER, finished))
        self._read_gauges()
        self._flush()

    def close(self) -> None:
        for address in [*self.states, *self.vectors.held]:
            with suppress(DeviceFailure):
                self._free(address)

    def _run_slice(self, job: local.Slice) -> None:
        answers, finished = self.vectors.run(job, is_alone=not self.states)
        self.has_served |= any(isinstance(each, local.Built) for each in answers)
        self._envelopes += [
            *((job.tasks[0].address, each) for each in answers),
            (BATCHER, finished),
        ]
        self._read_gauges()
        self._flush()

    def _start_preparing(self, work: local.Work, task: local.Task) -> bool:
        """Whatever fails here fails again in the call itself, which knows how to report it."""
        assert isinstance(self._model, HeavyModel)
        if task.prepared or work == "restore" or task.value is None:
            return False
        try:
            state = None if work == "open" else self.states[task.address]
            work = "step" if work == "redo" and not self._has_records else work
            value = self._read_input(task) if work == "step" else unpack(task.value)
            preparation = self._model.preparation(work, state, value)
        except Exception:
            return False
        if preparation is None:
            return False

        def prepare() -> Envelope:
            try:
                return BATCHER, local.Prepared(task.address, preparation())
            except Exception as error:
                self._device.check_after(error)
                _log.warning("the model could not prepare a call", exc_info=error)
                return BATCHER, local.Prepared(task.address)

        self._driver.offload("preparations", prepare)
        return True

    def _build(self, work: local.Work, task: local.Task) -> None:
        try:
            check_encoding(task.output)
            notes = Notes()
            if staged := task.staged:
                check_rows(notes := read_notes(staged.skeleton, Notes), task)
                state = self._model.restore(
                    unflatten(staged.skeleton, staged.buffers, self._device.name)
                )
            else:
                assert task.value is not None
                init = unpack(task.value)
                if not task.is_copy:
                    check_required(init, self._model)
                self._sharing.note_open(state := self._model.open(init, task.seed), task.address)
            self.states[task.address] = state
            self._device.wait()
            differs = self._verifier.copy_differs(task, state, notes)
            if task.reseed is not None:
                state = self.states[task.address] = reseeded(self._model, state, task.reseed)
            key, nbytes = self._batch_key(state), self._measure(state, task.staged)
            self._envelopes.append((task.address, local.Built(key, nbytes, differs, notes.reset)))
            self.has_served = True
            if self._growing_chunks:
                self._ages[task.address] = 0
        except Exception as error:
            self._device.check_after(error)
            if not isinstance(error, ValueError | Error):
                _log.warning("the model could not %s a session", work, exc_info=error)
            refusal: Code = "bad_input" if work == "open" else "bad_snapshot"
            code = refusal if isinstance(error, ValueError) else "model_error"
            self._break(task, describe(error, code), guilty=True)

    def _redo(self, tasks: list[local.Task]) -> None:
        try:
            results = list(self._repeat(tasks)) if tasks else []
            if len(results) != len(tasks):
                raise Error("model_error", "redo must return one state for each session")
            states, verdicts = [], []
            for task, (state, output) in zip(tasks, results, strict=True):
                state, differs = self._verifier.settle(task, self._form, state, output)
                self.states[task.address] = state
                states.append(state)
                verdicts.append(differs)
            if states and not self._has_records:
                self._model.commit(states)
            self._device.wait()
            keys = [self._batch_key(state) for state in states]
        except Exception as error:
            self._device.check_after(error)
            _log.warning("the model's redo failed", exc_info=error)
            is_refusal = self._has_records and isinstance(error, ValueError)
            failure = describe(error, "bad_snapshot" if is_refusal else "model_error")
            # After a batch has failed, the hub has each state built again alone.
            failure = failure if len(tasks) == 1 else Error("lost", failure.message)
            for task in tasks:
                self._break(task, failure, guilty=len(tasks) == 1)
        else:
            self._measure_growth(tasks)
            for task, key, differs in zip(tasks, keys, verdicts, strict=True):
                self._envelopes.append((task.address, local.Redone(key, differs)))

    def _repeat(self, tasks: list[local.Task]) -> Sequence[tuple[Tree, Tree]]:
        """By default a record is a step's input, and to redo it is to step again."""
        states = self._states_before(tasks)
        if self._has_records:
            # Copies, since a state may keep a record's arrays and later write to them.
            records = [deepcopy(unpack(task.value)) for task in tasks if task.value]
            return [(state, None) for state in self._model.redo(states, records)]
        inputs = [self._read_input(task) for task in tasks]
        return step_in_form(self._model, states, inputs, self._form)

    def _states_before(self, tasks: list[local.Task]) -> list[Tree]:
        for task in tasks:
            self._verifier.expect(task.address, self.states[task.address])
        return [self.states[task.address] for task in tasks]

    def _by_batch_key(self, tasks: list[local.Task]) -> Iterable[list[local.Task]]:
        """A chunk leaves before `commit`, so its session may know a key that has since changed."""
        batches = defaultdict[Hashable, list[local.Task]](list)
        for task in tasks:
            try:
                batches[self._model.batch_key(self.states[task.address])].append(task)
            except Exception as error:  # which its own call will meet again
                self._device.check_after(error)
                batches[object()].append(task)
        return batches.values()

    def _step(self, tasks: list[local.Task]) -> None:
        batch, inputs = [], []
        for task in tasks:
            try:
                # A session whose commit failed may be here again before it has heard so.
                if task.address in self.states:
                    inputs.append(self._read_input(task))
                    batch.append(task)
            except Error as error:
                self._envelopes.append((task.address, local.StepFailed(*error.args)))
        if batch and not self._try_batch(batch, inputs):
            for task in batch:  # outside the handler, whose traceback pins the batch's memory
                self._step([task])

    def _read_input(self, task: local.Task) -> Tree:
        assert task.value is not None
        if task.unchecked:
            self._check_input(task.value, task.events)
        return read_input(task.value, task.events)

    def _try_batch(self, tasks: list[local.Task], inputs: list[Tree]) -> bool:
        """Return whether each session has its outcome, and so needs no retry."""
        started_at = self._driver.now()
        try:
            results = self._call_model(tasks, inputs)
        except Exception as error:
            self._device.check_after(error)
            self._note_call(tasks, started_at, [0] * len(tasks), "error")
            self._out_of_memory |= is_out_of_memory(error)
            failure = describe(error, "model_error")
            spoilt = self._verifier.are_spoilt({x.address: self.states[x.address] for x in tasks})
            if len(tasks) == 1:
                _log.warning("the model's step failed", exc_info=error)
                self._envelopes.append(
                    (tasks[0].address, local.StepFailed(failure.code, failure.message, spoilt))
                )
            for task in tasks if spoilt else ():
                self._break(task, failure, guilty=False)  # rebuilt, each runs alone at first
            return len(tasks) == 1 or spoilt
        self._accept(tasks, results, started_at)
        return True

    def _call_model(
        self, tasks: list[local.Task], inputs: list[Tree]
    ) -> list[tuple[Tree, str, Output]]:
        results = list(step_in_form(self._model, self._states_before(tasks), inputs, self._form))
        self._sharing.check()
        if len(results) != len(tasks) or not all(
            isinstance(result, (tuple, list)) and len(result) == 2 for result in results
        ):
            raise Error("model_error", "step must return one (state, output) for each session")
        return [
            (state, self._batch_key(state), self._read(state, output)) for state, output in results
        ]

    def _read(self, state: Tree, output: Any) -> Output:
        max_bytes = self._max_output_bytes
        items = self._forms[self._form].items if self._form else int(self._model.chunk_items)
        read = read_output(output, self._device, items, max_bytes)
        check_items(self._model, output, read.items, self._form)
        if self._has_records:
            return with_record(read, self._model.record(state), self._device, max_bytes)
        return read

    def _accept(
        self, tasks: list[local.Task], results: list[tuple[Tree, str, Output]], started_at: float
    ) -> None:
        for task, (state, batch_key, output) in zip(tasks, results, strict=True):
            if output.withheld:
                self._envelopes.append((task.address, local.StepFailed(*output.withheld.args)))
                continue
            self.states[task.address] = state
            self._publish(task, output, batch_key, started_at, len(tasks))
        try:
            if self._commits:
                self._flush()
                self._model.commit([state for state, _, _ in results])
            self._device.wait()
        except Exception as error:
            self._device.check_after(error)
            _log.warning("the model's commit failed", exc_info=error)
            self._out_of_memory |= is_out_of_memory(error)
            for task in tasks:
                self._break(task, describe(error, "model_error"), guilty=len(tasks) == 1)
        self._note_call(tasks, started_at, [output.items for _, _, output in results], "ok")
        if self._ages:
            self._measure_growth(tasks)

    def _publish(
        self, task: local.Task, output: Output, batch_key: str, started_at: float, batch_size: int
    ) -> None:
        form, published_at = self._form, self._driver.now()
        evidence = self._verifier.observe(task, form, self.states[task.address], output.data)

        def finish() -> Envelope:
            stepped = local.Stepped(
                output.data, output.items, output.final, batch_key, started_at, 0, batch_size
            )
            if task.compress:
                stepped.encoder_wait_s = self._driver.now() - published_at
            try:
                for wait in output.copies:
                    wait()
                stepped.evidence = self._verifier.seal(evidence, output.data)
                if task.compress:
                    copied_at = self._driver.now()
                    task.compress(stepped)
                    stepped.encode_s = self._driver.now() - copied_at
            except Exception as error:  # too late to undo the step
                self._device.check_after(error)
                return task.address, local.Broken(*describe(error, "model_error").args)
            stepped.record, stepped.form, stepped.paused = output.record, form, output.paused
            stepped.compute_s = self._driver.now() - started_at
            return task.address, stepped

        if output.copies or task.compress:
            self._driver.offload("outputs", finish)
        else:
            self._envelopes.append(finish())

    def _note_call(
        self,
        tasks: list[local.Task],
        started_at: float,
        items: list[int],
        outcome: Literal["ok", "error"],
    ) -> None:
        mode = self._model.graphs.mode if self._model.graphs else "eager"
        sessions = [task.session for task in tasks]
        reduced = bool(self._form) and self._forms[self._form].effort < self._forms[0].effort
        ended_at = self._driver.now()
        self._calls.append(Call(started_at, ended_at, sessions, items, mode, outcome, reduced))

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
        self._ages.pop(address, None)
        self._verifier.forget(address)
        self.vectors.free(address)
        self._sharing.forget(address)
        if address in self.states:
            try:
                self._model.close(self.states.pop(address))
                self._device.wait()
            except Exception as error:
                self._device.check_after(error)
                _log.warning("the model could not close a session", exc_info=error)

    def _measure(self, state: Tree, staged: local.Staged | None = None) -> int:
        """A state that hides its arrays in objects, or is only a handle, shows them in `export`."""
        if self._declared_bytes:
            return self._declared_bytes
        if staged:
            return max(sum(map(len, staged.buffers)), state_bytes(state))
        with suppress(Error):
            if isinstance(state, dict | list | tuple) and (leaves := flatten(state)[1]):
                return sum(leaf.nbytes for leaf in leaves)
        try:
            return state_bytes(self._model.export(state))
        except Exception as error:  # which costs it only its saves and moves
            self._device.check_after(error)
            return state_bytes(state)

    def _measure_growth(self, tasks: list[local.Task]) -> None:
        """Only as an age doubles, and at the last, since an export may be slow."""
        for address in [task.address for task in tasks if task.address in self._ages]:
            age = self._ages.pop(address) + 1
            if age < self._growing_chunks:
                self._ages[address] = age
            if age.bit_count() == 1 or age == self._growing_chunks:
                measured = local.Measured(self._measure(self.states[address], None))
                self._envelopes.append((address, measured))

    def _read_gauges(self) -> None:
        memory_bytes, now = self._gauges.memory_bytes, self._driver.now()
        if now >= self._memory_read_at + _GAUGE_INTERVAL_S:
            memory_bytes, self._memory_read_at = self._device.used_bytes(), now
        fallbacks = self._model.graphs.fallbacks if self._model.graphs else 0
        gauges = local.Gauges(len(self.states) + self.vectors.rows, fallbacks, memory_bytes)
        if gauges != self._gauges:
            self._gauges = gauges
            self._envelopes.append((BATCHER, gauges))

    def _flush(self) -> None:
        if self._envelopes:
            envelopes, self._envelopes = self._envelopes, []
            self._driver.emit(envelopes)
