"""The settings that actors obey. docs/configuration.md explains each."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    workers: int = 1
    min_workers: int | None = None
    max_workers: int | None = None
    scale_up_after_s: float = 2.0
    scale_down_after_s: float = 60.0

    max_sessions: int = 64
    admission_queue: int = 0
    admit_by_compute: bool = False
    suspend_after_s: float | None = None

    policy: str = "latency"
    max_batch: int = 8
    reserve_s: float = 0.05
    buffer_chunks: int = 4
    input_window: int = 8

    max_message_bytes: int = 64 * 2**20
    max_connection_bytes: int = 256 * 2**20
    max_messages_per_s: float = 20_000.0

    lease_s: float = 10.0
    worker_timeout_s: float = 5.0
    step_timeout_s: float = 30.0
    transfer_timeout_s: float = 30.0
    recovery_timeout_s: float = 300.0

    journal_bytes: int = 64 * 2**20
    snapshot_every_chunks: int = 16
    snapshot_bytes_per_s: float = 256e6
    snapshot_store_bytes: int = 16 * 2**30
