"""How well an indexer imitates its layer: figures that only watch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.attention.patterns.routed import candidate_counts
from sksa_train.model.sections import IndexerConfig
from sksa_train.model.sequence.streams import ALL_TEXT, Stream
from sksa_train.model.sequence.view import View
from sksa_train.ops.plan.gathering import gather
from sksa_train.ops.plan.tiles import scratch_elements, tile_batches, tile_members, tiles_within
from sksa_train.ops.visibility import Indexer, Teacher

_SAMPLED_PER_DOCUMENT = 64
_TILE = 8  # sampled rows that read their document together
FEWEST_TO_JUDGE = 16  # blocks; among fewer, a healthy indexer's products can all be negative by chance
_TIED_SHARE = 0.75


class RouteQuality(NamedTuple):
    """Sums over the sampled rows that have a choice, against the dense teacher, sinks aside."""

    rows: float
    recall: float  # the share of the teacher's top blocks that the indexer chose
    captured_mass: float  # the share of the teacher's pooled mass in the chosen blocks
    oracle_mass: float  # the same for the teacher's own top blocks


class Ties(NamedTuple):
    """Counts of rows. A row is tied if most of its blocks, sinks aside, share its best score: it takes the earliest."""

    rows: float
    tied: float

    @property
    def is_dead(self) -> bool:
        return self.tied > self.rows / 2


class _Tiles(NamedTuple):
    """Sampled rows, as [tiles, tile], and their index scores."""

    rows: np.ndarray
    strides: Tensor  # how many rows each stands for; 0 where a tile is filled up
    scores: Tensor  # [tiles, tile, blocks], -inf where hidden
    hidden: Tensor  # the sinks, and the blocks that are no candidates


def _sampled_scores(
    indexer: Indexer, settings: IndexerConfig, view: View, fewest: int, per_key: int
) -> Iterator[_Tiles]:
    """Of rows with `fewest` candidates or more. Which are sampled depends on neither packing nor sharding.

    `per_key` is the scratch that the caller needs for a tile and one text key.
    """
    strides = (view.lengths[view.segments.document] // _SAMPLED_PER_DOCUMENT | 1)[view.segment]
    has_enough = candidate_counts(view.position, settings) >= fewest
    sampled = np.flatnonzero(view.is_real & has_enough & (view.position % strides == 0))
    edges = tiles_within(view.segment[sampled], _TILE)
    per_key = max(per_key, _TILE * indexer.query.shape[1], indexer.key.shape[1])
    n_keys = view.position[sampled[edges[1:] - 1]] + 1
    for part in tile_batches(n_keys.tolist(), scratch_elements(view.device) // per_key):
        members, is_real = tile_members(edges, part)
        rows = sampled[members]
        counts = candidate_counts(view.position[rows], settings)
        block = torch.arange(counts.max(), device=view.device)
        hidden = (block < settings.sink_blocks) | (block >= view.tensor(counts)[..., None])
        at = view.tensor(rows, torch.int64)
        key = _first_items(indexer.key, Stream(settings.block_size), view, rows, counts[:, -1])
        heads = torch.einsum("ntje,nse->ntjs", indexer.query[at].float(), key).relu_()
        scores = (indexer.weight[at][..., None] * heads).sum(2).masked_fill_(hidden, -torch.inf)
        yield _Tiles(rows, view.tensor(strides[rows] * is_real), scores, hidden)


@torch.no_grad()
def route_quality(teacher: Teacher, indexer: Indexer, settings: IndexerConfig, view: View) -> Tensor:
    """`RouteQuality` as a tensor. A sampled row stands for its stride."""
    total, n_chosen = indexer.weight.new_zeros(len(RouteQuality._fields)), settings.top_k - settings.sink_blocks
    per_key = max(teacher.key.shape[1:].numel(), _TILE * teacher.query.shape[1])
    for rows, strides, scores, hidden in (
        _sampled_scores(indexer, settings, view, settings.top_k, per_key) if n_chosen else ()
    ):
        mass = _pooled_attention(teacher, settings.block_size, view, rows)[..., : hidden.shape[-1]].masked_fill_(
            hidden, 0
        )
        mass /= mass.sum(-1, keepdim=True).clamp(min=1e-30)
        selected, best = (_top_mask(x, n_chosen) for x in (scores, mass.masked_fill(hidden, -torch.inf)))
        hits = (selected * best).sum(-1) / n_chosen
        per_row = torch.stack([torch.ones_like(hits), hits, (mass * selected).sum(-1), (mass * best).sum(-1)])
        total += (per_row * strides).sum((1, 2))
    return total


@torch.no_grad()
def count_ties(indexer: Indexer, settings: IndexerConfig, view: View) -> Tensor:
    """`Ties` as a tensor. It needs no row to exceed the budget, since an indexer can die on shorter text too."""
    total, selects = indexer.weight.new_zeros(len(Ties._fields)), settings.top_k > settings.sink_blocks
    fewest = settings.sink_blocks + FEWEST_TO_JUDGE
    for _, strides, scores, hidden in _sampled_scores(indexer, settings, view, fewest, 0) if selects else ():
        # Nothing is below a NaN, so scores that are not numbers count as tied.
        n_below_best = ((scores < scores.amax(-1, keepdim=True)) & ~hidden).sum(-1)
        is_tied = n_below_best <= (1 - _TIED_SHARE) * (~hidden).sum(-1)
        total += torch.stack([strides.sum(), (strides * is_tied).sum()])
    return total


def _first_items(items: Tensor, stream: Stream, view: View, rows: np.ndarray, counts: np.ndarray) -> Tensor:
    """In fp32, the first `counts` items of each tile's document, filled up with the last of them."""
    origin = view.reach(stream).origins[view.segment[rows[:, 0]]]
    index = torch.arange(counts.max(), device=view.device).minimum(view.tensor(counts - 1)[:, None])
    return gather(items, view.tensor(origin)[:, None] + index).float()


def _pooled_attention(teacher: Teacher, block_size: int, view: View, rows: np.ndarray) -> Tensor:
    """[tiles, tile, blocks]: dense attention, its mean over heads, then pooling."""
    position = view.position[rows]
    key = _first_items(teacher.key, ALL_TEXT, view, rows, position[:, -1] + 1)
    query = teacher.query[view.tensor(rows, torch.int64)].float().unflatten(2, (key.shape[2], -1)) * teacher.scale
    future = torch.arange(key.shape[1], device=view.device) > view.tensor(position)[:, None, None, :, None]
    logits = torch.einsum("nthgd,nshd->nhgts", query, key).masked_fill_(future, -torch.inf)
    attention = logits.softmax(-1)
    if teacher.sink_logits is not None:
        attention *= (logits.logsumexp(-1, keepdim=True) - teacher.sink_logits.view(key.shape[2], -1, 1, 1)).sigmoid()
    by_block = attention.mean((1, 2)).unfold(-1, block_size, block_size)
    return by_block.amax(-1) if teacher.pooling == "max" else by_block.sum(-1)


def _top_mask(scores: Tensor, count: int) -> Tensor:
    order = scores.argsort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter_(-1, order[..., :count], 1.0)
