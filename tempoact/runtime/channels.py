"""Tensor channels as the executor sees them, for a worker that may not have torch."""

import logging
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tempoact.config import Config
from tempoact.errors import Error
from tempoact.kernels.state import skeletons
from tempoact.transport.address import LOOPBACK, as_ip

if TYPE_CHECKING:
    from tempoact.transport.tensors.channels import TensorChannels

_log = logging.getLogger("tempoact.worker")


def choose_link(config: Config, host: str) -> tuple[str, str | None]:
    """The IP address for channels, which are not encrypted. If it is loopback, also whose."""
    if (address := as_ip(host)) is None:
        raise Error("bad_config", f"'link_host' must be an IP address, not {host!r}")
    if not address.is_loopback:
        if config.trusted_network:
            return str(address), None
        if config.link_host:
            _log.warning("'link_host' is unused, because 'trusted_network' is not set")
    return str(address) if address.is_loopback else LOOPBACK, f"{socket.gethostname()} {address}"


class StateChannels:
    def __init__(self) -> None:
        self.tensor_channels: TensorChannels | None = None

    def start(
        self, device: str, host: str, timeout_s: float, publish: Callable[[str, str, bytes], None]
    ) -> str | None:
        """Return the back end's name. A model that has not imported torch has no tensors."""
        if "torch" not in sys.modules or not sys.modules["torch"].distributed.is_available():
            return None
        from tempoact.transport.tensors.channels import TensorChannels

        self.tensor_channels = TensorChannels(device, host, timeout_s, publish)
        return self.tensor_channels.backend

    def carries(self, skeleton: str) -> bool:
        return self.tensor_channels is not None and skeletons.has_tensors(skeleton)

    def send(self, group: str, leaves: list[Any], done: Callable[[str | None], None]) -> None:
        assert self.tensor_channels is not None
        self.tensor_channels.send(group, skeletons.as_byte_tensors(leaves), done)

    def receive(
        self, group: str, sizes: list[int], done: Callable[[list[Any] | str], None]
    ) -> None:
        assert self.tensor_channels is not None
        self.tensor_channels.receive(group, sizes, done)
