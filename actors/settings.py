"""The settings that actors obey."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tempoact.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


@dataclass(frozen=True, kw_only=True)
class Settings:
    workers: NonNegativeInt = 1
    """How many workers the server starts, and restarts if they fail. With 0, the hub has only those
    that join it. See docs/server.md#workers."""
    min_workers: PositiveInt | None = None
    """The fewest workers under autoscaling. Setting either bound turns autoscaling on, and the
    other bound then defaults to `workers`."""
    max_workers: PositiveInt | None = None
    """The most workers under autoscaling."""
    scale_up_after_s: PositiveFloat = 2.0
    """How long another worker must be needed before it is started."""
    scale_down_after_s: PositiveFloat = 60.0
    """How long a worker must be unneeded before it is stopped."""

    max_sessions: PositiveInt = 64
    """The most admitted sessions on all workers together, including idle and suspended ones."""
    admission_queue: NonNegativeInt = 0
    """How many sessions may wait for room. With 0, they are refused at once."""
    admit_by_compute: bool = False
    """Whether to admit only as many sessions as the workers can stream in real time."""
    suspend_after_s: PositiveFloat | None = None
    """How long after its last input an idle session's state moves to host memory. By default, it
    never does."""

    policy: str = "latency"
    """What the scheduler favours: `"latency"` for quick reactions, or `"throughput"` for full
    batches."""
    max_batch: Annotated[int, Meta(ge=1, le=256)] = 8
    """The most sessions in one call of the model. With 1, streams repeat bit for bit."""
    reserve_s: NonNegativeFloat = 0.05
    """The least playing time that a client should have left when its next chunk arrives, up to a
    quarter of a chunk. A stream keeps more if its link has jitter."""
    buffer_chunks: Annotated[int, Meta(ge=1, le=256)] = 4
    """How many of a session's chunks may be in flight, and how many its client buffers."""
    input_window: Annotated[int, Meta(ge=2, le=256)] = 8
    """How many of a session's inputs may be unacknowledged."""

    max_message_bytes: Annotated[int, Meta(ge=1024)] = 64 * 2**20
    """The largest `init`, input or output."""
    max_connection_bytes: PositiveInt = 256 * 2**20
    """The most that one connection's undelivered chunks may take, over all its sessions."""
    max_messages_per_s: PositiveFloat = 20_000.0
    """The message rate that each client's connection may reach."""

    lease_s: Annotated[float, Meta(ge=0.5)] = 10.0
    """How long the hub and a client wait for a sign of life from each other."""
    worker_timeout_s: Annotated[float, Meta(ge=0.5)] = 5.0
    """How long a worker's process may be silent before it counts as dead. A model call that holds
    the GIL does not count as silence."""
    step_timeout_s: PositiveFloat = 30.0
    """The longest that a call into the model may take during traffic, before the worker counts as
    hung. Time in which its process is paused does not count."""
    transfer_timeout_s: PositiveFloat = 30.0
    """The time limit for a transfer over a tensor channel, and for a migration to start. A whole
    handoff gets twice this."""
    recovery_timeout_s: PositiveFloat = 300.0
    """How long an admitted session may wait for a worker before it is lost, and how long a
    restore's upload may stall."""

    journal_bytes: PositiveInt = 64 * 2**20
    """The most that each session's journal may take. The journal holds the inputs or records from
    which a lost state is built again."""
    rewind_chunks: NonNegativeInt = 32
    """How many chunks a fork or a save can go back, if the model has records."""
    snapshot_every_chunks: PositiveInt = 16
    """The number of chunks between a session's snapshots. They are also at least a second apart, or
    five for a vector with a journal, and a half-full journal brings one sooner. A model whose
    `recovery` is `"rebuild"` or `"reopen"` takes none."""
    snapshot_bytes_per_s: PositiveFloat = 256e6
    """The bandwidth for periodic snapshots. A state shares it only with those within a factor of 16
    of its size, and states that need over a second of it go one at a time. Saves, forks and
    handoffs do not wait for it."""
    snapshot_store_bytes: PositiveInt = 16 * 2**30
    """The memory in which the hub keeps snapshots."""

    store_bytes: PositiveInt | None = None
    """The size of all stored sessions at which new names are refused."""
    store_expiry_s: PositiveFloat | None = None
    """How long a stored session is kept after anyone last held it. By default, it is kept for good.
    A hub deletes nothing in its first ten minutes. This key needs `store`, and must be at least
    `lease_s`."""
    store_timeout_s: PositiveFloat = 10.0
    """How long a named session waits for a store that makes no progress."""


def first_workers(settings: Settings) -> int:
    """The local workers that a pool starts with."""
    return max(settings.workers, settings.min_workers or 0)
