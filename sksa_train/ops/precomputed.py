"""Losses that are computed together with their gradients, so nothing large waits for backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class LossWithGradients(NamedTuple):
    loss: Tensor
    gradients: tuple[Tensor | None, ...]

    def attach(self, *inputs: Tensor) -> Tensor:
        """The loss as a differentiable function of the inputs that the gradients belong to."""
        return _Attach.apply(self, *inputs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: LossWithGradients, *inputs: Tensor) -> Tensor:
        # Not `save_for_backward`: recompute would drop these and run the layer up to here again.
        ctx.gradients = result.gradients
        return result.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The scale stays in fp32 until the product: 1 / tokens is not a 16-bit number.
        return None, *(None if g is None else g.to(grad.dtype) * grad for g in ctx.gradients)
