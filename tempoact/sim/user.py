"""For chaos runs: a user who does things at random, and checks every output."""

import math
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from tempoact.actors.messages import client
from tempoact.actors.node import LinkDown
from tempoact.actors.pieces import as_parts
from tempoact.kernels.model import Form
from tempoact.kernels.state.snapshot import read_fingerprint
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Runs
from tempoact.sim.hash_chain import FORMS, advance, is_lower, shade_of
from tempoact.transport.wire import cameras
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import MAX_DEPTH, MAX_HEADER_BYTES, Payload, pack, unpack

_MODES: list[client.InputMode] = ["step", "step", "hold", "hold", "once", "event", "event"]
_STALE_S = 0.1


@dataclass(eq=False)
class Tracked:
    """What the user knows of one session."""

    remote: RemoteSession
    source: "Tracked | None" = None  # that it was forked or saved from
    digests: dict[int, int | None] = field(default_factory=dict)  # the state before each chunk
    resets: set[int] = field(default_factory=set)  # the chunks before which it was told of one
    told: set[int] = field(default_factory=set)  # those, and the ones after a rebuild
    may_differ: bool = True  # it has heard of a rebuild since its last chunk, or has had none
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


@dataclass
class _Save:
    source: Tracked
    number: int = 0
    count: int = 0
    about: dict[str, Any] = field(default_factory=dict)
    pieces: list[Payload] = field(default_factory=list)


class User(ClientActor):
    """It asserts the promises that a client can see."""

    def __init__(
        self, chance: random.Random, workers: Sequence[str], unusual_inputs: Sequence[int]
    ) -> None:
        super().__init__()
        self.tracked_sessions: dict[str, Tracked] = {}
        self.unusual_sent: Counter[tuple[str, int]] = Counter()  # times, by session and value
        self.drains: dict[int, str] = {}  # their workers, by request
        self.models: Sequence[str | None] = [None]
        self.busy = True
        self.rebuilds = False  # whether the model recovers that way
        self.may_lose = False  # whether it has a flaw that the runtime can only report
        self.has_lossy_redo = False
        self.is_accepted = False  # whether a higher version takes a lower one's states
        self.encodings: Sequence[client.Encoding] = ["raw"]
        self.robot_share = 0.0  # of its sessions
        self.awkward_share = 0.0  # of its inputs, which are as large or as deep as is allowed
        self.rate = math.inf  # in messages a second, to which it keeps unless it is rude
        self.is_rude = False
        self.lost_links = 0
        self.has_seen_stop = False  # an orderly one, of a hub
        self.counts: Counter[str] = Counter()
        self._allowance = self._allowance_at = 0.0
        self._has_overdrawn = False
        self._chance = chance
        self._workers = workers
        self._unusual_inputs = unusual_inputs
        self._saving: dict[int, _Save] = {}  # by the request that is under way
        self._saved: _Save | None = None
        self.timers[self._on_timer] = 0.0

    @property
    def live(self) -> list[Tracked]:
        return [each for each in self.tracked_sessions.values() if not each.remote.closed]

    def submit(self, tracked: Tracked, mode: client.InputMode, value: int) -> None:
        if (mode != "step" or tracked.remote.can_queue_step) and self._may_send():
            form = self._chance.choice((*FORMS, *[None] * 9)) if mode == "step" else None
            given = pack(value) if mode == "event" else self._pack_input(tracked, value)
            is_plain = mode == "hold" and given == pack({"value": value})
            has_prompt = is_plain and self._chance.random() < 0.2
            given = pack({"value": value, "prompt": value}) if has_prompt else given
            observed = self._observe() if tracked.remote.spec.control and mode == "once" else None
            input_id = tracked.remote.submit(mode, given, form, observed)
            if observed and observed.stale_s:
                tracked.observed_at[input_id] = self.now
            tracked.sent[input_id] = value
            if mode == "hold" and (has_prompt or not is_plain):
                tracked.has_more_keys.add(input_id)
            if has_prompt or mode not in ("hold", "event"):
                tracked.prompt_id = input_id if has_prompt else None
            if mode == "event":
                tracked.events.append(input_id)
            else:
                tracked.held_id = input_id if mode == "hold" else None
            if form:
                tracked.forms[input_id] = form
            if mode == "step":
                tracked.steps.add(input_id)
                tracked.remote.answers[input_id] = None

    def undo_drains(self) -> None:
        for worker in self._workers:
            self._may_send()
            self.ask(partial(client.Drain, worker=worker, undo=True))

    def step_all(self) -> None:
        for tracked in self.live:
            self.submit(tracked, "pause", 0)
            self.submit(tracked, "step", 1)

    def close_all(self) -> None:
        for tracked in self.live:
            self._close(tracked)

    def close_one_served(self) -> None:
        for each in self.live:
            is_served = each.remote.attached and not each.remote.is_stranded
            if is_served and not (each.steps - each.answered or each.events):
                self._close(each)
                return

    def receive(self, message: Message, sender: str) -> None:
        tracked = self.tracked_sessions.get(getattr(message, "session", ""))
        if tracked and tracked.remote.id in self.sessions:
            self._check(tracked, message)
        self.lost_links += isinstance(message, LinkDown)
        super().receive(message, sender)
        if isinstance(message, client.Reply) and message.request in self._saving:
            self._continue_save(self._saving.pop(message.request), message)

    def _on_timer(self) -> None:
        self.call_at(self.now + self._chance.expovariate(8), self._on_timer)
        self._consume()
        if self.busy and self.limits:
            self._act()

    def _check(self, tracked: Tracked, message: Message) -> None:
        if isinstance(message, client.Assigned):
            assert message.epoch > tracked.epoch, "an epoch did not grow"
            if not tracked.epoch:
                source, index = tracked.source, message.next_index
                spec = tracked.remote.spec
                tracked.digests[index] = source.digests.get(index) if source else spec.seed
                may_differ = self.has_lossy_redo or (self.rebuilds and tracked.has_reset_ancestor)
                if may_differ and (spec.chunks or (self.rebuilds and spec.at is not None)):
                    tracked.digests[index] = None  # it asked for a state that is only close
                assert tracked.remote.spec.at in (None, index), "it began at another chunk"
                self.counts["opens of the past"] += tracked.remote.spec.at is not None
            tracked.epoch = message.epoch
            self._check_version(tracked, message)
            if message.rebuilt:
                may_differ = self.rebuilds or self.may_lose or tracked.is_carried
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
            return self.now - tracked.observed_at.get(input_id, math.inf) > _STALE_S
        if refused.code == "rate_limited":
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
        reopens = spec.reopen and assigned.cause == "reopen"
        if self.is_accepted and is_lower(before, assigned.version) and not reopens:
            assert assigned.cause in ("snapshot", "reopen"), "it was carried over, untold"
            tracked.is_carried = True
            self.counts["carried over"] += 1
        elif spec.name and tracked.chunk_version != before and is_lower(assigned.version, before):
            assert self.is_accepted, "the version changed, untold"
            self.counts["carry-overs undone"] += 1  # the store binds it only with a chunk
        elif assigned.version != before:
            assert reopens, "the version changed, untold"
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

    def _consume(self) -> None:
        for tracked in self.live:
            remote = tracked.remote
            assert self.limits is not None
            most = self.limits.buffer_chunks * (2 if remote.spec.encoding == "h264" else 1) + 1
            assert len(remote.playback) <= most, "the buffer overflowed"
            if not self.busy or self._chance.random() < 0.5:
                while remote.playback.due_at <= self.now:
                    remote.playback.take_frame(remote.playback.due_at)
                    remote.note_taken()

    def _act(self) -> None:
        chance, live = self._chance, self.live
        if len(live) < 4 and chance.random() < 0.3 and self.is_welcome and self._may_send():
            draw = chance.random()
            if draw < 0.25 and self._saved:
                self._open(self._saved.source, self._saved)
            else:
                self._open(chance.choice(live) if live and draw > 0.7 else None)
        if not live:
            return
        tracked, draw = chance.choice(live), chance.random()
        value = (
            chance.choice(self._unusual_inputs)
            if chance.random() < 0.05
            else chance.randrange(1000)
        )
        if draw < 0.68:
            modes = chance.choices(_MODES, k=chance.choice((1, 3)))
            if tracked.remote.spec.control and chance.random() < 0.8:
                modes = ["once"]
            self.unusual_sent[tracked.remote.id, value] += value < 0
            for _ in range(chance.choice((1, 1, 1, 1, 1, 1, 1, 12))):
                self.submit(tracked, chance.choice(modes), value)
        elif draw < 0.76:
            self.submit(tracked, "pause", 0)
        elif draw < 0.80:
            self._close(tracked)
        elif not self._may_send():
            pass
        elif draw < 0.92:
            self.ask(lambda n: client.Migrate(n, tracked.remote.id, chance.choice(self._workers)))
        elif draw < 0.96 and tracked.remote.assigned:
            at = self._choose_past(tracked)
            saving = partial(client.Save, session=tracked.remote.id, compact=at is not None, at=at)
            self._saving[self.ask(saving)] = _Save(tracked)
        else:
            worker, undo = chance.choice(self._workers), chance.random() < 0.65
            self.drains[self.ask(lambda n: client.Drain(n, worker, undo))] = worker

    def _may_send(self) -> bool:
        """Count a message against the rate, if it is to be sent."""
        if self.rate < math.inf:
            earned = self._allowance + (self.now - self._allowance_at) * self.rate
            self._allowance, self._allowance_at = min(self.rate, earned), self.now
            if self._allowance < 1:
                self._has_overdrawn = self.is_rude
                return self.is_rude
            self._allowance -= 1
        return True

    def _pack_input(self, tracked: Tracked, value: int) -> Payload:
        assert self.limits is not None
        if self._chance.random() >= self.awkward_share:
            return pack({"value": value})
        extra: Any = 0
        if tracked.remote.spec.control:
            extra = cameras.compress(np.zeros((32, 32, 3), np.uint8))  # far larger once decoded
        elif self._chance.random() < 0.3:
            for _ in range(MAX_DEPTH - 1):
                extra = [extra]
        else:
            most_bytes = min(self.limits.max_message_bytes, MAX_HEADER_BYTES)
            extra = "x" * (256 + most_bytes - pack({"value": value, "extra": "x" * 256}).nbytes)
        return pack({"value": value, "extra": extra})

    def _observe(self) -> client.Observed:
        stale_s = self._chance.choice((None, _STALE_S))
        return client.Observed(self.now, round(self.now * 8), self._chance.randrange(5), stale_s)

    def _close(self, tracked: Tracked) -> None:
        tracked.was_given_up = True
        self.close(tracked.remote)

    def _continue_save(self, save: _Save, reply: client.Reply) -> None:
        assert not (save.count and reply.code == "rate_limited"), "a fetch counted as a flood"
        if reply.value is None:
            return
        if save.count:
            save.pieces.append(reply.value)
        else:
            save.about = unpack(reply.value)
            save.number, save.count = save.about["save"], save.about["pieces"]
        if len(save.pieces) == save.count:
            self._saved = save
        else:
            session, piece = save.source.remote.id, len(save.pieces)
            self._saving[self.ask(lambda n: client.Fetch(n, session, save.number, piece))] = save

    def _choose_past(self, tracked: Tracked) -> int | None:
        back = self._chance.choice((None, None, None, 0, 1, 3, 9))
        return None if back is None else max(0, tracked.remote.received - back)

    def _open(self, source: Tracked | None, save: _Save | None = None) -> None:
        chance, pieces = self._chance, save.pieces if save else []
        spec = client.Open(
            chance.randbytes(4).hex(),
            chance.randbytes(16),
            pack(chance.choice(self._unusual_inputs) if chance.random() < 0.2 else None),
            seed=chance.randrange(1, 2**40),
            delivery=chance.choice(("latest", "lossless")),
            priority=chance.choice(("high", "normal", "normal", "bulk")),
            adaptive=chance.random() < 0.5,
            encoding=chance.choice(self.encodings),
            snapshot_bytes=sum(piece.nbytes for piece in pieces),
        )
        if chance.random() < self.robot_share:
            horizon, weight = chance.choice((None, 2)), chance.choice((1, 10))
            spec = replace(spec, control=client.Control(horizon, weight, chance.random() < 0.3))
        if self.live and chance.random() < 0.1:
            replaced = chance.choice(self.live)
            spec, replaced.was_given_up = replace(spec, replaces=replaced.remote.id), True
            self.counts["replacements"] += 1
        if save and "chunks" in save.about:
            init, *pieces = pieces
            fields = {name: save.about[name] for name in ("seed", "chunks", "fingerprint")}
            fields["rebuilt"] = "rebuilt" in save.about
            spec = replace(spec, init=init, at=save.about["index"], snapshot_bytes=0, **fields)
        elif save:
            spec = replace(spec, fingerprint=read_fingerprint(as_parts(pieces)))
        elif source:
            spec = replace(spec, parent=source.remote.id, at=self._choose_past(source))
        else:
            spec = replace(spec, model=chance.choice(self.models), reopen=chance.random() < 0.3)
        self.tracked_sessions[spec.session] = Tracked(self.open(spec, pieces), source)
        self.counts["robots"] += bool(spec.control)
        self.counts["restores" if save else "forks" if source else "opens"] += 1
