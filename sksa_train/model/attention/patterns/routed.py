"""The keys that a text row sees in each layer kind.

For a query at t with c = t // C, w = max(0, c - W) and m = w // G:

    dense, Full    text [0, t]
    KSA            text [wC, t], summaries [0, w)
    C-KSA          text [wC, t], summaries [mG, w), meta entries [0, m)
    S-KSA, DSA     text [nB, t] and the selected among blocks [0, n),  n = max(0, t - L + 1) // B
"""

import math

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import IndexerConfig, Layer, ModelConfig
from sksa_train.model.sequence.view import ALL_TEXT, Stream, View
from sksa_train.ops.visibility import Candidates, Selection, Visibility


def _spans(view: View, *bounds: tuple[np.ndarray, np.ndarray]) -> Tensor:
    return view.tensor(np.array(bounds).transpose(2, 0, 1))


def dense_visibility(view: View) -> Visibility:
    def make() -> Visibility:
        origin = view.origin(ALL_TEXT)
        return Visibility(_spans(view, (origin, origin + view.position + 1)))

    return view.cached("dense", make)


def windowed_streams(chunk_size: int, window: int, group_size: int) -> tuple[Stream, ...]:
    """Text, summaries and, where groups are pooled, meta entries: the parts of the key array."""
    if group_size == 1:
        return Stream(1, window), Stream(chunk_size)
    return Stream(1, window), Stream(chunk_size, window, group_size), Stream(chunk_size * group_size)


def windowed_bounds(
    position: np.ndarray, chunk_size: int, window: int, group_size: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    w, zero = np.maximum(0, position // chunk_size - window), np.zeros_like(position)
    text, m = (w * chunk_size, position + 1), w // group_size
    return [text, (zero, w)] if group_size == 1 else [text, (m * group_size, w), (zero, m)]


def windowed_visibility(view: View, window: int, group_size: int, mass_correction: bool) -> Visibility:
    def make() -> Visibility:
        shape = (view.chunk_size, window, group_size)
        origins = view.origins(windowed_streams(*shape))[:, view.run]
        within = windowed_bounds(view.position, *shape)
        bounds = [(origin + lo, origin + hi) for origin, (lo, hi) in zip(origins, within, strict=True)]
        corrected = group_size > 1 and mass_correction
        bias = view.tensor(np.array([0, 0, math.log(group_size)]), torch.float32) if corrected else None
        return Visibility(_spans(view, *bounds), bias)

    return view.cached(("windowed", window, group_size, mass_correction), make)


def candidate_counts(position: np.ndarray, indexer: IndexerConfig) -> np.ndarray:
    return np.maximum(0, position - indexer.local_window + 1) // indexer.block_size


def has_choice(view: View, indexer: IndexerConfig) -> bool:
    """Whether any row of the documents, here or on another rank, has more candidates than it may keep."""
    return bool(view.lengths.max(initial=0) > indexer.first_position_with(indexer.top_k + 1))


def _candidates(view: View, block_size: int, counts: np.ndarray) -> Candidates:
    origin = view.origin(Stream(block_size))
    return Candidates(view.tensor(origin), view.tensor(counts), block_size, np.stack([origin, counts]))


def candidates_for(view: View, indexer: IndexerConfig) -> Candidates:
    """Padding rows have none, so they select nothing and add no KL."""

    def make() -> Candidates:
        return _candidates(view, indexer.block_size, candidate_counts(view.position, indexer) * view.is_real)

    return view.cached(("candidates", indexer), make)


def sparse_visibility(view: View, indexer: IndexerConfig, routes: Tensor) -> Visibility:
    """A row that keeps all its candidates reads them as a span, which needs no plan and no gathering."""

    def make() -> tuple[Tensor, Candidates]:
        origin, counts = view.origin(ALL_TEXT), candidate_counts(view.position, indexer)
        if not view.is_step:  # a step pads every row's span to the longest
            counts = counts * (counts > indexer.top_k)
        spans = _spans(view, (origin + counts * indexer.block_size, origin + view.position + 1))
        return spans, _candidates(view, indexer.block_size, counts * view.is_real)

    spans, candidates = view.cached(("sparse", indexer), make)
    return Visibility(spans, selection=Selection(routes, candidates))


def keys_seen(position: np.ndarray, config: ModelConfig, layer: Layer, sparse: bool) -> np.ndarray:
    """How many keys the text query at each position reads."""
    if layer.window_chunks is not None:
        bounds = windowed_bounds(position, config.chunk_size, layer.window_chunks, layer.group_size)
        return np.sum([hi - lo for lo, hi in bounds], 0)
    if layer.indexer and sparse:
        dropped = np.maximum(0, candidate_counts(position, layer.indexer) - layer.indexer.top_k)
        return position + 1 - dropped * layer.indexer.block_size
    return position + 1
