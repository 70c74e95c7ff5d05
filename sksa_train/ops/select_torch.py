"""The selection kernels' PyTorch twin."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sksa_train.ops.attention_torch import exact
from sksa_train.ops.matmul import matmul_nt
from sksa_train.ops.plan import round_up
from sksa_train.ops.visibility import Candidates, Indexer

_TILE = 128
_SCORE_COLUMNS = 512  # per-head scores of a tile stay in cache at this width


def head_scores(query: Tensor, key: Tensor) -> Tensor:
    """ReLU(q . k): [tiles, tile, J, e] and [tiles, U, e] -> [tiles, tile, J, U]."""
    return matmul_nt(query.flatten(1, 2), key).relu_().unflatten(1, query.shape[1:3])


def merge_heads(scores: Tensor, weight: Tensor) -> Tensor:
    """[tiles, tile, J, U] and [tiles, tile, J] -> [tiles, tile, U]."""
    return (weight[..., None, :] @ scores)[..., 0, :]


def _document_tiles(candidates: Candidates, top_k: int) -> Iterator[tuple[Tensor, int]]:
    """Rows that have a choice to make, in tiles that share an origin."""
    rows = (candidates.counts > top_k).nonzero()[:, 0]
    origins, sizes = candidates.origin[rows].unique_consecutive(return_counts=True)
    for origin, document in zip(origins.tolist(), rows.split(sizes.tolist()), strict=True):
        for tile in document.split(_TILE):
            yield tile, origin


def _top_ids(scores: np.ndarray, top_k: int) -> np.ndarray:
    """Ascending ids of each row's top_k. NumPy's vectorised partition is 5x `torch.topk`."""
    n_rows, width = scores.shape
    threshold = np.partition(scores, width - top_k)[:, width - top_k, None]
    chosen = scores >= threshold
    found = np.flatnonzero(chosen)
    if len(found) > n_rows * top_k:
        surplus = np.bincount(found // width, minlength=n_rows) - top_k
        rows = np.flatnonzero(surplus)
        tied = scores[rows] == threshold[rows]
        later_ties = tied[:, ::-1].cumsum(1, dtype=np.int32)[:, ::-1]
        chosen[rows] &= ~(tied & (later_ties <= surplus[rows, None]))
        found = np.flatnonzero(chosen)
    return found.reshape(n_rows, top_k) - np.arange(n_rows)[:, None] * width


@torch.autocast("cpu", enabled=False)
def select_blocks(indexer: Indexer, candidates: Candidates, top_k: int, sinks: int) -> Tensor:
    ids = torch.arange(top_k, dtype=torch.int32)
    routes = torch.where(ids < candidates.counts[:, None], ids, -1)
    for rows, origin in _document_tiles(candidates, top_k):
        count = candidates.counts[rows]
        fewest, most = int(count.min()), int(count.max())
        query, weight = exact(indexer.query[rows])[None], exact(indexer.weight[rows])[None]
        # Few distinct widths, because oneDNN generates code for each.
        keys = indexer.key[origin : origin + round_up(most, 128)]
        parts = keys.split(_SCORE_COLUMNS * _TILE // len(rows))
        scores = torch.cat([merge_heads(head_scores(query, exact(k)[None]), weight)[0] for k in parts], 1)
        scores.nan_to_num_()  # a diverged indexer must still name top_k real blocks
        scores[:, :sinks] = torch.inf
        scores[:, fewest:].masked_fill_(torch.arange(fewest, len(keys)) >= count[:, None], -torch.inf)
        routes[rows] = torch.from_numpy(_top_ids(scores.numpy(), top_k)).int()
    return routes
