"""RMSNorm, fused with what comes before or after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.parts import Parts
from sksa_train.model.rope import Angles, rotate
from sksa_train.ops.fusion import fused


@fused
def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@fused
def _add_and_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, F.rms_norm(total, weight.shape, weight, eps)


@fused
def _norm_and_rotate(x: Tensor, weight: Tensor | None, eps: float, angles: Angles) -> Tensor:
    return rotate(x if weight is None else F.rms_norm(x, weight.shape, weight, eps), angles)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return _norm(x, self.weight, self.eps)


class ResidualNorm(RMSNorm):
    def forward(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """x + update, and its norm."""
        return _add_and_norm(x, update, self.weight, self.eps)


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
        return x if weight is None else _norm(x, weight, self.eps)
