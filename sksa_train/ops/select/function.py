"""Top-k selection of blocks by index score."""

import torch
from torch import Tensor

from sksa_train.ops.runtime.backend import kernels_for
from sksa_train.ops.visibility import Candidates, Indexer


@torch.no_grad()
def select_routes(
    indexer: Indexer, candidates: Candidates, top_k: int, sinks: int = 0, backend: str = "auto"
) -> Tensor:
    """Each row's `top_k` best candidates: int32 [N, top_k], ascending, then -1.

    The first `sinks` blocks of a document outrank all others. Among equals the lower id wins.
    """
    kernels = kernels_for(backend, indexer.query)
    if not len(indexer.query) or not len(indexer.key):
        return candidates.counts.new_full((len(indexer.query), top_k), -1)
    return kernels.select_blocks(indexer, candidates, top_k, sinks)
