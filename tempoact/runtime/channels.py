"""Tensor channels as the executor sees them, for a worker that may not have torch."""

import ipaddress
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tempoact.errors import Error
from tempoact.kernels.state import skeletons

if TYPE_CHECKING:
    from tempoact.transport.tensors.channels import TensorChannels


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

        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise Error("bad_config", f"'link_host' must be an IP address, not {host!r}") from None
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
