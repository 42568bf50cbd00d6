"""The plain document that `client.status()` returns."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from tempoact.actors.hub.copies.moves import Tally
from tempoact.actors.hub.core.loads import Loads
from tempoact.actors.hub.core.members import Session, Worker
from tempoact.actors.hub.core.states import TRANSITIONS, Event, State
from tempoact.actors.hub.core.versions import Version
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
        "started_at": pools.term.number / 1000,
        "error": failure and {"code": failure.code, "message": failure.message},
        "model": _describe_model(first.current.model) if first.versions else None,
        "models": {name: _describe_pool(pool) for name, pool in pools.items()},
        "workers": [_describe_worker(each, pools[each.pool].loads) for each in pools.workers()],
        "sessions": [x for pool in pools.values() for x in _describe_sessions(pool, only_link)],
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


def _describe_sessions(pool: Pool, only_link: str | None) -> Iterator[dict[str, Any]]:
    hub, lifecycle, loads = pool.registry, pool.lifecycle, pool.loads

    @cache  # since most sessions are alike
    def with_room(version: Version, nbytes: int, rows: int) -> list[Worker]:
        return [x for x in hub.in_service(version) if loads.free_slots(x, nbytes, rows) > 0]

    for session in (
        lifecycle.by_link.get(only_link, {}) if only_link else lifecycle.sessions
    ).values():
        targets = [
            worker.id
            for version in hub.versions
            if Event.HAND_OFF in TRANSITIONS[session.state] and session.may_go_to(version)
            for worker in with_room(version, loads.state_bytes(session, version), session.spec.rows)
            if worker is not session.owner
        ]
        tally = pool.moves.tallies.get(session, Tally())
        yield _describe_session(session, loads) | {"may_move_to": targets, **vars(tally)}


def _describe_model(model: ModelInfo) -> dict[str, Any]:
    return {"fingerprint": model.fingerprint, "rate": model.rate, "chunk_items": model.chunk_items}


def _describe_pool(pool: Pool) -> dict[str, Any]:
    hub = pool.registry
    ready = Counter(worker.version for worker in hub.workers.values() if worker.ready)
    return {
        "state": "ready" if hub.is_ready else "loading",
        "capacity": _capacity(pool),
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


def _capacity(pool: Pool) -> int:
    """The sessions that it has admitted, and those that it has room for now."""
    hub, loads, admission = pool.registry, pool.loads, pool.placement.admission
    admitted = len(pool.lifecycle.sessions) - admission.queued
    workers = hub.in_service(hub.current) if hub.versions else []
    free = sum(loads.slots(worker) - loads.used_slots(worker) for worker in workers)
    promised = admission.unplaced(hub.current) if workers else 0
    return admitted + max(0, min(free - promised, hub.settings.max_sessions - admitted))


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
        "incarnation": worker.incarnation,
        "failure": worker.failure and worker.failure.message,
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


def _describe_session(session: Session, loads: Loads) -> dict[str, Any]:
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
    }
