"""For chaos runs: a user who does things at random."""

import math
import random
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
from tempoact.kernels.state.snapshot import read_fingerprint
from tempoact.sim.checking import STALE_S, CheckingClient, Tracked
from tempoact.sim.hash_chain import FORMS
from tempoact.transport.wire import cameras
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import MAX_DEPTH, MAX_HEADER_BYTES, Payload, pack, unpack

_MODES: list[client.InputMode] = ["step", "step", "hold", "hold", "once", "event", "event"]


@dataclass
class Save:
    source: Tracked
    number: int = 0
    count: int = 0
    about: dict[str, Any] = field(default_factory=dict)
    pieces: list[Payload] = field(default_factory=list)


class User(CheckingClient):
    def __init__(
        self, chance: random.Random, workers: Sequence[str], unusual_inputs: Sequence[int]
    ) -> None:
        super().__init__()
        self.unusual_sent: Counter[tuple[str, int]] = Counter()  # times, by session and value
        self.drains: dict[int, str] = {}  # their workers, by request
        self.models: Sequence[str | None] = [None]
        self.busy = True
        self.encodings: Sequence[client.Encoding] = ["raw"]
        self.robot_share = 0.0  # of its sessions
        self.awkward_share = 0.0  # of its inputs, which are as large or as deep as is allowed
        self.rate = math.inf  # in messages a second, to which it keeps unless it is rude
        self.is_rude = False
        self.lost_links = 0
        self._allowance = self._allowance_at = 0.0
        self._chance = chance
        self._workers = workers
        self._unusual_inputs = unusual_inputs
        self._saving: dict[int, Save] = {}  # by the request that is under way
        self._saved: Save | None = None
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
            # A tick that waits for its own action sends a step which a later input replaces.
            sent_as = "step" if observed and self._chance.random() < 0.4 else mode
            if observed and sent_as == "step":
                observed.confirm = self._chance.random() < 0.5
                self.counts["waiting ticks"] += 1
            input_id = tracked.remote.submit(sent_as, given, form, observed)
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
            if sent_as == "step":  # its answer is taken as it arrives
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
        self.lost_links += isinstance(message, LinkDown)
        super().receive(message, sender)
        if isinstance(message, client.Reply) and message.request in self._saving:
            self._continue_save(self._saving.pop(message.request), message)

    def _on_timer(self) -> None:
        self.call_at(self.now + self._chance.expovariate(8), self._on_timer)
        self._consume()
        if self.busy and self.limits:
            self._act()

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
            self._saving[self.ask(saving)] = Save(tracked)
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
        stale_s = self._chance.choice((None, STALE_S))
        return client.Observed(self.now, round(self.now * 8), self._chance.randrange(5), stale_s)

    def _close(self, tracked: Tracked) -> None:
        tracked.was_given_up = True
        self.close(tracked.remote)

    def _continue_save(self, save: Save, reply: client.Reply) -> None:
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

    def _open(self, source: Tracked | None, save: Save | None = None) -> None:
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
