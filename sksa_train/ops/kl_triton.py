"""The indexer's KL and gradients on the Triton kernels, one slab of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from sksa_train.ops.attention_triton import TritonAttention
from sksa_train.ops.kl_kernels import (
    index_dk_kernel,
    index_dq_kernel,
    row_kl_kernel,
    sum_partials_kernel,
    teacher_kernel,
)
from sksa_train.ops.launch import Settings, launch, padded_dim, settings_for
from sksa_train.ops.plan import Unions, candidate_unions, ceil_div, selected_unions, slabs
from sksa_train.ops.select_triton import dense_offsets, dense_width, index_scores, index_shapes, prepared
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Visibility


def _options(settings: Settings) -> dict[str, Any]:
    rows, columns, warps, stages = settings
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": warps, "num_stages": stages}


def _own_lse(teacher: Teacher, candidates: Candidates, routes: Tensor | None) -> Tensor:
    origin, count, size = candidates
    spans = torch.stack([origin * size, (origin + count) * size], 1)[:, None]
    if routes is None:
        visibility = Visibility(spans)
    else:
        visibility = Visibility(spans[:, :0], selection=Selection(routes, candidates))
    query, key = teacher.query, teacher.key
    return TritonAttention(visibility, query, key).forward(query, key, key, teacher.scale)[1]


def _pooled_teacher(teacher: Teacher, rows: slice, unions: Unions, block_size: int, settings: Settings) -> Tensor:
    assert teacher.lse is not None
    query, (n_tiles, capacity) = teacher.query[rows].contiguous(), unions.blocks.shape
    n_rows, heads, dim = query.shape
    targets = query.new_empty(n_rows, capacity, dtype=torch.float32)
    launch(
        teacher_kernel,
        (capacity * block_size // settings.columns, n_tiles),
        *(query, teacher.key, teacher.lse[rows].contiguous(), unions.blocks, unions.counts, targets),
        *(n_rows, capacity, teacher.scale),
        HEADS=heads,
        KV_HEADS=teacher.key.shape[1],
        DIM=dim,
        PADDED=padded_dim(dim),
        BLOCK=block_size,
        POOL_MAX=teacher.pooling == "max",
        **_options(settings),
    )
    return targets


def _row_kl(
    targets: Tensor, scores: Tensor, candidates: Candidates, unions: Unions, tile: int, losses: Tensor, like: Tensor
) -> Tensor:
    """Fills `losses` and returns the gradient by the scores, in the dtype of `like`."""
    d_scores = like.new_zeros(scores.shape)
    entries: tuple[Tensor | None, ...]
    if unions.slots is None:
        top_k, lanes = 0, 256
        entries = (None, dense_offsets(candidates, unions, tile), candidates.counts.contiguous())
    else:
        top_k = unions.slots.shape[2]
        lanes, entries = min(256, padded_dim(top_k)), (unions.slots, None, None)
    rows = 2048 // lanes
    launch(
        row_kl_kernel,
        (ceil_div(len(scores), rows),),
        *(targets, scores, *entries, losses, d_scores, *scores.shape),
        TOP_K=top_k,
        ROWS=rows,
        LANES=lanes,
        num_warps=8,
    )
    return d_scores


def _add_key_gradient(
    indexer: Indexer, rows: slice, unions: Unions, d_scores: Tensor, d_key: Tensor, settings: Settings
) -> None:
    query, (n_tiles, capacity), (n_blocks, dim) = indexer.query[rows], unions.blocks.shape, d_key.shape
    weighted = (query * indexer.weight[rows, :, None]).to(query.dtype)
    partial = d_key.new_empty(n_tiles, capacity, dim)
    launch(
        index_dk_kernel,
        (capacity // settings.columns, n_tiles),
        *(query, indexer.key, weighted, unions.blocks, unions.counts, d_scores, partial, len(query), capacity),
        **index_shapes(indexer),
        **_options(settings),
    )
    slot = torch.arange(capacity, dtype=torch.int32, device=query.device).expand(n_tiles, -1)
    slot_of = slot.new_full((n_tiles, n_blocks + 1), -1).scatter_(1, unions.blocks.long(), slot)
    launch(
        sum_partials_kernel,
        (ceil_div(n_blocks, 32),),
        *(partial, slot_of, d_key, n_blocks, n_tiles, capacity),
        DIM=dim,
        PADDED=padded_dim(dim),
        ROWS=32,
    )


def kl_and_gradients(
    teacher: Teacher, indexer: Indexer, candidates: Candidates, routes: Tensor | None
) -> tuple[Tensor, ...]:
    lse = _own_lse(teacher, candidates, routes) if teacher.lse is None else teacher.lse
    teacher = teacher._replace(key=teacher.key.contiguous(), lse=lse)
    indexer = prepared(indexer)
    n_rows, heads, dim = indexer.query.shape
    n_blocks = len(indexer.key)
    for_teacher, for_scores, for_dq, for_dk = (
        settings_for(name, teacher.query, indexer.query) for name in ("teacher", "index_scores", "index_dq", "index_dk")
    )
    tile = for_scores.rows
    losses = indexer.weight.new_empty(n_rows)
    d_query, d_weight = torch.empty_like(indexer.query), torch.empty_like(indexer.weight)
    d_key = indexer.weight.new_zeros(n_blocks, dim)

    width = dense_width(candidates, tile, n_blocks)
    if routes is not None:
        width = min(width, tile * routes.shape[1])
    for rows in slabs(n_rows, max(width * ceil_div(dim, tile), n_blocks // tile, 1024), losses.device, tile):
        slab = candidates.take(rows)
        if routes is None:
            unions = candidate_unions(slab, tile, n_blocks)
        else:
            unions = selected_unions(Selection(routes[rows], slab), tile, n_blocks)
        d_scores = _row_kl(
            _pooled_teacher(teacher, rows, unions, candidates.block_size, for_teacher),
            index_scores(indexer, rows, unions, for_scores),
            *(slab, unions, tile, losses[rows], indexer.query),
        )
        launch(
            index_dq_kernel,
            (heads, len(unions.counts)),
            *(indexer.query[rows], indexer.key, indexer.weight[rows], unions.blocks, unions.counts),
            *(d_scores, d_query[rows], d_weight[rows], *d_scores.shape),
            **index_shapes(indexer),
            **_options(for_dq),
        )
        _add_key_gradient(indexer, rows, unions, d_scores, d_key, for_dk)
    return losses.sum(), d_query, d_key, d_weight
