"""The KL that trains an indexer to imitate its layer, and the gradient that keeps it alive."""

import numpy as np
from torch import Tensor

from sksa_train.model.attention.patterns.pattern import dense_visibility
from sksa_train.model.attention.patterns.routed import candidates_for, has_choice
from sksa_train.model.attention.route_quality import FEWEST_TO_JUDGE
from sksa_train.model.context import ForwardContext
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.sections import IndexerConfig
from sksa_train.model.sequence.view import ALL_ROWS, Subset, View
from sksa_train.ops.attention.function import log_sum_exp
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.visibility import Candidates, Indexer, Teacher, Visibility

_STRIPE = 128  # Rows. Whole tiles keep their neighbours, and short stripes even out the causal cost.


def kl_rows(context: ForwardContext) -> Subset:
    """The text rows that the KL covers: one from each `stride` positions of a document.

    Which one depends on the seed, the position and the document's length, and so not on the layout.
    """
    view, (stride, seed) = context.view, context.kl_sample

    def make() -> Subset:
        stretch, place = np.divmod(view.position, stride)
        drawn = (np.random.default_rng(seed).random(stretch.max(initial=0) + 1) * stride).astype(np.int64)
        length = view.lengths[view.segments.document[view.segment]]
        return view.subset(np.flatnonzero(view.is_real & (place == (drawn[stretch] + length) % stride)))

    return ALL_ROWS if stride == 1 else view.cached(context.kl_sample, make)


def count_kl_rows(lengths: np.ndarray, settings: IndexerConfig) -> int:
    """The denominator of a layer's KL: the rows of documents of these lengths that have a candidate."""
    return int(np.maximum(0, lengths - settings.first_position_with(1)).sum())


def kl_with_gradients(
    teacher: Teacher,
    indexer: Indexer,
    settings: IndexerConfig,
    context: ForwardContext,
    chosen: Tensor | None,
    tp: TensorParallel,
) -> LossWithGradients:
    """This tensor-parallel rank's share of the KL, summed over the `kl_rows`.

    `teacher` and `indexer` hold the queries of those rows, and `teacher` has all heads. `chosen` are every row's routes
    in a sparse pass. The head mean comes before max pooling, so the ranks split the rows, not the heads.
    """
    view, n_rows = context.view, len(indexer.query)
    mine, in_view = view.cached(("KL rows", context.kl_sample), lambda: _my_rows(view, kl_rows(context), n_rows, tp))
    query = teacher.query[mine.on_device]
    if teacher.lse is None:
        visibility = Visibility(dense_visibility(view).spans[in_view.on_device])
        lse = log_sum_exp(query, teacher.key, visibility, teacher.scale, context.backend, context.deterministic)
        lse = lse if teacher.sink_logits is None else lse.logaddexp(teacher.sink_logits.to(lse.dtype))
    else:
        lse = teacher.lse[mine.on_device]
    candidates, routes = candidates_for(view, settings).take(*in_view), None
    skipped = 0 if settings.kl_on_sinks else settings.sink_blocks
    if skipped:
        sinks = candidates.counts.clamp(max=skipped)
        candidates = candidates._replace(origin=candidates.origin + sinks, counts=candidates.counts - sinks)
    if chosen is not None and has_choice(view, settings):
        routes = chosen[in_view.on_device] - skipped if skipped else chosen[in_view.on_device]
    student = Indexer(indexer.query.detach()[mine.on_device], indexer.key, indexer.weight.detach()[mine.on_device])
    loss, (d_query, d_key, d_weight) = indexer_kl(
        teacher._replace(query=query, lse=lse), student, candidates, routes, context.backend, context.deterministic
    )
    assert d_query is not None and d_weight is not None
    d_query = _reviving(d_query, d_weight, indexer.key.detach(), candidates, routes)
    return LossWithGradients(loss, (_spread(d_query, mine, n_rows), d_key, _spread(d_weight, mine, n_rows)))


def _reviving(d_query: Tensor, d_weight: Tensor, key: Tensor, candidates: Candidates, routes: Tensor | None) -> Tensor:
    """The queries' gradient, with a way back for the rows that the KL can no longer move.

    An indexer that is worse than a uniform guess lowers its KL soonest by making every q . k negative. Behind the
    ReLU it then has no gradient, for good. Such a row gets that of the loss -sum_j q_j . k / sqrt(J e), where k is
    its latest block's key, until one of its products is positive again. Every other row keeps its gradient.
    """
    if not len(key):
        return d_query
    if routes is None:
        n_covered, latest = candidates.counts, candidates.counts - 1
    else:
        n_covered, latest = (routes >= 0).sum(1), routes.amax(1)
    # d_weight[t, j] is a sum of ReLU(q_j . k) times the scores' gradients, so it tells which rows these are.
    is_stuck = (d_weight == 0).all(1) & (n_covered > 1) & (candidates.counts >= FEWEST_TO_JUDGE)
    pull = key[(candidates.origin + latest) * is_stuck] * (is_stuck * d_query.shape[1:].numel() ** -0.5)[:, None]
    return d_query.sub_(pull[:, None].to(d_query.dtype))


def _spread(gradient: Tensor | None, rows: Subset, n_rows: int) -> Tensor | None:
    if gradient is None or isinstance(rows.on_device, slice):
        return gradient
    return gradient.new_zeros(n_rows, *gradient.shape[1:]).index_copy_(0, rows.on_device, gradient)


def _my_rows(view: View, covered: Subset, n_rows: int, tp: TensorParallel) -> tuple[Subset, Subset]:
    """This tensor-parallel rank's share of the `n_rows` covered rows: counted among those, and among the view's."""
    if tp.size == 1:
        return ALL_ROWS, covered
    stripe = max(1, min(_STRIPE, n_rows // tp.size))
    mine = np.flatnonzero(np.arange(n_rows) // stripe % tp.size == tp.rank)
    return view.subset(mine), view.subset(np.arange(view.n_text)[covered.on_host][mine])
