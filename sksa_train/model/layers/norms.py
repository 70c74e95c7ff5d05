"""RMSNorm, alone and fused with what comes before or after it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.attention.rope import Angles, rotate
from sksa_train.model.layers.arithmetic import Arithmetic, Operand
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import GAIN, declare
from sksa_train.ops.rows import rms_norm
from sksa_train.ops.runtime.fusion import fused


@fused
def _norm_and_rotate(x: Tensor, gain: Tensor | None, eps: float, angles: Angles) -> Tensor:
    return rotate(x if gain is None else F.rms_norm(x, gain.shape, gain, eps), angles)


class _Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(width)), eps
        declare(self, weight=GAIN)


class RMSNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ResidualNorm(_Norm):
    """The norm before an attention or feed-forward block."""

    def __init__(self, width: int, eps: float, arithmetic: Arithmetic) -> None:
        super().__init__(width, eps)
        self.arithmetic = arithmetic

    def forward(self, x: Tensor, update: Tensor | None, backend: str) -> tuple[Tensor, Operand]:
        """Returns x + update, and its norm."""
        return self.arithmetic.norm(x, update, self.weight, self.eps, backend)


class HeadNorm(_Norm):
    """One RMSNorm that all heads share, if it is `enabled`, and then RoPE, if there are angles."""

    def __init__(self, width: int, eps: float, tp: TensorParallel, enabled: bool = True) -> None:
        super().__init__(width, eps)
        self.tp = tp
        if not enabled:
            self.register_parameter("weight", None)

    def forward(self, x: Tensor, angles: Angles | None = None) -> Tensor:
        gain = None if self.weight is None else self.tp.enter(self.weight)
        if angles is not None:
            return _norm_and_rotate(x, gain, self.eps, angles)
        return x if gain is None else rms_norm(x, gain, self.eps)
