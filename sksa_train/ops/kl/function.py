"""The indexer's loss: KL from the pooled attention of its layer to the softmax of its scores."""

import torch
from torch import Tensor

from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.runtime.backend import is_repeatable, kernels_for
from sksa_train.ops.visibility import Candidates, Indexer, Teacher


@torch.no_grad()
def indexer_kl(
    teacher: Teacher,
    indexer: Indexer,
    candidates: Candidates,
    routes: Tensor | None,
    backend: str = "auto",
    deterministic: bool = False,
) -> LossWithGradients:
    """The KL summed over rows, with gradients for the indexer's query, key and weight.

    Each row's two distributions cover its `routes`, or all its candidates when there are none.
    """
    kernels = kernels_for(backend, indexer.query)
    if not len(indexer.query) or not len(indexer.key):
        zero = indexer.query.new_zeros((), dtype=torch.float32)
        return LossWithGradients(zero, tuple(map(torch.zeros_like, indexer)))
    loss, *gradients = kernels.kl_and_gradients(teacher, indexer, candidates, routes, is_repeatable(deterministic))
    return LossWithGradients(loss, tuple(gradients))
