"""RMSNorm, alone and fused with what comes before or after it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sksa_train.model.attention.rope import Angles, rotate
from sksa_train.model.layers.arithmetic import Arithmetic, Operand
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import GAIN, declare
from sksa_train.ops.rows import rms_norm, unfused_rms_norm
from sksa_train.ops.runtime.fusion import fused


@fused
def _norm_and_rotate(x: Tensor, gain: Tensor | None, eps: float, angles: Angles) -> Tensor:
    return rotate(x if gain is None else unfused_rms_norm(x, gain, eps), angles)


class _Norm(nn.Module):
    def __init__(self, width: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.zero_centered = nn.Parameter(torch.empty(width)), eps, zero_centered
        declare(self, weight=replace(GAIN, start="zeros") if zero_centered else GAIN)

    def gain(self) -> Tensor:
        """What it multiplies by. 1 + weight is at least fp32, since bf16 would round a small weight away."""
        if not self.zero_centered:
            return self.weight
        return self.weight.to(torch.promote_types(self.weight.dtype, torch.float32)) + 1


class RMSNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.gain(), self.eps)


class ResidualNorm(_Norm):
    """The norm before an attention or feed-forward block."""

    def __init__(self, width: int, eps: float, arithmetic: Arithmetic, zero_centered: bool) -> None:
        super().__init__(width, eps, zero_centered)
        self.arithmetic = arithmetic

    def forward(self, x: Tensor, update: Tensor | None, backend: str) -> tuple[Tensor, Operand]:
        """Returns x + update, and its norm."""
        return self.arithmetic.norm(x, update, self.gain(), self.eps, backend)


class HeadNorm(_Norm):
    """One RMSNorm that all heads share, if it is `enabled`, and then RoPE, if there are angles."""

    def __init__(
        self, width: int, eps: float, tp: TensorParallel, zero_centered: bool = False, enabled: bool = True
    ) -> None:
        super().__init__(width, eps, zero_centered)
        self.tp = tp
        if not enabled:
            self.register_parameter("weight", None)

    def forward(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        gain = None if self.weight is None else self.tp.enter(self.gain())
        if angles is not None:
            return _norm_and_rotate(x, gain, self.eps, angles)
        return x if gain is None else rms_norm(x, gain, self.eps)
