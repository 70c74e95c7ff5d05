"""Top-k selection of blocks by index score."""

import numpy as np
import torch
from torch import Tensor

from sksa_train.ops.runtime.backend import is_repeatable, kernels_for
from sksa_train.ops.visibility import Candidates, Indexer


def first_routes(candidates: Candidates, top_k: int) -> Tensor:
    """Each row's first `top_k` candidates, then -1: the routes of a row that has no more than that."""
    ids = torch.arange(top_k, dtype=torch.int32, device=candidates.counts.device)
    return torch.where(ids < candidates.counts[:, None], ids, -1)


@torch.no_grad()
def select_routes(
    indexer: Indexer,
    candidates: Candidates,
    top_k: int,
    sinks: int = 0,
    backend: str = "auto",
    deterministic: bool = False,
) -> Tensor:
    """Each row's `top_k` best candidates: int32 [N, top_k], ascending, then -1.

    The first `sinks` blocks of a document outrank all others. Among equals the lower id wins.
    """
    kernels, routes = kernels_for(backend, indexer.query), first_routes(candidates, top_k)
    origin, counts, size, bounds = candidates
    if bounds is not None:
        bounds = np.stack([bounds[0], bounds[1] * (bounds[1] > top_k)])
    if not len(indexer.query) or not len(indexer.key) or (bounds is not None and not bounds[1].any()):
        return routes
    # Only the rows that have a choice are scored, and only their routes are written over.
    choosing = Candidates(origin, counts * (counts > top_k), size, bounds)
    return kernels.select_blocks(indexer, choosing, routes, sinks, is_repeatable(deterministic))
