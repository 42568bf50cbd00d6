"""The executor's side of moving states: it asks the model, and others do the copying."""

import logging
from typing import Any

from tempoact.actors.actor import HUB
from tempoact.actors.messages import local
from tempoact.actors.messages.cluster import ChannelFailed
from tempoact.actors.pieces import as_parts, as_payloads
from tempoact.actors.worker.edge import Edge, Envelope
from tempoact.errors import Error, describe
from tempoact.kernels.device.backends import Device
from tempoact.kernels.model import Model, Tree
from tempoact.kernels.state import skeletons, snapshot
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import MAX_HEADER_BYTES

_log = logging.getLogger("tempoact.executor")


class Transfers:
    def __init__(self, model: Model, device: Device, edge: Edge) -> None:
        self._model = model
        self._device = device
        self._edge = edge
        self._fingerprint = model.fingerprint()
        self._warned = False
        # Another thread fills each list with (skeleton, buffers), unless it was discarded first.
        self._staged: dict[str, list[tuple[str, list[Any]]]] = {}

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
            channels = self._edge.channels
            if (
                job.group
                and len(skeleton.encode()) <= MAX_HEADER_BYTES
                and channels.carries(skeleton)
            ):
                group = job.group
                channels.send(group, leaves, lambda cause: self._report_channel(group, cause))
                self._edge.emit([(job.address, local.CopiedOut(job.transfer, [], skeleton))])
            else:
                self._edge.offload("states", encode)
        except Exception as error:
            self._edge.emit([failure(error)])

    def stage(self, job: Message) -> None:
        """Called on the loop, so that a state arrives while the executor is busy with others."""
        if isinstance(job, local.Stage):
            self._start_staging(job)
        elif isinstance(job, local.Free):
            self._staged.pop(job.address, None)

    def _start_staging(self, job: local.Stage) -> None:
        arrival = self._staged[job.address] = []

        def decode() -> Envelope:
            try:
                decoded = snapshot.decode(as_parts(job.pieces), fingerprint=self._fingerprint)
            except Exception as error:
                return job.address, local.Broken(*describe(error, "bad_snapshot").args)
            arrival.append((decoded.skeleton, decoded.buffers))
            return job.address, local.Staged(decoded.index)

        def received(result: list[Any] | str) -> None:
            if isinstance(result, str):
                self._report_channel(job.group or "", result)
            else:
                arrival.append((job.skeleton, result))
                self._edge.emit([(job.address, local.Staged(0))])

        if job.group:
            self._edge.channels.receive(job.group, skeletons.leaf_bytes(job.skeleton), received)
        else:
            self._edge.offload("states", decode)

    def restore(self, address: str) -> Tree:
        arrival = self._staged.pop(address, None)
        if arrival is None:
            raise Error("closed", "the session has left")
        ((skeleton, buffers),) = arrival
        return self._model.restore(skeletons.unflatten(skeleton, buffers, self._device.name))

    def _report_channel(self, group: str, cause: str | None) -> None:
        if cause is not None:
            self._edge.emit([(HUB, ChannelFailed(group, cause[:500]))])
