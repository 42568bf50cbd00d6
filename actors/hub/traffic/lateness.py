"""Counts late chunks, and keeps each session's recent ones, also after the session has ended."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

from tempoact.actors.actor import OBSERVER
from tempoact.actors.hub.core.announcements import announce_late
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.registry import Registry
from tempoact.actors.hub.core.states import Event
from tempoact.actors.hub.core.timeline import Late
from tempoact.actors.messages import client, cluster
from tempoact.actors.messages.cluster import LateCause
from tempoact.errors import Error

_RECENT_CHUNKS = 32  # of each session
_ENDED_SESSIONS = 256
_DESCRIBED_SESSIONS = 64  # any number may share a label
_WORKERS_CAUSES = ("queue", "model", "encoding")  # which count as its deadline misses


@dataclass
class _History:
    id: str
    label: str
    causes: Counter[LateCause] = field(default_factory=Counter)
    recent: deque[Late] = field(default_factory=lambda: deque(maxlen=_RECENT_CHUNKS))


class Lateness:
    def __init__(self, registry: Registry, lifecycle: Lifecycle) -> None:
        self._hub = registry
        self._out = registry.out
        self._lifecycle = lifecycle
        self._histories: dict[Session, _History] = {}  # of those that have had a late chunk
        self._ended = deque[_History](maxlen=_ENDED_SESSIONS)
        self._held: dict[Session, LateCause] = {}
        lifecycle.listeners.append(self._hear)

    def note_chunk(self, session: Session, made: cluster.Made) -> None:
        assert session.owner is not None
        rate = session.spec.rate or session.model.rate
        chunk_s, timeline = session.model.chunk_items / rate, session.ledger.timeline
        for late in timeline.note_chunk(made, session.owner.id, rate, chunk_s, self._out.now):
            # This is a step's. Only a client that has named its pace has given it a deadline.
            self._keep(session, late, has_deadline=bool(session.spec.rate or session.spec.control))

    def note_report(self, session: Session, report: client.Report) -> None:
        found, delivered = session.ledger.timeline.note_report(report, self._out.now)
        for late in found:
            self._keep(session, late, has_deadline=True)
        if delivered:
            self._out.send(OBSERVER, delivered)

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
            # The session's id.
            "id": history.id,
            # Its label.
            "label": history.label,
            # Whether it has ended.
            "ended": ended,
            # The number of its late chunks, by cause. See docs/monitoring.md.
            "causes": dict(history.causes.most_common()),
            # Its last 32 late chunks. Each has its `index`, `ago_s`, `late_s`, `cause`, `worker`
            # and `batch_size`.
            "recent": [
                {
                    "index": late.chunk_index,
                    "ago_s": self._out.now - late.at,
                    "late_s": late.late_s,
                    "cause": late.cause,
                    "worker": late.worker,
                    "batch_size": late.batch_size,
                }
                for late in history.recent
            ],
        }

    def _history(self, session: Session) -> _History:
        return self._histories.get(session) or _History(session.id, session.spec.label)

    def _keep(self, session: Session, late: Late, *, has_deadline: bool) -> None:
        history = self._histories[session] = self._history(session)
        history.causes[late.cause] += 1
        history.recent.append(late)
        self._hub.counters[f"late_{late.cause}"] += 1
        if has_deadline and late.cause in _WORKERS_CAUSES:
            self._hub.counters["deadline_misses"] += 1
            if worker := self._hub.workers.get(late.worker):
                worker.deadline_misses += 1
        announce_late(session, late)

    def _hear(self, session: Session, event: Event, _: Error | None) -> None:
        match event:
            case Event.HAND_OFF:
                self._held[session] = "move"
            case Event.LOSE if session.epoch:
                self._held[session] = "recovery"
            case Event.COMMIT | Event.ABORT if session in self._held:
                session.ledger.timeline.held_by = self._held.pop(session)
            case Event.RESUME:
                session.ledger.timeline.held_by = "client"
            case Event.END:
                if session.epoch:
                    self._ended.append(self._history(session))
                for table in (self._histories, self._held):
                    table.pop(session, None)


def _is_named(name: str, session_id: str, label: str) -> bool:
    return name == session_id or (bool(label) and name == normalize("NFC", label))
