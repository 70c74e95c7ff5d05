"""Triton top-k selection: score a slab of rows into a reused buffer, then pick each row's best."""

import torch
from torch import Tensor

from sksa_train.ops.plan.launcher import Slab, candidate_offsets, planned_slabs, union_capacity
from sksa_train.ops.plan.twin import ceil_div
from sksa_train.ops.runtime.launch import Settings, launch, padded_dim, programs_per_tile, settings_for
from sksa_train.ops.select.kernels import index_scores_kernel, top_k_kernel
from sksa_train.ops.visibility import Candidates, Indexer

_MAX_LANES = 8192
_LANES_PER_PROGRAM = 4096


def prepared(indexer: Indexer) -> Indexer:
    return Indexer(indexer.query.contiguous(), indexer.key.contiguous(), indexer.weight.float().contiguous())


def index_shapes(indexer: Indexer) -> dict[str, int]:
    _, heads, dim = indexer.query.shape
    return {"HEADS": heads, "DIM": dim, "PADDED": padded_dim(dim)}


def index_scores(indexer: Indexer, slab: Slab, settings: Settings) -> Tensor:
    """fp32 [rows, capacity], defined up to each tile's count."""
    query, (n_tiles, capacity) = indexer.query[slab.rows], slab.blocks.shape
    scores = query.new_empty(len(query), capacity, dtype=torch.float32)
    launch(
        index_scores_kernel,
        (programs_per_tile(n_tiles, capacity // settings.columns), n_tiles),
        *(query, indexer.key, indexer.weight[slab.rows], slab.blocks, slab.counts, scores, len(query), capacity),
        **index_shapes(indexer),
        **settings.options,
    )
    return scores


def select_blocks(indexer: Indexer, candidates: Candidates, top_k: int, sinks: int) -> Tensor:
    indexer = prepared(indexer)
    n_rows, n_blocks = len(indexer.query), len(indexer.key)
    settings = settings_for("index_scores", indexer.query)
    tile = settings.rows
    routes = candidates.counts.new_full((n_rows, top_k), -1)
    offsets, counts = candidate_offsets(candidates, tile), candidates.counts.contiguous()
    # With four lanes per route, few of the best scores share one and the bound is tight.
    lanes = min(_MAX_LANES, padded_dim(max(64, 4 * top_k)))
    rows_per_program = max(1, _LANES_PER_PROGRAM // lanes)
    scratch = 2 * tile * max(1024, union_capacity(n_blocks, tile, None))
    for slab in planned_slabs(candidates, None, tile, n_blocks, scratch):
        scores = index_scores(indexer, slab, settings)
        launch(
            top_k_kernel,
            (ceil_div(len(scores), rows_per_program),),
            *(scores, offsets[slab.rows], counts[slab.rows], *routes.new_empty(2, *scores.shape)),
            *(routes[slab.rows], *scores.shape),
            TOP_K=top_k,
            SINKS=sinks,
            ROWS=rows_per_program,
            LANES=lanes,
            num_warps=16,
        )
    return routes
