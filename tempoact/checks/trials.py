"""The trials. Each plays one session twice, with one thing changed, and compares its outputs.

A difference counts only if it comes back every time, with the model's own data put back before each
play and its generators before each call. So a random model is tried like any other, and chance is
never taken for a fault that would have it refused.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tempoact.checks.copies import (
    Comparer,
    Copy,
    Picture,
    changed_fields,
    find_memos,
    possible_handles,
)
from tempoact.checks.declarations import find_bad_declarations
from tempoact.checks.player import CannotMove, NoRoom, Player, Session, Stretch
from tempoact.checks.results import FAILURE, Key, Results, beyond, find_errors, signature
from tempoact.checks.states import (
    describe_state,
    describe_ties,
    find_shared,
    read_generators,
    taken_apart,
)
from tempoact.errors import describe
from tempoact.kernels.contents import Contents, is_array
from tempoact.kernels.device.backends import Device
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import ItemAxisError, Model, Tree, explain_items, has_records
from tempoact.kernels.state.fields import WHOLE_STATE
from tempoact.kernels.state.skeletons import state_bytes
from tempoact.kernels.state.ties import SHARED_FROM_OPEN
from tempoact.transport.wire.payload import Payload

_STRETCHED_CHUNKS, _START_CHUNKS, _ALL_CHUNKS = 2, 3, 16
_START_STRETCHES, _ALL_STRETCHES = 8, 32
_CONFIRMATIONS, _CONFIRMATIONS_AGAINST_CHANCE = 6, 20
# The paths under which a play notes what makes its outputs no match for another's from there on.
_DRAWS, _APART = "how far the generators went", "that its batch was split"
_MADE_UP = " for made-up values"  # ends the paths of the stranger's own results
# Relative errors. A batch changes the order of sums, and 16 bits leave about two digits.
_ROUNDING, _BATCH_ROUNDING, _COARSE_ROUNDING = 1e-5, 1e-4, 5e-2
_NARROW = re.compile("float16|float8|qu?int8")

_RANDOM = (
    "it is random from outside its state, so the same seed and inputs do not repeat: it draws on "
    "{}. Derive random numbers from a seed and a count in the state, or add `record` and `redo`"
)
_UNKNOWN_CHANCE = "a clock, an unseeded generator or data that an earlier session has left"
_KEPT = (
    "{} once other sessions have run, because they share {}. Keep all of a session's data in the "
    "state that `open` and `step` return, and none on `self`"
)
_RESEEDED = (
    "`open` seeds {}, which every session then draws on, so each new session changes the others. "
    "Derive random numbers from a seed and a count in the state"
)
_BY_ROW = (
    "Compute each row by itself, with no statistics or random numbers of the whole batch, or keep "
    "such sessions apart with `batch_key` or the config's max_batch = 1"
)
_MIXED = "{} when the other sessions in its batch change. " + _BY_ROW
_BY_SIZE = "{} in a batch than alone, by more than rounding. " + _BY_ROW
_LOSSY_MOVE = (
    "{} after a move, so `export` and `restore` lose something. Have them carry all that a later "
    "step reads, in its own type, and not a view of it or a handle to data that the model keeps"
)
_TIED = (
    "{}, and its results depend on that. A move splits them as soon as `export` or `restore` "
    "copies either: keep only the whole in the state, and take the view in `step`"
)
_LOSSY_REDO = (
    "{} after a redo, so `record` and `redo` lose something. Have `redo` make every change to the "
    "state that `step` and `commit` make"
)
_STAYS_LOST = (
    "{} is not the same after a {}, so {} lose it, though no output has shown that yet. Have them "
    "carry it in its own type, or drop it from the state. Until then, clients are told of a reset"
)
_COPIERS = {"move": "`export` and `restore`", "redo": "`record` and `redo`"}
_IN_PLACE = (
    "steps_in_place is False, but a step that is tried again gives another result. Set it to True, "
    "or have `step` return a new state"
)

_Play = Callable[[], Results]
_Opener = Callable[[], Session]


class Finding(NamedTuple):
    text: str
    is_unsafe: bool = False  # no worker serves such a model


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    repeats: bool | None = None
    spared: list[str] = field(default_factory=list)  # what a copy may renew, such as a cache
    steps_in_place: bool | None = None  # None if the trials showed neither
    shapes: dict[str, str] = field(default_factory=dict)  # of the first example and its output
    output_bytes: int = 0


def try_model(
    model: Model, device: Device, examples: Payload, *, slots: int, max_batch: int, thorough: bool
) -> Verdict:
    """`thorough` plays longer and in every form, and adds what no guarantee rests on."""
    verdict = Verdict([Finding(text) for text in find_bad_declarations(model, examples)])
    if model.example_inputs:
        _Trials(model, device, examples, verdict, slots, max_batch, thorough).run()
    elif thorough:
        text = (
            "it has no example_inputs, so nothing could be tried. Give it a list of typical inputs"
        )
        verdict.findings.append(Finding(text))
    return verdict


class _Trials:
    def __init__(
        self,
        model: Model,
        device: Device,
        examples: Payload,
        verdict: Verdict,
        slots: int,
        max_batch: int,
        thorough: bool,
    ) -> None:
        self._model, self._device = model, device
        self._slots, self._max_batch, self._thorough = slots, max_batch, thorough
        self._chunks = _ALL_CHUNKS if thorough else _START_CHUNKS
        self._memory = Memory(model)
        forms = len(model.forms or ()) if thorough else 1
        self._player = Player(model, device, examples, self._memory, forms or 1)
        self._verdict = verdict
        self._usual: Results = {}  # of the session alone
        self._unsteady: set[Key] = set()  # which differ however the trial is held
        self._generators: list[str] = []
        self._changed: list[str] = []
        self._before_holding: Memory | None = None
        self._is_random = False
        self._has_slots = type(model).close is not Model.close  # whose numbers always differ
        self._pictures: dict[int, Picture] = {}  # of the session alone, by the chunks it has made
        self._copies: dict[tuple[str, int], Copy] = {}  # by the kind and the moment of each
        self._failure: str | None = None
        self._is_coarse = device.name != "cpu" or _has_narrow_floats(model)
        self._comparer = Comparer(model, self._is_coarse)

    def run(self) -> None:
        trials = [self._try_sharing, self._try_company, self._try_batches, self._try_moves]
        try:
            with suppress(NoRoom):
                self._try_seeding()
            self._try_repeating()
            for trial in (
                *trials,
                self._try_records,
                self._try_retries,
                self._try_longer,
                self._try_late_losses,
                self._try_first_session,
            ):
                if not self._is_refused():
                    with suppress(NoRoom):
                        trial()
            self._report_chance()
        except Exception as error:
            self._device.check_after(error)
            text, is_unsafe = (
                describe(error, "model_error").message,
                isinstance(error, ItemAxisError),
            )
            self._report(
                text if is_unsafe else f"it could not be tried on its examples: {text}",
                is_unsafe=is_unsafe,
            )
            self._verdict.repeats = self._verdict.repeats and None  # its sessions may yet mix
        finally:
            if self._before_holding:
                self._before_holding.rewind_data()

    # The trials.

    def _try_seeding(self) -> None:
        """Before any generator is held, which would hide this."""

        def play(with_stranger: bool) -> tuple[dict[str, int], dict[str, int]]:
            with self._player.playing() as session:
                if with_stranger:
                    self._player.open(is_stranger=True)
                before = read_generators(self._model)
                for _ in range(_START_CHUNKS if before else 0):
                    self._player.step(session)
                return before, before and read_generators(self._model)
            return {}, {}

        self._need_slots(2)
        if not (first := play(False)[1]):
            return
        again, (before, after) = play(False)[1], play(True)
        for path in first.keys() & after.keys():
            is_seeded, is_drawn_on = first[path] == again.get(path), after[path] != before.get(path)
            if is_seeded and is_drawn_on and after[path] != first[path]:
                self._report(_RESEEDED.format(path), is_unsafe=True)
                return

    def _try_repeating(self) -> None:
        states: list[dict[str, str]] = []
        self._usual, again = (self._alone(states) for _ in range(2))
        errors = find_errors(self._usual, again)
        self._verdict.repeats = not errors and states[0] == states[1]
        if not self._verdict.repeats:
            self._hold()
        # A GPU's sums may come in any order.
        self._is_random = bool(beyond(errors, _COARSE_ROUNDING * (self._device.name != "cpu")))
        self._is_random |= states[0] != states[1] and bool(self._generators)

    def _try_sharing(self) -> None:
        self._need_slots(2)
        with self._player.playing() as session:
            states = session.state, self._player.open().state
            if path := find_shared(self._model, states, lambda: self._player.step(session)):
                self._report(SHARED_FROM_OPEN.format(path), is_unsafe=True)

    def _try_company(self) -> None:
        if not (change := self._change_by(self._in_company)):
            return
        if not self._change_by(self._in_company, (self._second, self._play(self._second))):
            self._verdict.repeats, self._is_random = False, True  # it only numbers its sessions
        else:
            kept = ", ".join(self._changed[:4]) or "something outside the state"
            self._report(_KEPT.format(change, kept), is_unsafe=True)

    def _try_batches(self) -> None:
        self._need_slots(2 if self._max_batch > 1 else math.inf)
        with_twin = partial(self._in_batch, self._player.open)
        beside_twin = self._play(with_twin)
        # Another age or init may give it another batch key, so the first stranger has neither.
        stranger = partial(self._player.open, is_stranger=True, keeps_init=True)
        strangers = [(stranger, 0), (stranger, 1)]
        if self._player.other_inits:
            strangers.append((partial(self._player.open, is_stranger=True), 0))
        for other, ahead in strangers:
            if self._mixes(other, ahead, beside_twin):
                return
        most = _ALL_STRETCHES if self._thorough else _START_STRETCHES
        for stretch in islice(self._player.stretches(), most):
            other = partial(self._player.open_stretched, stretch)
            if self._mixes(other, 0, beside_twin, stretch):
                return
        is_wanted = self._thorough and not self._generators
        if is_wanted and (change := self._change_by(with_twin, in_batch=True)):
            self._report(_BY_SIZE.format(change))

    def _mixes(
        self, other: _Opener, ahead: int, beside_twin: Results, stretch: Stretch | None = None
    ) -> bool:
        """Beside a twin, each has a batch of the same size, and so the same rounding.

        The stranger's results count too, since an example of zeros may hide what a batch does.
        """
        chunks = _STRETCHED_CHUNKS if stretch else self._chunks
        example = self._player.open
        mixed = partial(self._in_batch, other, example, chunks, ahead, with_other=not ahead)

        def among_twins(known: Results | None = None) -> Results:
            own = self._in_batch(example, chunks=chunks) if known is None else known
            theirs = {} if ahead else self._in_batch(other, other, chunks, with_other=True)
            ends = {(index, _APART): True for index, path in theirs if path == FAILURE}
            theirs = ends | {key: x for key, x in theirs.items() if key[1].endswith(_MADE_UP)}
            return {key: x for key, x in own.items() if key[0] < chunks} | theirs

        # The model need not take a stretched value, nor put it in a batch with the example.
        first = self._play(mixed, may_vary_less=not stretch)
        if stretch and _has_failed(first):
            return False
        usual = among_twins, self._play(partial(among_twins, beside_twin))
        if change := self._change_by(mixed, usual, played=first, in_batch=True):
            # A batch that fails is tried again one session at a time.
            self._report(_MIXED.format(change), is_unsafe=not self._failure)
        return bool(change)

    def _try_moves(self) -> None:
        ties: list[str] = []

        def note_ties(exported: Tree) -> Tree:
            ties.extend(describe_ties(exported))
            return exported

        try:
            for index in self._moments():
                if change := self._change_by(partial(self._moved, index, note_ties)):
                    self._report(_LOSSY_MOVE.format(change), is_unsafe=True)
                    return
            copies = dict(self._copies)
            if self._thorough and ties and self._change_by(partial(self._moved, 1, taken_apart)):
                self._report(_TIED.format(ties[0]))
            self._copies = copies  # no real move takes it apart
        except CannotMove as error:
            self._report(f"its sessions cannot be saved, forked, moved or snapshotted: {error}")

    def _try_records(self) -> None:
        is_exact = self._model.recovery != "rebuild"  # a rebuild's client is told
        if has_records(self._model) and (is_exact or self._thorough):
            for index in filter(None, self._moments()):
                if change := self._change_by(partial(self._redone, index)):
                    self._report(_LOSSY_REDO.format(change), is_unsafe=is_exact)
                    return

    def _try_retries(self) -> None:
        if not (declared := self._model.steps_in_place):
            changes: list[bool] = []
            is_spoilt = bool(self._change_by(partial(self._retried, changes)))
            is_spoilt |= any(changes) and not (self._unsteady and declared is False)
            self._verdict.steps_in_place = is_spoilt or (None if self._unsteady else False)
            if is_spoilt and declared is False:
                self._report(_IN_PLACE)

    def _try_longer(self) -> None:
        """What a copy lacks may be a cache, or may show only later."""
        if self._renewed() and not (self._has_slots or self._thorough):
            self._chunks = _ALL_CHUNKS
            self._usual = self._play(self._alone)
            self._try_moves()
            self._try_records()

    def _try_late_losses(self) -> None:
        """A cache fills again. What stays different, as a count of steps does, may yet matter."""
        lost = {
            path: kind
            for (kind, _), copy in self._copies.items()
            for path in self._comparer.find_lasting(copy, self._pictures)
        }
        handles = self._find_handles() if self._has_slots else set()
        unsteady = self._find_unsteady() & lost.keys() if lost.keys() - handles else set()
        renewed = self._renewed() - handles
        # Beside outputs that never repeat, such a field may be the very cause of them.
        spared = (renewed - lost.keys()) | handles | (set() if self._unsteady else unsteady)
        memos = {x for copy in self._copies.values() for x in find_memos(copy, self._pictures)}
        named = sorted(lost.keys() - handles - unsteady - memos)
        for kind, path in {lost[x]: x for x in named}.items():
            self._report(_STAYS_LOST.format(path, kind, _COPIERS[kind]))
        # What such a state has besides its handles is only a note of what they hold.
        is_note = self._has_slots and renewed and renewed <= spared
        self._verdict.spared = [WHOLE_STATE] if is_note else sorted(spared)

    def _renewed(self) -> set[str]:
        return {path for each in self._copies.values() for path in each.changed | each.split}

    def _find_handles(self) -> set[str]:
        """They differ between twins. With no room for a twin, any whole number may be one."""
        last = self._pictures[max(self._pictures)]
        with suppress(NoRoom), self._player.playing() as session:
            self._need_slots(2)
            self._player.step(session, twin := self._player.open())
            own, other = (self._comparer.picture(each.state) for each in (session, twin))
            return possible_handles(own, changed_fields(own, other))
        return possible_handles(last, last)

    def _find_unsteady(self) -> set[str]:
        """Such as a time or an id, which no other session has either."""
        usual = self._pictures[max(self._pictures)]
        pictures: dict[int, Picture] = {}
        self._play(partial(self._in_company, pictures))
        return self._comparer.beyond_rounding(usual, pictures[max(pictures)]) if pictures else set()

    def _try_first_session(self) -> None:
        """A model may keep something of the first session that it ever has, and nothing after."""
        if self._thorough and not self._before_holding and self._memory.changed_data():
            self._hold()
            self._try_company()

    def _read_first(self, output: dict[str, Any]) -> None:
        """An output's first axis is left out of its shape, since the number of items may vary."""
        shapes = signature(self._model.example_inputs[0], "input")
        self._verdict.shapes = shapes | signature(output, "an item of output", from_axis=1)
        self._verdict.output_bytes = state_bytes(dict(output))
        for name, value in output.items() if self._thorough else ():
            shape, most = list(getattr(value, "shape", ())), self._model.chunk_items
            if shape and shape[0] > most + getattr(self._model, "opening_items", 0):
                self._report(explain_items(name, shape, most))
            elif len(shape) == 3 and shape[-1] == 3 and "uint8" in str(value.dtype):
                text = (
                    f"output[{name!r}] looks like one picture, whose rows would be played as items"
                )
                self._report(f"{text}. Add the item axis, as in array[None]")

    def _report_chance(self) -> None:
        is_explained = self._is_refused() and not self._generators
        if self._is_random and not (is_explained or has_records(self._model)):
            self._report(_RANDOM.format(" and ".join(self._generators) or _UNKNOWN_CHANCE))

    # The plays.

    def _alone(self, states: list[dict[str, str]] | None = None) -> Results:
        with self._player.playing(may_fail=states is None) as session:
            self._player.step(session)
            if not self._verdict.shapes:
                self._read_first(session.output)
            self._pictures = {1: self._comparer.picture(session.state)}
            self._watch(session, self._pictures, [each + 1 for each in self._moments()])
            if states is not None:
                states.append(describe_state(self._model, session.state, exported_only=True))
        return session.results

    def _stranger_alone(self) -> Results:
        with self._player.playing(is_stranger=True) as stranger:
            self._player.step(stranger)
        return stranger.results

    def _second(self) -> Results:
        self._player.close(self._player.open())
        return self._alone()

    def _in_company(self, pictures: dict[int, Picture] | None = None) -> Results:
        """After another session, and then between the steps of one that opens later."""
        self._play(self._stranger_alone)
        with self._player.playing() as session:
            self._player.step(session)
            with suppress(NoRoom):
                self._need_slots(2)
                stranger = self._player.open(is_stranger=True)
                for _ in range(1, self._chunks):
                    self._player.step(stranger)
                    self._player.step(session)
            self._watch(session, {} if pictures is None else pictures, [])
        return session.results

    def _in_batch(
        self,
        open_other: _Opener,
        open_first: _Opener | None = None,
        chunks: int | None = None,
        ahead: int = 0,
        *,
        with_other: bool = False,
    ) -> Results:
        pair, notes = list[Session](), dict[Key, Any]()
        with self._player.noting_failure(notes, lambda: pair[0].index if pair else 0):
            pair = [(open_first or self._player.open)(), open_other()]
            for _ in range(ahead * max(1, len(self._model.forms or ()) * self._thorough)):
                self._player.step(pair[1])
            for index in range(chunks or self._chunks):
                if not self._player.step(*(pair if index % 2 else pair[::-1])):
                    notes[index, _APART] = True
                if draws := self._memory.describe_chance():
                    notes[index, _DRAWS] = draws
        own, other = [each.results for each in pair] or [{}, {}]
        theirs = {(index, path + _MADE_UP): x for (index, path), x in (other | notes).items()}
        theirs = {key: x for key, x in theirs.items() if not key[1].startswith(FAILURE)}
        return own | notes | (theirs if with_other else {})

    def _moved(self, index: int, change: Callable[[Tree], Tree]) -> Results:
        return self._copied("move", index, lambda session: self._player.copy_out(session, change))

    def _redone(self, index: int) -> Results:
        return self._copied("redo", index, lambda x: partial(self._player.redo, x.records))

    def _copied(
        self, kind: str, index: int, prepare: Callable[[Session], Callable[[], Tree]]
    ) -> Results:
        with self._player.playing() as session:
            self._finish(session, index)
            build, noted = prepare(session), self._comparer.note(session.state)
            self._player.replace_state(session, build)
            copy = self._comparer.compare(noted, session.state)
            if kind == "move" or self._model.recovery != "rebuild":  # whose client is told
                self._copies[kind, index] = copy
            self._watch(session, copy.later, [index + 1])
        return session.results

    def _retried(self, changes: list[bool]) -> Results:
        """Each step follows attempts that were thrown away, as if they had failed."""
        with self._player.playing() as session:
            while session.index < self._chunks * 2 // 3 and not session.has_ended:
                self._player.attempt([session], with_other_input=True)
                states = []
                for _ in range(2):
                    self._player.attempt([session])
                    states.append(describe_state(self._model, session.state))
                changes.append(states[0] != states[1])
                self._player.step(session)
            self._finish(session)
        return session.results

    def _finish(self, session: Session, index: int | None = None) -> None:
        for _ in range(session.index, self._chunks if index is None else index):
            self._player.step(session)

    def _watch(self, session: Session, pictures: dict[int, Picture], moments: list[int]) -> None:
        """Finish it, and picture its state at those moments and at the end."""
        for index in sorted({*moments, self._chunks}):
            self._finish(session, index)
            pictures[index] = self._comparer.picture(session.state)

    def _moments(self) -> Iterator[int]:
        yield from (1, 0, self._chunks // 2) if self._chunks == _ALL_CHUNKS else (1,)

    # Judging.

    def _play(self, play: _Play, *, may_vary_less: bool = True) -> Results:
        """A stranger's made-up input may be one that the model cannot take."""
        while True:
            if self._before_holding:
                self._memory.rewind_data()
            results = play()
            if not (may_vary_less and _has_failed(results) and self._player.vary_less()):
                return results

    def _change_by(
        self,
        changed: _Play,
        usual: tuple[_Play, Results] | None = None,
        *,
        played: Results | None = None,
        in_batch: bool = False,
    ) -> str | None:
        """How a play differs from the usual one, if it does so every time."""
        tolerance = self._tolerance(_BATCH_ROUNDING if in_batch else _ROUNDING)

        def judge(first: Results, second: Results) -> Key | None:
            errors = find_errors(first, second, self._unsteady)
            ends = (index for index, path in errors if path.startswith((_DRAWS, _APART)))
            end = min(ends, default=math.inf)
            errors = {key: errors[key] for key in errors if key[0] < end}
            if in_batch and self._is_coarse:  # such rounding can change a token
                errors |= {
                    x: tolerance for x in errors if errors[x] == math.inf and x[1] != FAILURE
                }
            return beyond(errors, tolerance)

        usual = usual or (self._alone, self._usual)
        if not judge(usual[1], self._play(changed) if played is None else played):
            return None
        self._hold()
        plays = usual[0], changed
        first = list(map(self._play, plays))
        for done in range(_CONFIRMATIONS_AGAINST_CHANCE):
            if (self._unsteady or done < _CONFIRMATIONS) and judge(*first):
                for results, play in zip(first, plays, strict=True):
                    self._note_unsteady(results, self._play(play))
        if (key := judge(*first)) is None:  # so it was chance, as when `open` seeds a generator
            self._verdict.repeats, self._is_random = False, True
            return None
        index, path = key
        self._failure = first[1].get(key) if path == FAILURE else None
        what = f"fails ({self._failure})" if self._failure else f"gets another {path}"
        return f"a session {what} at chunk {index}"

    def _hold(self) -> None:
        self._changed = list(dict.fromkeys(self._changed + self._memory.changed_data()))
        generators = self._memory.hold()
        if not self._before_holding or generators != self._generators:
            self._before_holding = self._before_holding or Memory(self._model)
            self._generators, self._usual = generators, self._play(self._alone)
            self._note_unsteady(self._usual, self._play(self._alone))

    def _note_unsteady(self, first: Results, second: Results) -> None:
        errors = find_errors(first, second)
        self._unsteady |= {key for key in errors if errors[key] > _ROUNDING}

    def _tolerance(self, fine: float) -> float:
        return _COARSE_ROUNDING if self._is_coarse else fine

    def _is_refused(self) -> bool:
        return any(each.is_unsafe for each in self._verdict.findings)

    def _need_slots(self, slots: float) -> None:
        if slots > self._slots:
            raise NoRoom

    def _report(self, text: str, *, is_unsafe: bool = False) -> None:
        self._verdict.findings.append(Finding(text, is_unsafe))


def _has_failed(results: Results) -> bool:
    return any(path == FAILURE for _, path in results)


def _has_narrow_floats(model: Model) -> bool:
    values = (each.value for each in Contents(model, "self").places)
    kinds = (getattr(each, "dtype", "") if is_array(each) else each for each in values)
    names = (str(kind) for kind in kinds if "dtype" in type(kind).__name__.lower())
    return any(map(_NARROW.search, names))
