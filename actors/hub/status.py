"""The plain document that `client.status()` returns. The reference quotes each key's comment."""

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


def describe_server(
    pools: Pools, only_link: str | None, late_chunks_of: str | None
) -> dict[str, Any]:
    """With `only_link`, leave out other clients' sessions."""
    first, hubs = pools.first.registry, [pool.registry for pool in pools.values()]
    failure = next((hub.start_failure for hub in hubs if hub.start_failure), None)
    status: dict[str, Any] = {
        # `"ready"` if any worker has loaded its model, and otherwise `"loading"`.
        "state": "ready" if any(hub.is_ready for hub in hubs) else "loading",
        # When the hub started, in seconds of Unix time.
        "started_at": pools.term.number / 1000,
        # The `code` and `message` of a worker's failure to start, or `None`.
        "error": failure and {"code": failure.code, "message": failure.message},
        # The first model's `fingerprint`, `rate` and `chunk_items`, or `None` before it has loaded.
        "model": _describe_model(first.current.model) if first.versions else None,
        # Each model, by its name.
        "models": {name: _describe_pool(pool) for name, pool in pools.items()},
        # A list of the workers.
        "workers": [_describe_worker(each, pools[each.pool].loads) for each in pools.workers()],
        # A list of the sessions. A key with the role `client` sees only its own connection's.
        "sessions": [x for pool in pools.values() for x in _describe_sessions(pool, only_link)],
        # The `id`, `reason` and `message` of the last 256 sessions to end in each pool. It is empty
        # for the role `client`.
        "closed": [
            {"id": each.session, "reason": each.reason, "message": each.message}
            for pool in (() if only_link else pools.values())
            for each in pool.lifecycle.closed
        ],
        # Counts since the hub started. Each is absent while it is 0.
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
        yield _describe_session(session, loads, pool.moves.tallies.get(session, Tally()), targets)


def _describe_model(model: ModelInfo) -> dict[str, Any]:
    return {"fingerprint": model.fingerprint, "rate": model.rate, "chunk_items": model.chunk_items}


def _describe_pool(pool: Pool) -> dict[str, Any]:
    hub = pool.registry
    ready = Counter(worker.version for worker in hub.workers.values() if worker.ready)
    return {
        # `"ready"` if any of its workers has loaded, and otherwise `"loading"`.
        "state": "ready" if hub.is_ready else "loading",
        # The sessions that it has admitted, and those that it has room for now.
        "capacity": _capacity(pool),
        # How many of its average workers its sessions would fill, counting those that wait.
        "demand_workers": pool.demand.workers(),
        # A list of its versions. Each has its `fingerprint`, `rate` and `chunk_items`, whether it
        # is `current`, and its numbers of `workers` and `sessions`.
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
    hub, loads, admission = pool.registry, pool.loads, pool.placement.admission
    admitted = len(pool.lifecycle.sessions) - admission.queued
    workers = hub.in_service(hub.current) if hub.versions else []
    free = sum(loads.slots(worker) - loads.used_slots(worker) for worker in workers)
    promised = admission.unplaced(hub.current) if workers else 0
    return admitted + max(0, min(free - promised, hub.settings.max_sessions - admitted))


def _describe_worker(worker: Worker, loads: Loads) -> dict[str, Any]:
    totals, stats = loads.totals(worker), worker.stats
    sizes = [loads.state_bytes(session) for session in worker.sessions.values()]
    return {
        # Its id. Local workers are `w0`, `w1` and so on.
        "id": worker.id,
        # The name of the model that it serves.
        "model": worker.pool,
        # That model's fingerprint.
        "version": worker.ready and worker.ready.model.fingerprint,
        # Its release of tempoact.
        "release": worker.join and worker.join.release,
        # Its process's id, on its own host.
        "pid": worker.join and worker.join.pid,
        # Its device, such as `"cuda:0"`.
        "device": worker.ready and worker.ready.device,
        # The name of that device's hardware.
        "hardware": worker.ready and worker.ready.hardware,
        # Its model's attribute `fast_paths`.
        "fast_paths": worker.ready.fast_paths if worker.ready else {},
        # One of `loading`, `ready`, `draining` and `drained`, or `down` until it is restarted.
        "state": worker.state,
        # A number that grows when the server starts it again, or 0 if it was started separately.
        "incarnation": worker.incarnation,
        # Why it failed, while it is down.
        "failure": worker.failure and worker.failure.message,
        # The number of sessions that it owns.
        "sessions": totals.owned.total(),
        # How many of those want chunks.
        "active": totals.active,
        # How many states of its mean size it has room for.
        "slots": loads.slots(worker),
        # The size of its largest state.
        "state_bytes": max(sizes, default=loads.mean_bytes(worker)),
        # The time that it has spent in `step` and `commit`.
        "busy_s": worker.busy_s,
        # The number of its calls, by batch size.
        "batch_sizes": {str(size): calls for size, calls in sorted(worker.batch_sizes.items())},
        # The number of its calls, by how they ran: `eager`, `graph` or `fallback`.
        "modes": dict(worker.modes),
        # The chunks that were late because of it.
        "deadline_misses": worker.deadline_misses,
        # Its estimate of how many sessions it can stream in real time, compression included.
        "capacity": stats.capacity if stats else 0,
        # Its largest batch. Running out of memory lowers this, and it grows back by one a minute.
        "max_batch": stats.max_batch if stats else 0,
        # The sessions that wait for a call.
        "waiting": stats.waiting if stats else 0,
        # The states that it holds.
        "states": stats.states if stats else 0,
        # The memory in use on its device. On a CPU, this is its process's resident size.
        "memory_bytes": stats.memory_bytes if stats else 0,
        # The calls that ran eagerly for lack of a CUDA Graph.
        "graph_fallbacks": stats.graph_fallbacks if stats else 0,
    }


def _describe_session(
    session: Session, loads: Loads, tally: Tally, targets: list[str]
) -> dict[str, Any]:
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
        # Its id.
        "id": session.id,
        # The label that it was opened with.
        "label": session.spec.label,
        # Its number of rows if it is a vector, and otherwise `None`.
        "rows": session.spec.rows or None,
        # The name of its model.
        "model": session.spec.model,
        # The fingerprint of the model that made its state.
        "version": session.model.fingerprint,
        # The worker that owns it, or `None` while it has none.
        "worker": session.owner and session.owner.id,
        # A number that grows with every change of its worker.
        "epoch": session.epoch,
        # One of `queued`, `opening`, `active`, `idle`, `moving`, `suspended` and `recovering`.
        "state": state,
        # The index of its next chunk.
        "next_index": session.ledger.next_index,
        # The inputs that count against `input_window`.
        "unacknowledged_inputs": len(session.ledger.credit),
        # The size of its journal.
        "journal_bytes": session.journal.entries.nbytes,
        # The chunk at which its last snapshot resumes, or `None`.
        "snapshot_index": session.journal.snapshot and session.journal.base_index,
        # The other workers that could take it now.
        "may_move_to": targets,
        # How often it has moved.
        "handoffs": tally.handoffs,
        # How its state last moved: `"nccl"`, `"gloo"`, `"records"` or `"zeromq"`, or else `None`.
        "handoff_path": tally.handoff_path,
        # How often it has been rebuilt.
        "recoveries": tally.recoveries,
    }
