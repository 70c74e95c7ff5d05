"""The KL that trains an indexer to imitate its layer."""

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import IndexerConfig
from sksa_train.model.parts import Parts
from sksa_train.model.passes import Notes, Pass
from sksa_train.model.view import View
from sksa_train.model.visible import candidates_for
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.visibility import Indexer, Teacher

_STRIPE = 128  # rows; whole tiles keep their neighbours, and short stripes even out the causal cost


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
