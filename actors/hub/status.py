"""The plain document that `client.status()` returns."""

from typing import Any

from tempoact.actors.hub.lifecycle import Lifecycle, Session, State
from tempoact.actors.hub.loads import Loads
from tempoact.actors.hub.moves import Moves, Tally
from tempoact.actors.hub.registry import Registry
from tempoact.actors.hub.workers import Worker

_GAUGES = ("capacity", "max_batch", "waiting", "states", "memory_bytes")
_COUNTS = ("deadline_misses", "graph_fallbacks")


def describe_server(
    hub: Registry, lifecycle: Lifecycle, loads: Loads, moves: Moves, only_link: str | None
) -> dict[str, Any]:
    """With `only_link`, leave out other clients' sessions."""
    model, failure = hub.model if hub.has_model else None, hub.start_failure
    serving = any(worker.ready for worker in hub.workers.values())
    sessions = (lifecycle.by_link.get(only_link, {}) if only_link else lifecycle.sessions).values()
    return {
        "state": "ready" if serving else "loading",
        "error": failure and {"code": failure.code, "message": failure.message},
        "model": model
        and {
            "fingerprint": model.fingerprint,
            "rate": model.rate,
            "chunk_items": model.chunk_items,
        },
        "workers": [_describe_worker(each, loads) for each in hub.workers.values()],
        "sessions": [_describe_session(each, loads, moves) for each in sessions],
        "closed": [
            {"id": each.session, "reason": each.reason, "message": each.message}
            for each in (() if only_link else lifecycle.closed)
        ],
        "counters": dict(hub.counters),
    }


def _describe_worker(worker: Worker, loads: Loads) -> dict[str, Any]:
    totals = loads.totals(worker)
    sizes = [loads.state_bytes(session) for session in worker.sessions.values()]
    if worker.ready is None:
        state = "loading" if worker.restart_at is None else "down"
    elif worker.draining:
        state = "draining" if worker.sessions else "drained"
    else:
        state = "ready"
    return {
        "id": worker.id,
        "pid": worker.join and worker.join.pid,
        "device": worker.ready and worker.ready.device,
        "hardware": worker.ready and worker.ready.hardware,
        "fast_paths": worker.ready.fast_paths if worker.ready else {},
        "state": state,
        "sessions": totals.owned.total(),
        "active": totals.active,
        "slots": loads.slots(worker),
        "state_bytes": max(sizes, default=loads.mean_bytes(worker)),
        "busy_s": worker.busy_s,
        "batch_sizes": {str(size): calls for size, calls in sorted(worker.batch_sizes.items())},
        "modes": dict(worker.modes),
        **{name: getattr(worker.stats, name, 0) for name in _GAUGES + _COUNTS},
    }


def _describe_session(session: Session, loads: Loads, moves: Moves) -> dict[str, Any]:
    if session.state is State.QUEUED:
        state = "queued"
    elif session.owner is None:
        state = "recovering" if session.epoch else "opening"
    elif session.target:
        state = "moving"
    elif session.state is State.SUSPENDED:
        state = "suspended"
    else:
        state = "active" if loads.is_active(session) else "idle"
    return {
        "id": session.id,
        "worker": session.owner and session.owner.id,
        "epoch": session.epoch,
        "state": state,
        "next_index": session.stream.next_index,
        "unacknowledged_inputs": len(session.stream.credit),
        "journal_bytes": session.journal.entries.nbytes,
        "snapshot_index": session.journal.snapshot and session.journal.base_index,
        **vars(moves.tallies.get(session, Tally())),
    }
