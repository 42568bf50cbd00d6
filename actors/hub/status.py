"""The plain document that `client.status()` returns."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tempoact.actors.hub.copies.moves import Moves, Tally
from tempoact.actors.hub.core.lifecycle import Lifecycle
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages.cluster import ModelInfo

_STATS = ("capacity", "max_batch", "waiting", "states", "memory_bytes", "graph_fallbacks")


def describe_server(
    pools: Pools, only_link: str | None, late_chunks_of: str | None
) -> dict[str, Any]:
    """With `only_link`, leave out other clients' sessions."""
    first, hubs = pools.first.registry, [pool.registry for pool in pools.values()]
    failure = next((hub.start_failure for hub in hubs if hub.start_failure), None)
    status: dict[str, Any] = {
        "state": "ready" if any(hub.is_ready for hub in hubs) else "loading",
        "error": failure and {"code": failure.code, "message": failure.message},
        "model": _describe_model(first.current.model) if first.versions else None,
        "models": {name: _describe_pool(pool) for name, pool in pools.items()},
        "workers": [_describe_worker(each, pools[each.pool].loads) for each in pools.workers()],
        "sessions": [
            _describe_session(each, pool.loads, pool.moves)
            for pool in pools.values()
            for each in _sessions(pool.lifecycle, only_link)
        ],
        "closed": [
            {"id": each.session, "reason": each.reason, "message": each.message}
            for pool in (() if only_link else pools.values())
            for each in pool.lifecycle.closed
        ],
        "counters": dict(pools.counters),
    }
    if late_chunks_of is not None:
        status["late_chunks"] = [
            each
            for pool in pools.values()
            for each in pool.lateness.describe(late_chunks_of, only_link)
        ]
    return status


def _sessions(lifecycle: Lifecycle, only_link: str | None) -> Iterable[Session]:
    return (lifecycle.by_link.get(only_link, {}) if only_link else lifecycle.sessions).values()


def _describe_model(model: ModelInfo) -> dict[str, Any]:
    return {"fingerprint": model.fingerprint, "rate": model.rate, "chunk_items": model.chunk_items}


def _describe_pool(pool: Pool) -> dict[str, Any]:
    hub = pool.registry
    ready = Counter(worker.version for worker in hub.workers.values() if worker.ready)
    return {
        "state": "ready" if hub.is_ready else "loading",
        "demand_workers": pool.demand.workers(),
        "versions": [
            {
                **_describe_model(version.model),
                "current": version is hub.current,
                "workers": ready[version],
                "sessions": pool.loads.version_totals(version).admitted.total(),
            }
            for version in hub.versions
        ],
    }


def _describe_worker(worker: Worker, loads: Loads) -> dict[str, Any]:
    totals = loads.totals(worker)
    sizes = [loads.state_bytes(session) for session in worker.sessions.values()]
    return {
        "id": worker.id,
        "model": worker.pool,
        "version": worker.ready and worker.ready.model.fingerprint,
        "release": worker.join and worker.join.release,
        "pid": worker.join and worker.join.pid,
        "device": worker.ready and worker.ready.device,
        "hardware": worker.ready and worker.ready.hardware,
        "fast_paths": worker.ready.fast_paths if worker.ready else {},
        "state": worker.state,
        "sessions": totals.owned.total(),
        "active": totals.active,
        "slots": loads.slots(worker),
        "state_bytes": max(sizes, default=loads.mean_bytes(worker)),
        "busy_s": worker.busy_s,
        "batch_sizes": {str(size): calls for size, calls in sorted(worker.batch_sizes.items())},
        "modes": dict(worker.modes),
        "deadline_misses": worker.deadline_misses,
        **{name: getattr(worker.stats, name, 0) for name in _STATS},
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
        "label": session.spec.label,
        "rows": session.spec.rows or None,
        "model": session.spec.model,
        "version": session.model.fingerprint,
        "worker": session.owner and session.owner.id,
        "epoch": session.epoch,
        "state": state,
        "next_index": session.ledger.next_index,
        "unacknowledged_inputs": len(session.ledger.credit),
        "journal_bytes": session.journal.entries.nbytes,
        "snapshot_index": session.journal.snapshot and session.journal.base_index,
        **vars(moves.tallies.get(session, Tally())),
    }
