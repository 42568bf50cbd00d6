"""Plays throwaway sessions on a model's examples, making the calls that an executor would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from tempoact.actors.worker.outputs import read_output, with_record
from tempoact.checks.results import FAILURE, Results, values_in
from tempoact.checks.strangers import Route, find_routes, stretch, vary
from tempoact.errors import Error, describe
from tempoact.kernels.device.backends import Device, available_host_bytes, is_out_of_memory
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model, Tree, check_items, has_records, step_in_form
from tempoact.kernels.state.leaves import copy_to_host, host_buffer
from tempoact.kernels.state.skeletons import flatten, unflatten
from tempoact.transport.wire.payload import Payload, pack, unpack

_ANY_BYTES = 2**63


class NoRoom(Exception):
    """The trial needs a slot or memory that is not there, which is no fault of the model's."""


class CannotMove(Exception):
    """A move would fail, and its session would stay where it is."""


class Stretch(NamedTuple):
    """A stranger that is the example, but for one part."""

    of_init: bool
    change: Callable[[Tree], Tree]


@dataclass(eq=False)
class Session:
    state: Tree
    is_stranger: bool  # it has another seed, init and inputs than the session under trial
    index: int = 0
    has_ended: bool = False
    stretch: Stretch | None = None
    results: Results = field(default_factory=dict)
    records: list[Payload] = field(default_factory=list)
    output: Any = None  # the latest, as the model returned it


class Player:
    def __init__(
        self, model: Model, device: Device, examples: Payload, memory: Memory, forms: int
    ) -> None:
        self._model = model
        self._device = device
        self._memory = memory
        self._forms = forms  # how many of them are tried
        self._open: list[Session] = []
        about = unpack(examples)
        self._init, self._inputs = pack(about["example_init"]), about["example_inputs"]
        # A stranger's inputs are the same examples (0), later ones (1), with other numbers (2),
        # or with other text too (3).
        self._variety = 3
        inits = (pack(vary(about["example_init"], with_text)) for with_text in (False, True))
        self.other_inits = [x for x in inits if x != self._init]  # the last is in use

    def vary_less(self) -> bool:
        """The model may be unable to take what was made up. Return False if nothing is."""
        if self.other_inits and self._variety < 3:
            del self.other_inits[-1]
            return True
        self._variety -= 1
        return self._variety >= 0

    def stretches(self) -> Iterator[Stretch]:
        """Each that changes an example. On a GPU, an index that is too large ends the process."""
        for in_length in (False, True):
            for of_init, value in ((False, self._inputs[0]), (True, unpack(self._init))):
                for route in find_routes(value):
                    change = partial(self._stretch, route, in_length, of_init)
                    if pack(change(value)) != pack(value):
                        yield Stretch(of_init, change)

    @contextmanager
    def playing(self, *, is_stranger: bool = False, may_fail: bool = True) -> Iterator[Session]:
        """Open the session under trial. An error becomes one of its results."""
        session = self.open(is_stranger=is_stranger)
        with self.noting_failure(session.results, lambda: session.index, may_fail=may_fail):
            yield session

    @contextmanager
    def noting_failure(
        self, results: Results, index: Callable[[], int], *, may_fail: bool = True
    ) -> Iterator[None]:
        """Put an error among the results, and close every session afterwards."""
        try:
            yield
        except (NoRoom, CannotMove):
            raise
        except Exception as error:
            self._device.check_after(error)
            if not may_fail:
                raise
            if is_out_of_memory(error):
                raise NoRoom from None
            results[index(), FAILURE] = describe(error, "model_error").message
        finally:
            for each in list(self._open):
                self.close(each)

    def open(self, *, is_stranger: bool = False, keeps_init: bool = False) -> Session:
        inits = self.other_inits if is_stranger and not keeps_init else []
        self._memory.before_call()
        try:
            state = self._model.open(unpack([self._init, *inits][-1]), int(is_stranger))
        except Exception as error:
            self._device.check_after(error)
            if inits:
                inits.pop()
                return self.open(is_stranger=True)
            if self._open:
                raise NoRoom from None
            raise
        self._open.append(Session(state, is_stranger))
        return self._open[-1]

    def open_stretched(self, stretch: Stretch) -> Session:
        init = unpack(self._init)
        self._memory.before_call()
        state = self._model.open(unpack(pack(stretch.change(init))) if stretch.of_init else init, 0)
        self._open.append(Session(state, is_stranger=False, stretch=stretch))
        return self._open[-1]

    def close(self, session: Session) -> None:
        self._open.remove(session)
        try:
            self._model.close(session.state)
        except Exception as error:  # which serving only logs
            self._device.check_after(error)

    def step(self, *sessions: Session) -> bool:
        """Together, if the batcher would let them. Return whether they were."""
        waiting = batch = [each for each in sessions if not each.has_ended]
        while waiting:
            keys = [(self._model.batch_key(x.state), self._form(x)) for x in waiting]
            batch = [each for each, key in zip(waiting, keys, strict=True) if key == keys[0]]
            waiting = [each for each in waiting if each not in batch]
            for session, (state, output) in zip(batch, self.attempt(batch), strict=True):
                self._accept(session, state, output)
            self._model.commit([each.state for each in batch])
            self._device.wait()
        return len(batch) == len(sessions)

    def attempt(self, batch: Sequence[Session], *, with_other_input: bool = False) -> Sequence[Any]:
        """The call alone, which a failure would undo."""
        inputs = [self._input(each, each.is_stranger or with_other_input) for each in batch]
        self._memory.before_call()
        states = [each.state for each in batch]
        results = list(step_in_form(self._model, states, inputs, self._form(batch[0])))
        if len(results) != len(batch) or not all(
            isinstance(result, tuple | list) and len(result) == 2 for result in results
        ):
            raise Error("model_error", "step must return one (state, output) for each session")
        return results

    def copy_out(self, session: Session, change: Callable[[Tree], Tree]) -> Callable[[], Tree]:
        """Return what builds its state again from a copy on the host."""
        with self._moving():
            skeleton, leaves = flatten(change(self._model.export(session.state)))
        self._device.wait()
        if 2 * sum(leaf.nbytes for leaf in leaves) > available_host_bytes():
            raise NoRoom
        buffers = [host_buffer(leaf.nbytes) for leaf in leaves]
        for leaf, buffer in zip(leaves, buffers, strict=True):
            copy_to_host(leaf, buffer)

        def restore() -> Tree:
            with self._moving():
                return self._model.restore(unflatten(skeleton, buffers, self._device.name))

        return restore

    def replace_state(self, session: Session, build: Callable[[], Tree]) -> None:
        """As on another worker, which has nothing of the session, and has had others."""
        parent = replace(session, is_stranger=True, results={}, records=[])
        self._open[self._open.index(session)] = parent
        self.step(parent)  # a fork's parent goes on, which its copy must not notice
        self.close(parent)
        self.step(stranger := self.open(is_stranger=True))
        self.close(stranger)
        self._memory.before_call()
        session.state = build()
        self._open.append(session)

    def redo(self, records: Sequence[Payload]) -> Tree:
        session = self.open()
        for record in records:
            (session.state,) = self._model.redo([session.state], [deepcopy(unpack(record))])
        self._open.remove(session)
        return session.state

    def _stretch(self, route: Route, in_length: bool, of_init: bool, value: Tree) -> Tree:
        with suppress(Exception):  # another example may lack that part
            may_count_up = self._device.name == "cpu"
            changed = stretch(value, route, in_length=in_length, may_count_up=may_count_up)
            if not of_init:
                self._model.check_input(unpack(pack(changed)))
            return changed
        return value

    def _form(self, session: Session) -> int:
        return session.index % self._forms

    def _input(self, session: Session, is_other: bool) -> Tree:
        position = session.index + (is_other and self._variety > 0)
        value = self._inputs[position % len(self._inputs)]
        if session.stretch and not session.stretch.of_init:
            value = session.stretch.change(value)
        for variety in range(self._variety if is_other else 0, 1, -1):
            with suppress(Exception):
                self._model.check_input(varied := unpack(pack(vary(value, variety > 2))))
                return varied
        return unpack(pack(value))

    def _accept(self, session: Session, state: Tree, output: Any) -> None:
        model, form = self._model, self._form(session)
        session.state, session.output = state, output
        read = read_output(output, self._device, 1, _ANY_BYTES)
        check_items(model, output, read.items, form)
        if has_records(model):
            read = with_record(read, model.record(state), self._device, _ANY_BYTES)
        for wait in read.copies:
            wait()
        assert read.data is not None
        values = values_in(unpack(read.data), "output")
        session.results |= {(session.index, path): value for path, value in values}
        session.records += [read.record] if read.record else []
        session.index, session.has_ended = session.index + 1, read.final

    @contextmanager
    def _moving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._device.check_after(error)
            if is_out_of_memory(error):
                raise NoRoom from None
            raise CannotMove(describe(error, "model_error").message) from None
