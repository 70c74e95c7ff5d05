"""How well an indexer imitates its layer: figures that only watch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import IndexerConfig
from sksa_train.model.view import ALL_TEXT, Stream, View
from sksa_train.model.visible import candidate_counts
from sksa_train.ops.attention.twin import gather
from sksa_train.ops.plan.twin import scratch_elements, tile_batches, tile_members, tiles_within
from sksa_train.ops.visibility import Indexer, Teacher

_SAMPLED_PER_DOCUMENT = 64
_TILE = 8  # sampled rows that read their document together


class RouteQuality(NamedTuple):
    """Sums over the sampled rows that have a choice, against the dense teacher, sinks aside."""

    rows: float
    recall: float  # the share of the teacher's top blocks that the indexer chose
    captured_mass: float  # the share of the teacher's pooled mass in the chosen blocks
    oracle_mass: float  # the same for the teacher's own top blocks


@torch.no_grad()
def route_quality(teacher: Teacher, indexer: Indexer, own: IndexerConfig, view: View) -> Tensor:
    """`RouteQuality` as a tensor. A sampled row stands for its stride, whatever the packing or sharding."""
    total = indexer.weight.new_zeros(len(RouteQuality._fields))
    strides = (view.lengths[view.runs.document] // _SAMPLED_PER_DOCUMENT | 1)[view.run]
    has_choice = (candidate_counts(view.position, own) >= own.top_k) & (own.top_k > own.sink_blocks)
    sampled = np.flatnonzero(view.is_real & has_choice & (view.position % strides == 0))
    edges = tiles_within(view.run[sampled], _TILE)
    per_key = max(teacher.key.shape[1:].numel(), _TILE * teacher.query.shape[1], _TILE * indexer.query.shape[1])
    n_keys = view.position[sampled[edges[1:] - 1]] + 1
    for part in tile_batches(n_keys.tolist(), scratch_elements(view.device) // per_key):
        members, is_real = tile_members(edges, part)
        rows = sampled[members]
        counts = candidate_counts(view.position[rows], own)
        block = torch.arange(counts.max(), device=view.device)
        hidden = (block < own.sink_blocks) | (block >= view.tensor(counts)[..., None])
        mass = _pooled_attention(teacher, own.block_size, view, rows)[..., : len(block)].masked_fill_(hidden, 0)
        mass /= mass.sum(-1, keepdim=True).clamp(min=1e-30)

        at = view.tensor(rows, torch.int64)
        key = _first_items(indexer.key, Stream(own.block_size), view, rows, counts[:, -1])
        heads = torch.einsum("ntje,nse->ntjs", indexer.query[at].float(), key).relu_()
        scores = (indexer.weight[at][..., None] * heads).sum(2)

        n_chosen = own.top_k - own.sink_blocks
        selected, best = (_top_mask(x.masked_fill(hidden, -torch.inf), n_chosen) for x in (scores, mass))
        hits = (selected * best).sum(-1) / n_chosen
        per_row = torch.stack([torch.ones_like(hits), hits, (mass * selected).sum(-1), (mass * best).sum(-1)])
        total += (per_row * view.tensor(strides[rows] * is_real)).sum((1, 2))
    return total


def _first_items(items: Tensor, stream: Stream, view: View, rows: np.ndarray, counts: np.ndarray) -> Tensor:
    """In fp32, the first `counts` items of each tile's document, filled up with the last of them."""
    origin = view.reach(stream).origins[view.run[rows[:, 0]]]
    index = torch.arange(counts.max(), device=view.device).minimum(view.tensor(counts - 1)[:, None])
    return gather(items, view.tensor(origin)[:, None] + index).float()


def _pooled_attention(teacher: Teacher, block_size: int, view: View, rows: np.ndarray) -> Tensor:
    """[tiles, tile, blocks]: dense attention, its mean over heads, then pooling."""
    position = view.position[rows]
    key = _first_items(teacher.key, ALL_TEXT, view, rows, position[:, -1] + 1)
    query = teacher.query[view.tensor(rows, torch.int64)].float().unflatten(2, (key.shape[2], -1)) * teacher.scale
    future = torch.arange(key.shape[1], device=view.device) > view.tensor(position)[:, None, None, :, None]
    attention = torch.einsum("nthgd,nshd->nhgts", query, key).masked_fill_(future, -torch.inf).softmax(-1)
    by_block = attention.mean((1, 2)).unfold(-1, block_size, block_size)
    return by_block.amax(-1) if teacher.pooling == "max" else by_block.sum(-1)


def _top_mask(scores: Tensor, count: int) -> Tensor:
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter_(-1, order[..., :count], 1.0)
