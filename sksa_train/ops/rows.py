"""Row-wise arithmetic that floating-point and int8 models share."""

import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.runtime.fusion import fused


def unfused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """A weight with more bits than x keeps them, and the result is rounded once."""
    if weight.dtype == x.dtype:
        return F.rms_norm(x, weight.shape, weight, eps)
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


@fused
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return unfused_rms_norm(x, weight, eps)


@fused
def _add_and_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, unfused_rms_norm(total, weight, eps)


def add_and_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x + update, and its norm."""
    return (x, rms_norm(x, weight, eps)) if update is None else _add_and_norm(x, update, weight, eps)


@fused
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@fused
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def top_experts(probabilities: Tensor, top_k: int) -> Tensor:
    """Likeliest first. The lower index wins a tie, which `topk` does not promise."""
    return probabilities.detach().argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
