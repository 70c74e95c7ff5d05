"""The indexer's loss: KL from the pooled attention of its layer to the softmax of its scores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from sksa_train.ops.backend import kernels_for
from sksa_train.ops.visibility import Candidates, Indexer, Teacher


class LossWithGradients(NamedTuple):
    """A loss computed together with its gradients, so that nothing large waits for backward."""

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


@torch.no_grad()
def indexer_kl(
    teacher: Teacher, indexer: Indexer, candidates: Candidates, routes: Tensor | None, backend: str = "auto"
) -> LossWithGradients:
    """The KL summed over rows, with gradients for the indexer's query, key and weight.

    Each row's two distributions cover its `routes`, or all its candidates when there are none.
    """
    kernels = kernels_for(backend, indexer.query)
    if not len(indexer.query) or not len(indexer.key):
        zero = indexer.query.new_zeros((), dtype=torch.float32)
        return LossWithGradients(zero, tuple(map(torch.zeros_like, indexer)))
    loss, *gradients = kernels.kl_and_gradients(teacher, indexer, candidates, routes)
    return LossWithGradients(loss, tuple(gradients))
