"""S-KSA and DSA: a local window of L tokens, and the blocks of B tokens that the row's routes name.

A row at t reads text [nB, t] and the selected among blocks [0, n), where n = max(0, t - L + 1) // B.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sksa_train.model.attention.patterns.pattern import (
    AttentionInputs,
    KeyPattern,
    Milestones,
    span_table,
)
from sksa_train.model.sections import IndexerConfig
from sksa_train.model.sequence.streams import ALL_TEXT, Stream
from sksa_train.model.sequence.view import PerRow, View
from sksa_train.ops.visibility import Candidates, Selection, Visibility


@dataclass(frozen=True)
class Routed(KeyPattern):
    """It takes the routes from the layer's state, and does not know which indexer put them there."""

    indexer: IndexerConfig

    def milestones(self, sparse: bool) -> Milestones:
        return Milestones(self.indexer.first_position_with(self.indexer.top_k + 1)) if sparse else Milestones()

    def keys_read(self, position: np.ndarray, sparse: bool) -> np.ndarray:
        dropped = np.maximum(0, candidate_counts(position, self.indexer) - self.indexer.top_k) * sparse
        return position + 1 - dropped * self.indexer.block_size

    def attend(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor | None]:
        context, routes, projection = inputs.context, inputs.state.routes, inputs.block.projection
        if context.sparse and has_choice(context.view, self.indexer):
            assert routes is not None
            return projection.attend(inputs, sparse_visibility(context.view, self.indexer, routes), with_lse=True)
        # The log-sum-exp spares the KL's teacher a pass over all keys.
        return projection.attend(inputs, with_lse=context.kl and context.kl_sample.stride == 1)


def candidate_counts(position: PerRow, indexer: IndexerConfig) -> PerRow:
    """How many blocks lie wholly before each position's local window."""
    return (position - (indexer.local_window - 1)).clip(min=0) // indexer.block_size


def has_choice(view: View, indexer: IndexerConfig) -> bool:
    """Whether any row of the documents, here or on another rank, has more candidates than it may keep."""
    return bool(view.lengths.max(initial=0) > indexer.first_position_with(indexer.top_k + 1))


def _candidates(view: View, block_size: int, counts: PerRow) -> Candidates:
    return view.candidates(view.origin(Stream(block_size)), counts, block_size)


def candidates_for(view: View, indexer: IndexerConfig) -> Candidates:
    """Padding rows have none, so they select nothing and add no KL."""

    def make() -> Candidates:
        return _candidates(view, indexer.block_size, candidate_counts(view.position, indexer) * view.is_real)

    return view.cached(("candidates", indexer), make)


def sparse_visibility(view: View, indexer: IndexerConfig, routes: Tensor) -> Visibility:
    """A row that keeps all its candidates reads them as a span, which needs no plan and no gathering."""

    def make() -> tuple[Tensor, Candidates]:
        origin, counts = view.origin(ALL_TEXT), candidate_counts(view.position, indexer)
        if not view.is_step:  # A decoding step would pad every row's span to the longest.
            counts = counts * (counts > indexer.top_k)
        spans = span_table(view, (origin + counts * indexer.block_size, origin + view.position + 1))
        return spans, _candidates(view, indexer.block_size, counts * view.is_real)

    spans, candidates = view.cached(("sparse", indexer), make)
    most_keys = indexer.budget + indexer.local_window + indexer.block_size
    return Visibility(spans, None, Selection(routes, candidates), most_keys)
