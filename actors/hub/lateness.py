"""Keeps each session's recent late chunks, also for a while after the session has ended."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from tempoact.actors.hub.announcements import announce_late
from tempoact.actors.hub.lifecycle import Event, Lifecycle, Session
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.timeline import Cause, Late, Timeline
from tempoact.actors.messages import client, cluster
from tempoact.errors import Error

_RECENT_CHUNKS = 32  # of each session
_ENDED_SESSIONS = 256
_DESCRIBED_SESSIONS = 64  # any number may share a label


@dataclass
class _History:
    id: str
    label: str
    causes: Counter[Cause] = field(default_factory=Counter)
    recent: deque[Late] = field(default_factory=lambda: deque(maxlen=_RECENT_CHUNKS))


class Lateness:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self._hub = registry
        self._out = registry.out
        self._lifecycle = lifecycle
        self._timelines: dict[Session, Timeline] = {}
        self._histories: dict[Session, _History] = {}  # of those that have had a late chunk
        self._ended = deque[_History](maxlen=_ENDED_SESSIONS)
        self._held: dict[Session, tuple[Cause, float]] = {}  # by what, and since when
        lifecycle.listeners.append(self._hear)

    def note_input(self, session: Session, message: client.Input) -> None:
        self._timeline(session).note_input(message, self._out.now)

    def note_refusal(self, session: Session, refused: client.Refused) -> None:
        self._timeline(session).note_refusal(refused)

    def note_chunk(self, session: Session, made: cluster.Made) -> None:
        owner = session.owner
        assert owner is not None
        step_s = owner.stats.step_s if owner.stats else 0.0
        if late := self._timeline(session).note_chunk(made, owner.id, step_s, self._out.now):
            self._keep(session, late)

    def note_report(self, session: Session, report: client.Report) -> None:
        if late := self._timeline(session).note_report(report, self._out.now):
            self._keep(session, late)

    def describe(self, name: str, only_link: str | None) -> list[dict[str, Any]]:
        """The newest sessions with this id or label. With `only_link`, that client's open ones."""
        lifecycle, name = self._lifecycle, normalize("NFC", name)
        sessions = lifecycle.by_link.get(only_link, {}) if only_link else lifecycle.sessions
        found = [
            (each, True)
            for each in (() if only_link else self._ended)
            if _is_named(name, each.id, each.label)
        ] + [
            (self._history(each), False)
            for each in sessions.values()
            if _is_named(name, each.id, each.spec.label)
        ]
        return [self._describe(each, ended=ended) for each, ended in found[-_DESCRIBED_SESSIONS:]]

    def _describe(self, history: _History, *, ended: bool) -> dict[str, Any]:
        return {
            "id": history.id,
            "label": history.label,
            "ended": ended,
            "causes": dict(history.causes.most_common()),
            "recent": [
                {
                    "index": late.index,
                    "ago_s": self._out.now - late.at,
                    "late_s": late.late_s,
                    "cause": late.cause,
                    "worker": late.worker,
                    "batch_size": late.batch_size,
                }
                for late in history.recent
            ],
        }

    def _timeline(self, session: Session) -> Timeline:
        if session not in self._timelines:
            model, buffer_chunks = session.model, self._hub.settings.buffer_chunks
            rate = session.spec.rate or model.rate
            self._timelines[session] = Timeline(rate, model.chunk_items, buffer_chunks)
        return self._timelines[session]

    def _history(self, session: Session) -> _History:
        return self._histories.get(session) or _History(session.id, session.spec.label)

    def _keep(self, session: Session, late: Late) -> None:
        history = self._histories[session] = self._history(session)
        history.causes[late.cause] += 1
        history.recent.append(late)
        self._hub.counters[f"late_{late.cause}"] += 1
        announce_late(session, late)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        now = self._out.now
        match event:
            case Event.HAND_OFF:
                self._held[session] = ("move", now)
            case Event.LOSE if session.epoch:  # its worker may have been dead for long
                self._held[session] = ("recovery", -math.inf)
            case Event.COMMIT | Event.ABORT if session in self._held:
                cause, since = self._held.pop(session)
                self._timeline(session).note_hold(cause, now, since)
            case Event.RESUME:
                self._timeline(session).note_hold("client", now)
            case Event.END:
                if session.epoch:
                    self._ended.append(self._history(session))
                for table in (self._timelines, self._histories, self._held):
                    table.pop(session, None)


def _is_named(name: str, session_id: str, label: str) -> bool:
    return name == session_id or (bool(label) and name == normalize("NFC", label))
