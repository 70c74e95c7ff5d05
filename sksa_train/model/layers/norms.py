"""RMSNorm, fused with what comes before or after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.attention.rope import Angles, rotate
from sksa_train.model.layers.factory import Operand, Parts
from sksa_train.ops.rows import rms_norm
from sksa_train.ops.runtime.fusion import fused


@fused
def _norm_and_rotate(x: Tensor, weight: Tensor | None, eps: float, angles: Angles) -> Tensor:
    return rotate(x if weight is None else F.rms_norm(x, weight.shape, weight, eps), angles)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ResidualNorm(nn.Module):
    """The norm before an attention or MLP block."""

    def __init__(self, width: int, eps: float, parts: Parts) -> None:
        super().__init__()
        self.weight, self.eps, self.parts = nn.Parameter(torch.empty(width)), eps, parts

    def forward(self, x: Tensor, update: Tensor | None, backend: str) -> tuple[Tensor, Operand]:
        """x + update, and its norm."""
        return self.parts.norm(x, update, self.weight, self.eps, backend)


class HeadNorm(nn.Module):
    """One RMSNorm shared by all heads, if the architecture has it; then RoPE, if given angles."""

    def __init__(self, width: int, eps: float, parts: Parts, enabled: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width)) if enabled else None
        self.eps, self.parts = eps, parts

    def forward(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        weight = None if self.weight is None else self.parts.enter(self.weight)
        if angles is not None:
            return _norm_and_rotate(x, weight, self.eps, angles)
        return x if weight is None else rms_norm(x, weight, self.eps)
