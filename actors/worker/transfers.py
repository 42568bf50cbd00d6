"""Moving states out of a worker and into it. Side threads and channels do the copying."""

import logging
from functools import partial
from typing import Any

from tempoact.actors.actor import HUB
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import ChannelFailed
from tempoact.actors.pieces import as_parts, as_payloads
from tempoact.actors.worker.driver import Driver, Envelope
from tempoact.errors import describe
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state import skeletons, snapshot
from tempoact.transport.wire.payload import MAX_HEADER_BYTES

_log = logging.getLogger("tempoact.executor")


class Exporter:
    def __init__(self, model: Model, device: Device, driver: Driver) -> None:
        self._model = model
        self._device = device
        self._driver = driver
        self._fingerprint = model.fingerprint()
        self._warned = False

    def copy_out(self, job: local.CopyOut, current: Tree) -> None:
        """The session does not step until it has the answer, so the copy cannot tear."""

        def failure(error: Exception) -> Envelope:
            self._device.check_after(error)
            if not self._warned:  # a periodic snapshot has nobody else to tell
                self._warned = True
                _log.warning("a state could not be exported: %s", describe(error, "model_error"))
            return job.address, local.CopyFailed(job.transfer, *describe(error, "model_error").args)

        def encode() -> Envelope:
            try:
                parts = snapshot.encode(
                    skeleton, leaves, fingerprint=self._fingerprint, index=job.next_index
                )
            except Exception as error:
                return failure(error)
            return job.address, local.CopiedOut(job.transfer, as_payloads(parts))

        try:
            skeleton, leaves = skeletons.flatten(self._model.export(current))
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
                self._driver.offload("states", encode)
        except Exception as error:
            self._driver.emit([failure(error)])


def stage(job: local.Stage, driver: Driver) -> None:
    """Start to bring a state in. This needs nothing of the executor, which may be busy."""

    def decode() -> Envelope:
        try:
            decoded = snapshot.decode(as_parts(job.pieces), fingerprint=job.fingerprint)
        except Exception as error:
            return job.address, local.Broken(*describe(error, "bad_snapshot").args)
        return job.address, local.Staged(decoded.skeleton, decoded.buffers, decoded.index)

    def received(result: list[Any] | str) -> None:
        if isinstance(result, str):
            _report_channel(driver, job.group or "", result)
        else:
            driver.emit([(job.address, local.Staged(job.skeleton, result))])

    if job.group:
        driver.channels.receive(job.group, skeletons.leaf_bytes(job.skeleton), received)
    else:
        driver.offload("states", decode)


def _report_channel(driver: Driver, group: str, cause: str | None) -> None:
    if cause is not None:
        driver.emit([(HUB, ChannelFailed(group, cause[:500]))])
