"""A user who shares a few names with the others: it opens, takes over and deletes them."""

import random
from collections.abc import Sequence

from msgspec.structs import replace

from tempoact.actors.actor import Effect, Send
from tempoact.actors.messages import client
from tempoact.actors.node import MoveOn
from tempoact.sdk.remote import RemoteSession
from tempoact.sim.checking import Tracked
from tempoact.sim.names.chronicle import Chronicle, Visit
from tempoact.sim.names.story import Received, Story
from tempoact.sim.user import Save, User
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload, pack, unpack

NAMES = ("ann", "bob", "cy", "di", "ed", "flo", "gil", "hal")
_ASKING = (client.Open, client.Resume, client.Delete)


class NamingUser(User):
    def __init__(
        self,
        chance: random.Random,
        workers: Sequence[str],
        unusual_inputs: Sequence[int],
        chronicle: Chronicle,
    ) -> None:
        super().__init__(chance, workers, unusual_inputs)
        self.named_share = 1.0  # of its sessions
        self.judged: set[str] = set()  # the sessions whose end the chronicle has explained
        self._chronicle = chronicle
        self._stories: dict[Tracked, tuple[Story, int]] = {}  # with its first fence

    def open(self, spec: client.Open, pieces: Sequence[Payload] = ()) -> RemoteSession:
        if spec.name is None and self._chance.random() < self.named_share:
            spec = replace(spec, name=self._choose_name(is_copy=spec.is_copy), reopen=False)
        remote = super().open(spec, pieces)
        if spec.name:
            self._chronicle.visits[spec.session] = Visit(remote, self.now)
        return remote

    def visit(self, name: str) -> Tracked:
        """Open it, and step it."""
        chance = self._chance
        spec = client.Open(
            chance.randbytes(4).hex(), chance.randbytes(16), pack(None), 1, name=name
        )
        tracked = self.tracked_sessions[spec.session] = Tracked(self.open(spec))
        self.submit(tracked, "step", 1)
        return tracked

    def delete(self, name: str) -> None:
        self.ask(lambda number: client.Delete(number, name))

    def handle(self, message: Message, sender: str, now: float) -> list[Effect]:
        effects = super().handle(message, sender, now)
        for sent in (effect.message for effect in effects if type(effect) is Send):
            self.lost_links -= type(sent) is MoveOn  # by its own choice
            if isinstance(sent, _ASKING) and sent.name:
                self._chronicle.note_asked(sent)
            if type(sent) is client.Open and sent.attempt and not self._may_send():
                self._has_overdrawn = True
        return effects

    def _choose_name(self, *, is_copy: bool) -> str:
        """Mostly one that will do, and that nobody holds, so that sessions grow old."""
        chronicle, chance = self._chronicle, self._chance
        held = {each.spec.name for each in chronicle.visits.values() if not each.remote.closed}
        ended = {name for name, story in chronicle.current.items() if story.may_have_ended}
        free = [name for name in NAMES if name not in held | ended]
        stored = [name for name in free if name in chronicle.current]
        apt = [name for name in free if name not in stored] if is_copy else stored or free
        return chance.choice(apt if apt and chance.random() < 0.8 else NAMES)

    def _open(self, source: Tracked | None, save: Save | None = None) -> None:
        super()._open(source, save)
        tracked = next(reversed(self.tracked_sessions.values()))
        if source and (visit := self._chronicle.visits.get(tracked.remote.id)):
            visit.copy = tracked

    def _consume(self) -> None:
        super()._consume()
        for tracked in self.live:
            if tracked.epoch and tracked.remote.queued:  # for admission, as it goes on
                self._give_up_if_stuck(tracked, "at_capacity")

    def _act(self) -> None:
        if self._chance.random() < 0.015 and self.is_welcome and self._may_send():
            self.delete(self._chance.choice(NAMES))
        super()._act()

    def _check(self, tracked: Tracked, message: Message) -> None:
        is_first = isinstance(message, client.Assigned) and not tracked.epoch
        if tracked.remote.spec.name is None:
            super()._check(tracked, message)
        elif isinstance(message, client.Closed):
            self._check_closed(tracked, message)
        elif isinstance(message, client.Queued):
            self._give_up_if_stuck(tracked, message.code)
        # The SDK sends such an input again.
        elif not (isinstance(message, client.Refused) and message.code == "unknown_session"):
            super()._check(tracked, message)
            if isinstance(message, client.Assigned) and is_first:
                self._check_opened(tracked, message)

    def _check_version(self, tracked: Tracked, assigned: client.Assigned) -> None:
        spec = tracked.remote.spec
        visit = self._chronicle.visits.get(assigned.session)
        # A fork's news can overtake its parent's, which waits for the store.
        parent = None if tracked.version else self._chronicle.visits.get(spec.parent or "")
        if parent and parent.story:
            tracked.is_carried |= self._chronicle.is_carried(parent.story)
        if visit and (story := visit.story):
            copies = (x.copy for x in self._chronicle.visits.values() if x.story is story)
            if assigned.resumed and not spec.is_copy:
                first = tracked.began_as = next(filter(None, copies), None)
                if first and (at := first.remote.spec.at) is not None:
                    tracked.has_untold_gap = (
                        first.is_from_a_gap_at(at) and first.remote.received == at
                    )
            story.versions.add(assigned.version)
            assert len(story.versions) == 1 or self.is_accepted, "the version changed"
            story.is_carried |= tracked.is_carried or self._chronicle.is_carried(story)
            tracked.is_carried = story.is_carried
        super()._check_version(tracked, assigned)
        if visit and visit.story:  # a copy takes this from its source
            visit.story.is_carried |= tracked.is_carried

    def _check_opened(self, tracked: Tracked, assigned: client.Assigned) -> None:
        story, _ = self._stories[tracked] = self._chronicle.note_opened(assigned)
        start = assigned.next_index
        if assigned.resumed:  # the story checks its first state, and forks reach back into it
            earlier = {index + 1: each.digest for index, each in story.received.items()}
            tracked.digests = {i: each for i, each in earlier.items() if i < start} | {start: None}
            tracked.may_differ = assigned.rebuilt
        elif (state := tracked.digests[start]) is not None:
            story.origin = (start, state)

    def _check_closed(self, tracked: Tracked, closed: client.Closed) -> None:
        if closed.reason == "end_of_stream" and not tracked.epoch:
            return  # another holder has had its last chunk
        super()._check(tracked, closed)
        if closed.reason == "parked":
            self._give_up_if_stuck(tracked, closed.code)

    def _give_up_if_stuck(self, tracked: Tracked, code: str | None) -> None:
        """In the calm, the other sessions never leave it room, nor let it go to another hub."""
        is_tied = self.has_several_hubs and len(self.models) > 2
        if not self.busy and (code == "at_capacity" or (code == "loading" and is_tied)):
            self._close(tracked)

    def _check_chunk(self, tracked: Tracked, chunk: client.Chunk) -> None:
        super()._check_chunk(tracked, chunk)
        if tracked in self._stories:
            story, fence = self._stories[tracked]
            output, is_reset = unpack(chunk.data), chunk.index in tracked.resets
            states, is_told = (output["before"], output["digest"]), chunk.index in tracked.told
            received = Received(fence, *states, is_reset, tracked.version, is_told)
            story.note_chunk(chunk.index, received)
            self.counts["chunks under a name"] += 1

    def _end(self, session: RemoteSession, closed: client.Closed) -> None:
        if session.spec.name and not session.closed and self._chronicle.check_end(closed):
            self.judged.add(session.id)
        super()._end(session, closed)
