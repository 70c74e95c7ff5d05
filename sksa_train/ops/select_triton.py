"""Triton top-k selection: score a slab of rows into a reused buffer, then pick each row's best."""

import torch
from torch import Tensor

from sksa_train.ops.launch import Settings, launch, padded_dim, settings_for
from sksa_train.ops.plan import (
    UNION_ALIGNMENT,
    Unions,
    candidate_hull,
    candidate_unions,
    ceil_div,
    largest,
    round_up,
    slabs,
)
from sksa_train.ops.select_kernels import index_scores_kernel, top_k_kernel
from sksa_train.ops.visibility import Candidates, Indexer

_MAX_LANES = 4096


def prepared(indexer: Indexer) -> Indexer:
    return Indexer(indexer.query.contiguous(), indexer.key.contiguous(), indexer.weight.float().contiguous())


def index_shapes(indexer: Indexer) -> dict[str, int]:
    _, heads, dim = indexer.query.shape
    return {"HEADS": heads, "DIM": dim, "PADDED": padded_dim(dim)}


def dense_width(candidates: Candidates, tile: int, n_blocks: int) -> int:
    """The most slots that any tile's union can have."""
    return round_up(max(1, largest(candidate_hull(candidates, tile)[1], n_blocks)), UNION_ALIGNMENT)


def dense_offsets(candidates: Candidates, unions: Unions, tile: int) -> Tensor:
    """The slot of each row's first candidate in a union of candidates."""
    first = unions.blocks[:, :1].expand(-1, tile).flatten()[: len(candidates.origin)]
    return (candidates.origin - first).masked_fill_(candidates.counts == 0, 0)


def index_scores(indexer: Indexer, rows: slice, unions: Unions, settings: Settings) -> Tensor:
    """fp32 [rows, capacity], defined up to each tile's count."""
    query, (n_tiles, capacity) = indexer.query[rows], unions.blocks.shape
    scores = query.new_empty(len(query), capacity, dtype=torch.float32)
    launch(
        index_scores_kernel,
        (capacity // settings.columns, n_tiles),
        *(query, indexer.key, indexer.weight[rows], unions.blocks, unions.counts, scores, len(query), capacity),
        **index_shapes(indexer),
        ROWS=settings.rows,
        COLUMNS=settings.columns,
        num_warps=settings.warps,
        num_stages=settings.stages,
    )
    return scores


def select_blocks(indexer: Indexer, candidates: Candidates, top_k: int, sinks: int) -> Tensor:
    indexer = prepared(indexer)
    n_rows, n_blocks = len(indexer.query), len(indexer.key)
    settings = settings_for("index_scores", indexer.query)
    routes = candidates.counts.new_full((n_rows, top_k), -1)
    # With four lanes per route, few of the best scores share one and the bound is tight.
    lanes = min(_MAX_LANES, padded_dim(max(64, 4 * top_k)))
    rows_per_program = _MAX_LANES // lanes
    width = dense_width(candidates, settings.rows, n_blocks)
    for rows in slabs(n_rows, 2 * max(width, 1024), routes.device, settings.rows):
        slab = candidates.take(rows)
        unions = candidate_unions(slab, settings.rows, n_blocks)
        scores = index_scores(indexer, rows, unions, settings)
        launch(
            top_k_kernel,
            (ceil_div(len(scores), rows_per_program),),
            *(scores, dense_offsets(slab, unions, settings.rows), slab.counts.contiguous()),
            *routes.new_empty(2, *scores.shape),
            *(routes[rows], *scores.shape),
            TOP_K=top_k,
            SINKS=sinks,
            ROWS=rows_per_program,
            LANES=lanes,
            num_warps=8,
        )
    return routes
