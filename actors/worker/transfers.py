"""Moving states out of a worker and into it. Side threads and channels do the copying."""

import logging
from functools import partial
from typing import Any, Protocol

import numpy as np

from tempoact.actors.actor import HUB
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import ChannelFailed
from tempoact.actors.pieces import as_parts, as_payloads
from tempoact.actors.worker.driver import Driver, Envelope, SideTask, SideThread
from tempoact.actors.worker.verifier import Notes
from tempoact.errors import Error, describe
from tempoact.kernels.device.backends import Device, is_out_of_memory
from tempoact.kernels.model import Tree
from tempoact.kernels.state import skeletons, snapshot
from tempoact.kernels.state.leaves import Leaf, LeafSpec, clone, host_buffer
from tempoact.kernels.state.snapshot import Encoder
from tempoact.transport.wire.payload import MAX_HEADER_BYTES

LARGE_BYTES = 16 * 2**20  # less is copied and hashed within a few hundredths of a second

_log = logging.getLogger("tempoact.executor")


class _Exports(Protocol):
    def export(self, state: Tree, /) -> Tree: ...


class Exporter:
    def __init__(self, model: _Exports, device: Device, driver: Driver, fingerprint: str) -> None:
        self._model = model
        self._device = device
        self._driver = driver
        self._fingerprint = fingerprint
        self._warned = False

    def copy_out(self, job: local.CopyOut, current: Tree, notes: Notes | None = None) -> None:
        """The session does not step until it has an answer, so the copy cannot tear."""
        try:
            skeleton, leaves = skeletons.flatten(self._model.export(current))
            skeleton = skeletons.with_notes(skeleton, notes or Notes())
            self._device.wait()
            channels = self._driver.channels
            if (
                job.group
                and len(skeleton.encode()) <= MAX_HEADER_BYTES
                and channels.carries(skeleton)
            ):
                channels.send(job.group, leaves, partial(_report_channel, self._driver, job.group))
                self._driver.emit([(job.address, local.CopiedOut(job.transfer, [], skeleton))])
            else:
                encoder = Encoder(skeleton, fingerprint=self._fingerprint, index=job.next_index)
                self._start_snapshot(job, encoder, leaves)
        except Exception as error:
            self._driver.emit([self._failure(job, error)])

    def _start_snapshot(self, job: local.CopyOut, encoder: Encoder, leaves: list[Leaf]) -> None:
        def release_session() -> None:
            self._driver.emit([(job.address, local.Copied(job.transfer))])

        def fill(source: list[Leaf]) -> np.ndarray:
            buffer = self._choose_buffer(job, encoder.nbytes)
            encoder.fill(buffer, source)
            return buffer

        def seal(buffer: np.ndarray) -> Envelope:
            return job.address, local.CopiedOut(job.transfer, as_payloads(encoder.seal(buffer)))

        def copy_small() -> Envelope:
            buffer = fill(leaves)
            release_session()
            return seal(buffer)

        def copy_large() -> None:
            buffer = fill(leaves)
            release_session()
            self._offload(job, "large states", lambda: seal(buffer))

        if encoder.nbytes < LARGE_BYTES:
            self._offload(job, "small states", copy_small)
        elif clones := self._clone_on_device(encoder.specs, leaves):
            release_session()
            self._offload(job, "large states", lambda: seal(fill(clones)))
        else:
            self._offload(job, "large copies", copy_large)

    def _choose_buffer(self, job: local.CopyOut, nbytes: int) -> np.ndarray:
        prepared: np.ndarray | None = job.buffer
        if prepared is not None and nbytes <= prepared.size <= 2 * nbytes:
            return prepared
        return host_buffer(nbytes) if nbytes < LARGE_BYTES else self._driver.buffers.take(nbytes)

    def _clone_on_device(self, specs: list[LeafSpec], leaves: list[Leaf]) -> list[Leaf] | None:
        """Far quicker than a copy to the host. torch's allocator reuses the memory each time."""
        device_bytes = sum(spec.nbytes for spec in specs if spec.on_accelerator)
        host_bytes = sum(spec.nbytes for spec in specs) - device_bytes  # the executor copies these
        if host_bytes >= LARGE_BYTES or not self._device.has_room_to_copy(device_bytes):
            return None
        try:
            clones = [clone(leaf) for leaf in leaves]
        except Exception as error:
            if is_out_of_memory(error):
                return None
            raise
        self._device.wait()
        return clones

    def _offload(self, job: local.CopyOut, side_thread: SideThread, task: SideTask) -> None:
        def guarded() -> Envelope | None:
            try:
                return task()
            except Exception as error:
                return self._failure(job, error)

        self._driver.offload(side_thread, guarded)

    def _failure(self, job: local.CopyOut, error: Exception) -> Envelope:
        self._device.check_after(error)
        failure = describe(error, "model_error")
        if not self._warned:  # a periodic snapshot has nobody else to tell
            self._warned = True
            _log.warning("a state could not be exported: %s", failure)
        return job.address, local.CopyFailed(job.transfer, *failure.args)


def prepare_copy(job: local.PrepareCopy, driver: Driver) -> None:
    def prepare() -> Envelope:
        try:
            buffer = driver.buffers.prepare(job.nbytes)
        except (Error, OSError):  # the copy itself will try again, and report the cause
            buffer = None
        return job.address, local.CopyPrepared(buffer)

    driver.offload("large states", prepare)


def stage(job: local.Stage, driver: Driver) -> None:
    """Start to bring a state in. This needs nothing of the executor, which may be busy."""

    def decode() -> Envelope:
        try:
            parts = as_parts(job.pieces)
            saved_by = snapshot.read_fingerprint(parts)
            is_taken = job.is_carried or saved_by in job.accepted
            decoded = snapshot.decode(parts, fingerprint=saved_by if is_taken else job.fingerprint)
        except Exception as error:
            return job.address, local.Broken(*describe(error, "bad_snapshot").args)
        staged = local.Staged(decoded.skeleton, decoded.buffers, decoded.index)
        staged.meets_other_weights = not job.accepted.get(saved_by, saved_by == job.fingerprint)
        return job.address, staged

    def received(result: list[Any] | str) -> None:
        if isinstance(result, str):
            _report_channel(driver, job.group or "", result)
        else:
            driver.emit([(job.address, local.Staged(job.skeleton, result))])

    if job.group:
        driver.channels.receive(job.group, skeletons.leaf_bytes(job.skeleton), received)
    else:
        is_large = sum(piece.nbytes for piece in job.pieces) >= LARGE_BYTES
        driver.offload("large states" if is_large else "small states", decode)


def _report_channel(driver: Driver, group: str, cause: str | None) -> None:
    if cause is not None:
        driver.emit([(HUB, ChannelFailed(group, cause[:500]))])
