"""ABot-World's two families in plain eager PyTorch."""

from torch import Tensor
from torch.nn import functional as F

from tempoact.kernels.wan.plain import PlainWorld, Stream


class PlainAbot(PlainWorld):
    def action(self, keys: Tensor) -> Tensor:
        """What key states [B, 8] add to the tokens of every frame: [B, rows·columns, dim]."""
        inputs = self.weights["act_control_adapter.conv.weight"].shape[1]
        channels = keys.repeat_interleave(inputs // keys.shape[1], 1)
        image = channels[..., None, None].expand(-1, -1, *self.settings.latent_size)
        y = self._conv("act_control_adapter.conv", image, stride=2)
        hidden = self._conv("act_control_adapter.residual_blocks.0.conv1", y, padding=1).relu()
        y = y + self._conv("act_control_adapter.residual_blocks.0.conv2", hidden, padding=1)
        return y.flatten(2).mT

    def _steer_tokens(self, tokens: Tensor, action: Tensor) -> Tensor:
        return tokens + action[:, None]

    def _conv(self, name: str, x: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
        return F.conv2d(x, *self._parameters(name), stride, padding)


class PlainIris(PlainAbot):
    prefills = True

    def _read_text(self, stream: Stream, layer: int, x: Tensor) -> Tensor:
        skipped = stream.references.shape[1]
        return F.pad(super()._read_text(stream, layer, x)[:, skipped:], (0, 0, skipped, 0))
