"""For chaos runs: a client that asserts every promise that it can see."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from tempoact.actors.messages import client
from tempoact.kernels.model import Form
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Runs
from tempoact.sim.hash_chain import FORMS, advance, is_lower, shade_of
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import unpack

STALE_S = 0.1


@dataclass(eq=False)
class Tracked:
    """What the user knows of one session."""

    remote: RemoteSession
    source: "Tracked | None" = None  # that it was forked or saved from
    began_as: "Tracked | None" = None  # the fork or the restore that made its name
    has_untold_gap: bool = False  # that one's, whose first chunk its client never took
    digests: dict[int, int | None] = field(default_factory=dict)  # the state before each chunk
    resets: set[int] = field(default_factory=set)  # the chunks before which it was told of one
    told: set[int] = field(default_factory=set)  # those, and the ones after a rebuild
    may_differ: bool = False  # it has heard of a rebuild since its last chunk
    sent: dict[int, int] = field(default_factory=dict)  # inputs' values, by id
    prompt_id: int | None = None  # of the held input with the last prompt, until that is applied
    has_more_keys: set[int] = field(default_factory=set)  # than the next held input may have
    steps: set[int] = field(default_factory=set)
    forms: dict[int, Form] = field(default_factory=dict)  # that steps have named
    events: list[int] = field(default_factory=list)  # the ids of those not yet applied or refused
    answered: set[int] = field(default_factory=set)
    held_id: int | None = None  # the input that it should be streaming with
    last_applied: int = 0
    spent_id: int = 0  # of the last input that the model's pause used up
    epoch: int = 0
    version: str = ""
    chunk_version: str = ""  # of its last chunk
    is_carried: bool = False  # other weights have made a part of its past
    observed_at: dict[int, float] = field(default_factory=dict)  # of a robot's inputs
    has_final: bool = False  # its stream's last chunk
    was_given_up: bool = False  # the user has closed it, or opened another in its place
    runs: Runs = field(default_factory=Runs)

    @property
    def has_reset_ancestor(self) -> bool:
        """Records do not hold what such a reset changed."""
        return bool(self.source and (self.source.resets or self.source.has_reset_ancestor))

    def is_from_a_gap_at(self, index: int) -> bool:
        """Whether its state there is that of a compact save that left out some chunks."""
        spec = self.remote.spec
        if spec.chunks and spec.at == index and len(spec.chunks) < index:
            return True
        earlier = self.source or self.began_as
        return bool(earlier and earlier.is_from_a_gap_at(index))


class CheckingClient(ClientActor):
    def __init__(self) -> None:
        super().__init__()
        self.tracked_sessions: dict[str, Tracked] = {}
        self.rebuilds = False  # whether the model recovers that way
        self.may_lose = False  # whether it has a flaw that the runtime can only report
        self.has_lossy_redo = False
        self.is_accepted = False  # whether a higher version takes a lower one's states
        self.has_seen_stop = False  # an orderly one, of a hub
        self.counts: Counter[str] = Counter()
        self._has_overdrawn = False

    def receive(self, message: Message, sender: str) -> None:
        tracked = self.tracked_sessions.get(getattr(message, "session", ""))
        if tracked and tracked.remote.id in self.sessions:
            self._check(tracked, message)
        super().receive(message, sender)

    def _check(self, tracked: Tracked, message: Message) -> None:
        if isinstance(message, client.Assigned):
            assert message.epoch > tracked.epoch, "an epoch did not grow"
            if not tracked.epoch:
                source, index = tracked.source, message.next_index
                spec = tracked.remote.spec
                tracked.digests[index] = source.digests.get(index) if source else spec.seed
                may_differ = self.has_lossy_redo or tracked.has_reset_ancestor
                if may_differ and (spec.chunks or (self.rebuilds and spec.at is not None)):
                    tracked.digests[index] = None  # it asked for a state that is only close
                assert tracked.remote.spec.at in (None, index), "it began at another chunk"
                self.counts["opens of the past"] += tracked.remote.spec.at is not None
            tracked.epoch = message.epoch
            self._check_version(tracked, message)
            if message.rebuilt:
                may_differ = self.rebuilds or self.may_lose or tracked.is_carried
                may_differ |= tracked.is_from_a_gap_at(message.next_index)
                may_differ |= tracked.has_untold_gap and not tracked.chunk_version
                assert may_differ, "a state that can be exact was reset"
                tracked.may_differ = True
                self.counts["losses that were told"] += self.may_lose
            if message.cause in ("snapshot", "reopen"):
                tracked.told.add(max(tracked.digests))
                if self.may_lose or not message.rebuilt:
                    tracked.resets.add(max(tracked.digests))
                    tracked.may_differ |= tracked.remote.spec.reopen
            replaced = self.sessions.get(tracked.remote.spec.replaces or "")
            assert not replaced or replaced.spec.name, "a session outlived its replacement"
        elif isinstance(message, client.Closed):
            is_asked_for = message.reason == "closed" and tracked.was_given_up
            is_asked_for |= message.reason == "shutdown" and self.has_seen_stop
            assert is_asked_for or message.reason not in ("closed", "shutdown"), message
            assert tracked.has_final or message.reason != "end_of_stream", "a stream was cut short"
        elif isinstance(message, client.Refused):
            assert self._deserves(tracked, message), f"a sound input was refused: {message}"
            self.counts["stale observations"] += message.stale
            if message.input_id in tracked.events and message.epoch == tracked.epoch:
                tracked.events.remove(message.input_id)
            tracked.answered.add(message.input_id)
            if message.input_id == tracked.prompt_id:
                tracked.prompt_id = None
            if message.input_id == tracked.held_id:
                tracked.held_id = None
        elif isinstance(message, client.Chunk):
            self._check_chunk(tracked, message)

    def _deserves(self, tracked: Tracked, refused: client.Refused) -> bool:
        input_id = refused.input_id
        if refused.stale:
            return self.now - tracked.observed_at.get(input_id, math.inf) > STALE_S
        if refused.code == "rate_limited" or "acknowledged the refusal" in refused.message:
            return self._has_overdrawn
        if input_id in tracked.has_more_keys and input_id != tracked.held_id:
            return True  # the input that it was merged with has failed, or left it no room
        if named := re.search(r"raised on \[(.*)\]", refused.message):
            return str(tracked.sent[input_id]) in named[1].split(", ")
        return input_id in tracked.forms and "form" in refused.message

    def _check_version(self, tracked: Tracked, assigned: client.Assigned) -> None:
        spec, source = tracked.remote.spec, tracked.source
        # A parent that can be carried over may have been, before or after its fork.
        inherited = source.version if source and not self.is_accepted else spec.fingerprint
        before = tracked.version or inherited or assigned.version
        assert spec.model in (None, assigned.model), "it opened in another pool"
        tracked.is_carried |= bool(source and source.is_carried)
        if source and source.version and spec.parent and not tracked.version:
            # The news that its parent has been carried over may still be on its way.
            tracked.is_carried |= self.is_accepted and is_lower(source.version, assigned.version)
        reopens = spec.reopen and assigned.cause == "reopen"
        may_carry = self.is_accepted and is_lower(before, assigned.version)
        if may_carry and not reopens:
            assert assigned.cause in ("snapshot", "reopen"), "it was carried over, untold"
            tracked.is_carried = True
            self.counts["carried over"] += 1
        elif spec.name and tracked.chunk_version != before and is_lower(assigned.version, before):
            assert self.is_accepted, "the version changed, untold"
            self.counts["carry-overs undone"] += 1  # the store binds it only with a chunk
        elif assigned.version != before:
            assert reopens, "the version changed, untold"
            # A reopening that no chunk has told yet is graver than a carry-over, and hides it.
            tracked.is_carried |= may_carry and max(tracked.digests) in tracked.told
            tracked.digests[max(tracked.digests)] = spec.seed
            tracked.resets.discard(max(tracked.digests))
            self.counts["changes of version"] += 1
        tracked.version = assigned.version

    def _check_chunk(self, tracked: Tracked, chunk: client.Chunk) -> None:
        assert chunk.epoch == tracked.epoch, "a chunk came from another epoch"
        assert chunk.index == max(tracked.digests), "a chunk was skipped or repeated"
        output = unpack(chunk.data)
        weights_before, weights = output["weights"]
        assert weights == tracked.version, "other weights made the chunk"
        tracked.chunk_version = weights
        assert weights_before == weights or chunk.index in tracked.told, "it was carried, untold"
        before = output["before"]
        is_kept = tracked.digests[chunk.index] in (before, None)
        assert is_kept or chunk.index in tracked.resets, "the state changed, untold"
        spec = tracked.remote.spec
        opened_afresh = tracked.source and spec.at is None and before == spec.seed
        assert before and not opened_afresh, "the state is one that the session never had"
        if self.rebuilds and output["gapped"]:
            assert tracked.may_differ, "the state was rebuilt, untold"
            self.counts["rebuilds with a gap"] += 1
        tracked.may_differ = False
        form = tracked.forms.get(chunk.input_id, FORMS[0])
        if spec.adaptive and chunk.input_id not in tracked.steps:
            form = Form(*(chunk.form or form))
        assert chunk.form in (None, form) and chunk.items == form.items, "a chunk has a wrong form"
        events = [each for each in tracked.events if each <= chunk.event_id]
        del tracked.events[: len(events)]
        applied = [chunk.input_id] * (chunk.input_id not in events) + events
        values = [tracked.sent[each] for each in applied]
        assert output["values"] == values, "an event was lost, repeated or out of order"
        expected = advance(before, values, form)
        self.counts.update({"events": len(events), "other forms": int(form != FORMS[0])})
        assert output["digest"] == expected, "an output is not what its input gives"
        if chunk.jpeg or chunk.h264:
            frames = Chunk(chunk, None, tracked.runs).data["frames"]
            assert abs(frames.mean() - shade_of(expected)) < 16, "a chunk has another's frames"
            self.counts[f"chunks as {spec.encoding}"] += 1
        assert chunk.input_id not in tracked.answered & tracked.steps, "a step applied twice"
        if chunk.input_id not in events:
            assert chunk.input_id >= tracked.last_applied, "inputs applied out of order"
            assert chunk.input_id > tracked.spent_id, "a stream woke with no new input"
            tracked.last_applied = chunk.input_id
            if tracked.prompt_id and tracked.prompt_id <= chunk.input_id:
                assert output["prompt"] == tracked.sent[tracked.prompt_id], "a prompt was lost"
                tracked.prompt_id = None
            if chunk.paused:
                tracked.spent_id = chunk.input_id
                tracked.held_id = None if tracked.held_id == chunk.input_id else tracked.held_id
                self.counts["pauses"] += 1
        if chunk.input_id in tracked.steps:
            assert all(each > chunk.input_id for each in tracked.events), "a step passed an event"
        tracked.digests[chunk.index + 1], tracked.has_final = expected, chunk.final
        tracked.answered.add(chunk.input_id)
        self.counts["chunks"] += 1
