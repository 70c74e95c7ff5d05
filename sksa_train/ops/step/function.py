"""A decoding step's operators. Each row is another sequence, so no tile of rows has keys to share.

Keys lie in one array, or in pages. With a `table` [rows, pages per row] the arrays are [pages, page size, ...], and a
row's key i is `array[table[row, i // page size], i % page size]`.

On the kernels, no shape or launch depends on a value on the device, so a CUDA graph can hold a step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sksa_train.ops.runtime.backend import uses_triton
from sksa_train.ops.step.twin import TorchStepAttention, torch_step_routes
from sksa_train.ops.visibility import Candidates, Indexer, Visibility

# From a query [rows, H, d], a key, a value, the layer's visibility and a positive scale, to [rows, H, dv].
StepAttention = Callable[[Tensor, Tensor, Tensor, Visibility, float], Tensor]


def step_attention(
    visibility: Visibility, key: Tensor, backend: str = "auto", table: Tensor | None = None
) -> StepAttention:
    """Serves every layer that has these spans and candidates, and keys laid out alike.

    Without a table, row i reads only the i-th equal share of the keys. Routes must be ascending, then -1.
    """
    if not uses_triton(backend, key):
        return TorchStepAttention(visibility, key, table)
    from sksa_train.ops.step.launcher import attend_step

    return partial(attend_step, table=table)


@torch.no_grad()
def step_routes(
    indexer: Indexer,
    candidates: Candidates,
    top_k: int,
    sinks: int = 0,
    backend: str = "auto",
    table: Tensor | None = None,
) -> Tensor:
    """What `select_routes` gives."""
    if not uses_triton(backend, indexer.query):
        return torch_step_routes(indexer, candidates, top_k, sinks, table)
    from sksa_train.ops.step.launcher import select_step

    return select_step(indexer, candidates, top_k, sinks, table)
