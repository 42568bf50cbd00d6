"""The ways in which the session under trial is played: alone, in company, moved, and so on."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tempoact.checks.copies import Comparer, Copy, Picture
from tempoact.checks.player import NoRoom, Player, Session
from tempoact.checks.results import FAILURE, Key, Results
from tempoact.checks.states import describe_state
from tempoact.kernels.memory import Memory
from tempoact.kernels.model import Model, Tree

START_CHUNKS, ALL_CHUNKS = 3, 16
# The paths under which a play notes what makes its outputs no match for another's from there on.
DRAWS, APART = "how far the generators went", "that its batch was split"
MADE_UP = " for made-up values"  # ends the paths of the stranger's own results

Play = Callable[[], Results]
Opener = Callable[[], Session]


class Plays:
    def __init__(
        self,
        model: Model,
        player: Player,
        memory: Memory,
        comparer: Comparer,
        read_first: Callable[[dict[str, Any]], None],
        *,
        slots: int,
        thorough: bool,
    ) -> None:
        self._model, self._player, self._memory, self._comparer = model, player, memory, comparer
        self._read_first = read_first  # gets the first output of each play of the session alone
        self._slots, self._thorough = slots, thorough
        self.chunks = ALL_CHUNKS if thorough else START_CHUNKS
        self.rewinds = False  # whether the model's own data is put back before each play
        self.pictures: dict[int, Picture] = {}  # of the session alone, by the chunks it has made
        self.copies: dict[tuple[str, int], Copy] = {}  # by the kind and the moment of each

    def run(self, play: Play, *, may_vary_less: bool = True) -> Results:
        """A stranger's made-up input may be one that the model cannot take."""
        while True:
            if self.rewinds:
                self._memory.rewind_data()
            results = play()
            if not (may_vary_less and has_failed(results) and self._player.vary_less()):
                return results

    def need_slots(self, slots: float) -> None:
        if slots > self._slots:
            raise NoRoom

    def moments(self) -> Iterator[int]:
        yield from (1, 0, self.chunks // 2) if self.chunks == ALL_CHUNKS else (1,)

    def alone(self, states: list[dict[str, str]] | None = None) -> Results:
        with self._player.playing(may_fail=states is None) as session:
            self._player.step(session)
            self._read_first(session.output)
            self.pictures = {1: self._comparer.picture(session.state)}
            self._watch(session, self.pictures, [each + 1 for each in self.moments()])
            if states is not None:
                states.append(describe_state(self._model, session.state, exported_only=True))
        return session.results

    def second(self) -> Results:
        self._player.close(self._player.open())
        return self.alone()

    def in_company(self, pictures: dict[int, Picture] | None = None) -> Results:
        """After another session, and then between the steps of one that opens later."""
        self.run(self._stranger_alone)
        with self._player.playing() as session:
            self._player.step(session)
            with suppress(NoRoom):
                self.need_slots(2)
                stranger = self._player.open(is_stranger=True)
                for _ in range(1, self.chunks):
                    self._player.step(stranger)
                    self._player.step(session)
            self._watch(session, {} if pictures is None else pictures, [])
        return session.results

    def in_batch(
        self,
        open_other: Opener,
        open_first: Opener | None = None,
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
            for index in range(chunks or self.chunks):
                if not self._player.step(*(pair if index % 2 else pair[::-1])):
                    notes[index, APART] = True
                if draws := self._memory.describe_chance():
                    notes[index, DRAWS] = draws
        own, other = [each.results for each in pair] or [{}, {}]
        theirs = {(index, path + MADE_UP): x for (index, path), x in (other | notes).items()}
        theirs = {key: x for key, x in theirs.items() if not key[1].startswith(FAILURE)}
        return own | notes | (theirs if with_other else {})

    def moved(self, index: int, change: Callable[[Tree], Tree]) -> Results:
        return self._copied("move", index, lambda session: self._player.copy_out(session, change))

    def redone(self, index: int) -> Results:
        return self._copied("redo", index, lambda x: partial(self._player.redo, x.records))

    def retried(self, changes: list[bool]) -> Results:
        """Each step follows attempts that were thrown away, as if they had failed."""
        with self._player.playing() as session:
            while session.index < self.chunks * 2 // 3 and not session.has_ended:
                self._player.attempt([session], with_other_input=True)
                states = []
                for _ in range(2):
                    self._player.attempt([session])
                    states.append(describe_state(self._model, session.state))
                changes.append(states[0] != states[1])
                self._player.step(session)
            self._finish(session)
        return session.results

    def _stranger_alone(self) -> Results:
        with self._player.playing(is_stranger=True) as stranger:
            self._player.step(stranger)
        return stranger.results

    def _copied(
        self, kind: str, index: int, prepare: Callable[[Session], Callable[[], Tree]]
    ) -> Results:
        with self._player.playing() as session:
            self._finish(session, index)
            build, noted = prepare(session), self._comparer.note(session.state)
            self._player.replace_state(session, build)
            copy = self._comparer.compare(noted, session.state)
            if kind == "move" or self._model.recovery != "rebuild":  # whose client is told
                self.copies[kind, index] = copy
            self._watch(session, copy.later, [index + 1])
        return session.results

    def _finish(self, session: Session, index: int | None = None) -> None:
        for _ in range(session.index, self.chunks if index is None else index):
            self._player.step(session)

    def _watch(self, session: Session, pictures: dict[int, Picture], moments: list[int]) -> None:
        """Finish it, and picture its state at those moments and at the end."""
        for index in sorted({*moments, self.chunks}):
            self._finish(session, index)
            pictures[index] = self._comparer.picture(session.state)


def has_failed(results: Results) -> bool:
    return any(path == FAILURE for _, path in results)
