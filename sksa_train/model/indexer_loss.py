"""How well an indexer imitates its layer: the KL that trains it, and figures that only watch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import IndexerConfig
from sksa_train.model.parts import Parts
from sksa_train.model.passes import Notes, Pass
from sksa_train.model.view import Stream, View
from sksa_train.model.visible import ALL_TEXT, candidate_counts, candidates_for
from sksa_train.ops.kl import indexer_kl
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.visibility import Indexer, Teacher

_STRIPE = 128  # rows; whole tiles keep their neighbours, and short stripes even out the causal cost
_SAMPLED_PER_DOCUMENT = 64
_ROWS_AT_ONCE = 8


class RouteQuality(NamedTuple):
    """Sums over the sampled rows that have a choice, against the dense teacher, sinks aside."""

    rows: float
    recall: float  # the share of the teacher's top blocks that the indexer chose
    captured_mass: float  # the share of the teacher's pooled mass in the chosen blocks
    oracle_mass: float  # the same for the teacher's own top blocks


def kl_loss(
    teacher: Teacher | None, indexer: Indexer, own: IndexerConfig, run: Pass, notes: Notes, parts: Parts
) -> Tensor:
    """The KL summed over rows. `teacher` has all heads; recompute needs none.

    The head mean comes before max pooling, so tensor-parallel ranks split the rows, not the heads.
    """
    rows = _my_rows(run.view, parts)
    if notes.kl is None:
        mine = Indexer(indexer.query.detach()[rows], indexer.key, indexer.weight.detach()[rows])
        assert teacher is not None and teacher.lse is not None
        teacher = teacher._replace(query=teacher.query[rows], lse=teacher.lse[rows])
        routes = None if notes.routes is None else notes.routes[rows]
        candidates = candidates_for(run.view, own).take(rows)
        if not own.kl_on_sinks:
            sinks = candidates.counts.clamp(max=own.sink_blocks)
            candidates = candidates._replace(origin=candidates.origin + sinks, counts=candidates.counts - sinks)
            routes = None if routes is None else (routes - own.sink_blocks).clamp(min=-1)
        loss, (d_query, d_key, d_weight) = indexer_kl(teacher, mine, candidates, routes, run.backend)
        notes.kl = LossWithGradients(loss, (_on_all_rows(d_query, rows, run), d_key, _on_all_rows(d_weight, rows, run)))
    # Nothing here saves a tensor, so in warm-up recompute stops before the layer's attention.
    return parts.sum(notes.kl.attach(*map(parts.enter, indexer)))


def _on_all_rows(gradient: Tensor | None, rows: Tensor | slice, run: Pass) -> Tensor | None:
    if gradient is None or isinstance(rows, slice):
        return gradient
    return gradient.new_zeros(run.view.n_text, *gradient.shape[1:]).index_copy_(0, rows, gradient)


def _my_rows(view: View, parts: Parts) -> Tensor | slice:
    if parts.size == 1:
        return slice(None)
    stripe = max(1, min(_STRIPE, view.n_text // parts.size))
    mine = np.flatnonzero(np.arange(view.n_text) // stripe % parts.size == parts.rank)
    return view.cached("rows of this tensor-parallel rank", lambda: view.tensor(mine, torch.int64))


@torch.no_grad()
def route_quality(teacher: Teacher, indexer: Indexer, own: IndexerConfig, view: View) -> Tensor:
    """`RouteQuality` as a tensor. A sampled row stands for its stride, whatever the packing or sharding."""
    total = indexer.weight.new_zeros(len(RouteQuality._fields))
    size, sinks, n_chosen = own.block_size, own.sink_blocks, own.top_k - own.sink_blocks
    counts = candidate_counts(view.position, own)
    strides = view.lengths[view.runs.document] // _SAMPLED_PER_DOCUMENT | 1
    on_stride = view.position % strides[view.run] == 0
    sampled = np.flatnonzero(view.is_real & (counts >= own.top_k) & on_stride & (n_chosen > 0))
    runs = view.run[sampled]
    for run in np.unique(runs):
        in_run = sampled[runs == run]
        first_key, first_block = (view.reach(stream).origins[run] for stream in (ALL_TEXT, Stream(size)))
        for chosen in np.array_split(in_run, -(-len(in_run) // _ROWS_AT_ONCE)):
            rows, n_keys, n_blocks = view.tensor(chosen, torch.int64), view.position[chosen[-1]] + 1, counts[chosen[-1]]
            key = teacher.key[first_key : first_key + n_keys].float()
            query = teacher.query[rows].float().unflatten(1, (key.shape[1], -1)) * teacher.scale
            index = torch.arange(n_keys, device=view.device)
            future = index > view.tensor(view.position[chosen])[:, None, None, None]
            attention = torch.einsum("thgd,shd->thgs", query, key).masked_fill_(future, -torch.inf).softmax(-1)
            by_block = attention.mean((1, 2))[:, : n_blocks * size].unflatten(1, (-1, size))
            hidden = (index[:n_blocks] < sinks) | (index[:n_blocks] >= view.tensor(counts[chosen])[:, None])
            mass = (by_block.amax(2) if teacher.pooling == "max" else by_block.sum(2)).masked_fill_(hidden, 0)
            mass /= mass.sum(1, keepdim=True).clamp(min=1e-30)

            heads = (indexer.query[rows].float() @ indexer.key[first_block : first_block + n_blocks].float().T).relu()
            scores = (indexer.weight[rows, :, None] * heads).sum(1)
            selected, best = (_top_mask(x.masked_fill(hidden, -torch.inf), n_chosen) for x in (scores, mass))
            hits = (selected * best).sum(1) / n_chosen
            per_row = torch.stack([torch.ones_like(hits), hits, (mass * selected).sum(1), (mass * best).sum(1)])
            total += per_row.sum(1) * int(strides[run])
    return total


def _top_mask(scores: Tensor, count: int) -> Tensor:
    order = scores.argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter_(1, order[:, :count], 1.0)
