"""DreamX-World in plain eager PyTorch, with a camera of its own that takes only keys."""

import torch
from torch import Tensor

from tempoact.kernels.dreamx.camera import FOCAL_LENGTHS, USUAL_SPEED
from tempoact.kernels.wan.dims import FRAMES_PER_LATENT
from tempoact.kernels.wan.plain import PlainWorld, Stream


class PlainDreamX(PlainWorld):
    refresh_sigma = 1e-4

    def action(self, keys: Tensor) -> Tensor:
        """How key states [B, 8] move the camera in one video frame: [B, 4, 4]."""
        w, a, s, d, i, j, k, l = USUAL_SPEED * keys.double().T  # noqa: E741
        pitch, yaw, move = keys.new_zeros(3, len(keys), 4, 4, dtype=torch.float64)
        pitch[:, 2, 1], yaw[:, 0, 2] = (i - k).deg2rad(), (l - j).deg2rad()
        move[:, 0, 3], move[:, 2, 3] = 0.05 * (d - a), 0.05 * (w - s)
        turn = torch.matrix_exp(yaw - yaw.mT) @ torch.matrix_exp(pitch - pitch.mT)
        return turn @ torch.matrix_exp(move)

    def _steer_update(
        self, stream: Stream, layer: int, y: Tensor, update: Tensor, action: Tensor
    ) -> Tensor:
        name, tokens = f"blocks.{layer}.cam_self_attn", self.settings.frame_tokens
        latent_frames = range(stream.end, stream.end + y.shape[1] // tokens)
        video_frames = [max(0, FRAMES_PER_LATENT * (frame - 1) + 1) for frame in latent_frames]
        poses = torch.stack([action.matrix_power(n - video_frames[0]) for n in video_frames], 1)
        lens = torch.diag(action.new_tensor([*FOCAL_LENGTHS, 1, 1]))
        projections = (lens @ poses.inverse()).repeat_interleave(tokens, 1)

        def multiply(matrices: Tensor, x: Tensor) -> Tensor:
            return (torch.unflatten(x, -1, (-1, 4)) @ matrices.to(x).mT).flatten(2)

        q, k, v = (self._linear(f"{name}.{part}_proj", y) for part in "qkv")
        q = multiply(projections.mT, self._rms(f"{name}.norm_q", q))
        k = multiply(projections.inverse(), self._rms(f"{name}.norm_k", k))
        v = multiply(projections.inverse(), v)
        return update + self._linear(f"{name}.out_proj", multiply(projections, self._mix(q, k, v)))
