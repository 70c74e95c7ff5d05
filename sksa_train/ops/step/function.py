"""A decoding step's operators. Each row is another sequence, so no tile of rows has keys to share.

Keys lie in one array, or in `Pages`.
On the kernels, no shape or launch depends on a value on the device, so a CUDA graph can hold a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sksa_train.ops.runtime.backend import uses_triton
from sksa_train.ops.step.pages import Keys
from sksa_train.ops.step.twin import TorchStepAttention, torch_step_routes
from sksa_train.ops.visibility import Candidates, Indexer, Visibility

# From a query [rows, H, d], a key, a value, the layer's visibility, a positive scale and any sink logits [H], to
# [rows, H, dv].
StepAttention = Callable[..., Tensor]


def step_attention(visibility: Visibility, key: Keys, backend: str = "auto") -> StepAttention:
    """Serves every layer that has these spans and candidates.

    Of one array, row i reads only the i-th equal share. Routes must be ascending, then -1.
    """
    like = key if isinstance(key, Tensor) else key[0].array
    if not uses_triton(backend, like):
        return TorchStepAttention(visibility, key, like.dtype)
    from sksa_train.ops.step.launcher import attend_step

    return attend_step


@torch.no_grad()
def step_routes(
    indexer: Indexer,
    candidates: Candidates,
    top_k: int,
    sinks: int = 0,
    backend: str = "auto",
    table: Tensor | None = None,
) -> Tensor:
    """What `select_routes` gives. With a `table`, the indexer's keys are an array of pages."""
    if not uses_triton(backend, indexer.query):
        return torch_step_routes(indexer, candidates, top_k, sinks, table)
    from sksa_train.ops.step.launcher import select_step

    return select_step(indexer, candidates, top_k, sinks, table)
