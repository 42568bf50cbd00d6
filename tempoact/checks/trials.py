"""The trials. Each plays one session twice, with one thing changed, and compares its outputs."""

import math
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from tempoact.checks import findings
from tempoact.checks.copies import Comparer, Picture, changed_fields, find_memos, possible_handles
from tempoact.checks.declarations import find_bad_declarations
from tempoact.checks.findings import Finding, Verdict
from tempoact.checks.judge import Judge, has_narrow_floats
from tempoact.checks.player import CannotMove, NoRoom, Player, Stretch
from tempoact.checks.plays import (
    ALL_CHUNKS,
    APART,
    MADE_UP,
    START_CHUNKS,
    Opener,
    Plays,
    has_failed,
)
from tempoact.checks.results import (
    COARSE_ROUNDING,
    FAILURE,
    Results,
    beyond,
    find_errors,
    signature,
)
from tempoact.checks.states import describe_ties, find_shared, read_generators, taken_apart
from tempoact.errors import describe
from tempoact.kernels.device.backends import Device
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import ItemAxisError, Model, Tree, explain_items, has_records
from tempoact.kernels.state.fields import WHOLE_STATE
from tempoact.kernels.state.skeletons import state_bytes
from tempoact.kernels.state.ties import SHARED_FROM_OPEN
from tempoact.transport.wire.payload import Payload

_STRETCHED_CHUNKS = 2
_START_STRETCHES, _ALL_STRETCHES = 8, 32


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
        self._model, self._device, self._verdict = model, device, verdict
        self._max_batch, self._thorough = max_batch, thorough
        self._has_slots = type(model).close is not Model.close  # whose numbers always differ
        self._memory = memory = Memory(model)
        forms = len(model.forms or ()) if thorough else 1
        self._player = player = Player(model, device, examples, memory, forms or 1)
        is_coarse = device.name != "cpu" or has_narrow_floats(model)
        self._comparer = Comparer(model, is_coarse)
        self._plays = Plays(
            model, player, memory, self._comparer, self._read_first, slots=slots, thorough=thorough
        )
        self._judge = Judge(model, memory, self._plays, verdict, is_coarse=is_coarse)

    def run(self) -> None:
        trials = (
            self._try_sharing,
            self._try_company,
            self._try_batches,
            self._try_moves,
            self._try_records,
            self._try_retries,
            self._try_longer,
            self._try_late_losses,
            self._try_first_session,
        )
        try:
            with suppress(NoRoom):
                self._try_seeding()
            self._try_repeating()
            for trial in trials:
                if not self._is_refused():
                    with suppress(NoRoom):
                        trial()
            self._report_chance()
        except Exception as error:
            self._device.check_after(error)
            text = describe(error, "model_error").message
            if isinstance(error, ItemAxisError):
                self._report(text, is_unsafe=True)
            else:
                self._report(f"it could not be tried on its examples: {text}")
            self._verdict.repeats = self._verdict.repeats and None  # its sessions may yet mix
        finally:
            self._judge.put_back()

    def _try_seeding(self) -> None:
        """Before any generator is held, which would hide this."""

        def play(with_stranger: bool) -> tuple[dict[str, int], dict[str, int]]:
            with self._player.playing() as session:
                if with_stranger:
                    self._player.open(is_stranger=True)
                before = read_generators(self._model)
                for _ in range(START_CHUNKS if before else 0):
                    self._player.step(session)
                return before, before and read_generators(self._model)
            return {}, {}

        self._plays.need_slots(2)
        if not (first := play(False)[1]):
            return
        again, (before, after) = play(False)[1], play(True)
        for path in first.keys() & after.keys():
            is_seeded, is_drawn_on = first[path] == again.get(path), after[path] != before.get(path)
            if is_seeded and is_drawn_on and after[path] != first[path]:
                self._report(findings.RESEEDED.format(path), is_unsafe=True)
                return

    def _try_repeating(self) -> None:
        states: list[dict[str, str]] = []
        self._judge.usual, again = (self._plays.alone(states) for _ in range(2))
        errors = find_errors(self._judge.usual, again)
        self._verdict.repeats = not errors and states[0] == states[1]
        if not self._verdict.repeats:
            self._judge.hold()
        # A GPU's sums may come in any order.
        self._judge.is_random = bool(beyond(errors, COARSE_ROUNDING * (self._device.name != "cpu")))
        self._judge.is_random |= states[0] != states[1] and bool(self._judge.generators)

    def _try_sharing(self) -> None:
        self._plays.need_slots(2)
        with self._player.playing() as session:
            states = session.state, self._player.open().state
            if path := find_shared(self._model, states, lambda: self._player.step(session)):
                self._report(SHARED_FROM_OPEN.format(path), is_unsafe=True)

    def _try_company(self) -> None:
        plays = self._plays
        if not (change := self._judge.change_by(plays.in_company)):
            return
        if not self._judge.change_by(plays.in_company, (plays.second, plays.run(plays.second))):
            self._judge.note_chance()  # it only numbers its sessions
        else:
            kept = ", ".join(self._judge.changed[:4]) or "something outside the state"
            self._report(findings.KEPT.format(change, kept), is_unsafe=True)

    def _try_batches(self) -> None:
        self._plays.need_slots(2 if self._max_batch > 1 else math.inf)
        with_twin = partial(self._plays.in_batch, self._player.open)
        beside_twin = self._plays.run(with_twin)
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
        is_wanted = self._thorough and not self._judge.generators
        if is_wanted and (change := self._judge.change_by(with_twin, in_batch=True)):
            self._report(findings.BY_SIZE.format(change))

    def _mixes(
        self, other: Opener, ahead: int, beside_twin: Results, stretch: Stretch | None = None
    ) -> bool:
        """Beside a twin, each has a batch of the same size, and so the same rounding.

        The stranger's results count too, since an example of zeros may hide what a batch does.
        """
        chunks = _STRETCHED_CHUNKS if stretch else self._plays.chunks
        example = self._player.open
        mixed = partial(self._plays.in_batch, other, example, chunks, ahead, with_other=not ahead)

        def among_twins(known: Results | None = None) -> Results:
            own = self._plays.in_batch(example, chunks=chunks) if known is None else known
            theirs = {} if ahead else self._plays.in_batch(other, other, chunks, with_other=True)
            ends = {(index, APART): True for index, path in theirs if path == FAILURE}
            theirs = ends | {key: x for key, x in theirs.items() if key[1].endswith(MADE_UP)}
            return {key: x for key, x in own.items() if key[0] < chunks} | theirs

        # The model need not take a stretched value, nor put it in a batch with the example.
        first = self._plays.run(mixed, may_vary_less=not stretch)
        if stretch and has_failed(first):
            return False
        usual = among_twins, self._plays.run(partial(among_twins, beside_twin))
        if change := self._judge.change_by(mixed, usual, played=first, in_batch=True):
            # A batch that fails is tried again one session at a time.
            self._report(findings.MIXED.format(change), is_unsafe=not self._judge.failure)
        return bool(change)

    def _try_moves(self) -> None:
        ties: list[str] = []

        def note_ties(exported: Tree) -> Tree:
            ties.extend(describe_ties(exported))
            return exported

        try:
            for index in self._plays.moments():
                if change := self._judge.change_by(partial(self._plays.moved, index, note_ties)):
                    self._report(findings.LOSSY_MOVE.format(change), is_unsafe=True)
                    return
            copies = dict(self._plays.copies)
            moved_apart = partial(self._plays.moved, 1, taken_apart)
            if self._thorough and ties and self._judge.change_by(moved_apart):
                self._report(findings.TIED.format(ties[0]))
            self._plays.copies = copies  # no real move takes it apart
        except CannotMove as error:
            self._report(f"its sessions cannot be saved, forked, moved or snapshotted: {error}")

    def _try_records(self) -> None:
        is_exact = self._model.recovery != "rebuild"  # a rebuild's client is told
        if has_records(self._model) and (is_exact or self._thorough):
            for index in filter(None, self._plays.moments()):
                if change := self._judge.change_by(partial(self._plays.redone, index)):
                    self._report(findings.LOSSY_REDO.format(change), is_unsafe=is_exact)
                    return

    def _try_retries(self) -> None:
        if not (declared := self._model.steps_in_place):
            changes: list[bool] = []
            is_spoilt = bool(self._judge.change_by(partial(self._plays.retried, changes)))
            is_spoilt |= any(changes) and not (self._judge.unsteady and declared is False)
            self._verdict.steps_in_place = is_spoilt or (None if self._judge.unsteady else False)
            if is_spoilt and declared is False:
                self._report(findings.IN_PLACE)

    def _try_longer(self) -> None:
        """What a copy lacks may be a cache, or may show only later."""
        if self._renewed() and not (self._has_slots or self._thorough):
            self._plays.chunks = ALL_CHUNKS
            self._judge.usual = self._plays.run(self._plays.alone)
            self._try_moves()
            self._try_records()

    def _try_late_losses(self) -> None:
        """A cache fills again. What stays different, as a count of steps does, may yet matter."""
        copies, pictures = self._plays.copies, self._plays.pictures
        lost = {
            path: kind
            for (kind, _), copy in copies.items()
            for path in self._comparer.find_lasting(copy, pictures)
        }
        handles = self._find_handles() if self._has_slots else set()
        unsteady = self._find_unsteady() & lost.keys() if lost.keys() - handles else set()
        renewed = self._renewed() - handles
        # Beside outputs that never repeat, such a field may be the very cause of them.
        spared = (renewed - lost.keys()) | handles | (set() if self._judge.unsteady else unsteady)
        memos = {x for copy in copies.values() for x in find_memos(copy, pictures)}
        named = sorted(lost.keys() - handles - unsteady - memos)
        for kind, path in {lost[x]: x for x in named}.items():
            self._report(findings.STAYS_LOST.format(path, kind, findings.COPIERS[kind]))
        # What such a state has besides its handles is only a note of what they hold.
        is_note = self._has_slots and renewed and renewed <= spared
        self._verdict.spared = [WHOLE_STATE] if is_note else sorted(spared)

    def _renewed(self) -> set[str]:
        return {path for each in self._plays.copies.values() for path in each.changed | each.split}

    def _find_handles(self) -> set[str]:
        """They differ between twins. With no room for a twin, any whole number may be one."""
        last = self._plays.pictures[max(self._plays.pictures)]
        with suppress(NoRoom), self._player.playing() as session:
            self._plays.need_slots(2)
            self._player.step(session, twin := self._player.open())
            own, other = (self._comparer.picture(each.state) for each in (session, twin))
            return possible_handles(own, changed_fields(own, other))
        return possible_handles(last, last)

    def _find_unsteady(self) -> set[str]:
        """Such as a time or an id, which no other session has either."""
        usual = self._plays.pictures[max(self._plays.pictures)]
        pictures: dict[int, Picture] = {}
        self._plays.run(partial(self._plays.in_company, pictures))
        return self._comparer.beyond_rounding(usual, pictures[max(pictures)]) if pictures else set()

    def _try_first_session(self) -> None:
        """A model may keep something of the first session that it ever has, and nothing after."""
        if self._thorough and not self._plays.rewinds and self._memory.changed_data():
            self._judge.hold()
            self._try_company()

    def _read_first(self, output: dict[str, Any]) -> None:
        """An output's first axis is left out of its shape, since the number of items may vary."""
        if self._verdict.shapes:
            return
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
        is_explained = self._is_refused() and not self._judge.generators
        if self._judge.is_random and not (is_explained or has_records(self._model)):
            sources = " and ".join(self._judge.generators) or findings.UNKNOWN_CHANCE
            self._report(findings.RANDOM.format(sources))

    def _is_refused(self) -> bool:
        return any(each.is_unsafe for each in self._verdict.findings)

    def _report(self, text: str, *, is_unsafe: bool = False) -> None:
        self._verdict.findings.append(Finding(text, is_unsafe))
