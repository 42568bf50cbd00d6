"""The settings that actors obey. docs/configuration.md explains each."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from tempoact.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


@dataclass(frozen=True, kw_only=True)
class Settings:
    workers: NonNegativeInt = 1
    min_workers: PositiveInt | None = None
    max_workers: PositiveInt | None = None
    scale_up_after_s: PositiveFloat = 2.0
    scale_down_after_s: PositiveFloat = 60.0

    max_sessions: PositiveInt = 64
    admission_queue: NonNegativeInt = 0
    admit_by_compute: bool = False
    suspend_after_s: PositiveFloat | None = None

    policy: str = "latency"
    max_batch: Annotated[int, Meta(ge=1, le=256)] = 8
    reserve_s: NonNegativeFloat = 0.05
    buffer_chunks: Annotated[int, Meta(ge=1, le=256)] = 4
    input_window: Annotated[int, Meta(ge=2, le=256)] = 8

    max_message_bytes: Annotated[int, Meta(ge=1024)] = 64 * 2**20
    max_connection_bytes: PositiveInt = 256 * 2**20
    max_messages_per_s: PositiveFloat = 20_000.0

    lease_s: Annotated[float, Meta(ge=0.5)] = 10.0
    worker_timeout_s: Annotated[float, Meta(ge=0.5)] = 5.0
    step_timeout_s: PositiveFloat = 30.0
    transfer_timeout_s: PositiveFloat = 30.0
    recovery_timeout_s: PositiveFloat = 300.0

    journal_bytes: PositiveInt = 64 * 2**20
    rewind_chunks: NonNegativeInt = 32
    snapshot_every_chunks: PositiveInt = 16
    snapshot_bytes_per_s: PositiveFloat = 256e6
    snapshot_store_bytes: PositiveInt = 16 * 2**30

    store_bytes: PositiveInt | None = None
    store_expiry_s: PositiveFloat | None = None
    store_timeout_s: PositiveFloat = 10.0


def first_workers(settings: Settings) -> int:
    """The local workers that a pool starts with."""
    return max(settings.workers, settings.min_workers or 0)
