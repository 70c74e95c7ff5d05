"""Dealing work to ranks: a pack's documents over cp, and a step's samples over dp."""

import heapq
from collections.abc import Sequence

import numpy as np

from sksa_train.model.sequence.streams import Segments

# A document is short if this many of them would fit one rank's share of the pack.
_SHORT_PER_RANK = 16


def zigzag(padded: np.ndarray, chunk_size: int, n_ranks: int) -> tuple[Segments, np.ndarray]:
    """Cut documents into segments, in order, and name each segment's rank.

    Rank r of n holds segments r and 2n-1-r of a document, which evens out causal attention.
    Short documents go whole to whichever rank has the fewest rows, and need no traffic.
    """
    is_long = padded * n_ranks * _SHORT_PER_RANK > padded.sum()
    long, short = np.flatnonzero(is_long), np.flatnonzero(~is_long)
    cuts = padded[long, None] // chunk_size * np.arange(2 * n_ranks + 1) // (2 * n_ranks) * chunk_size
    # Under a budget only a document's start is cheap, so by falling length every other one is mirrored.
    mirrored = np.argsort(np.argsort(-padded[long], kind="stable")) % 2
    there_and_back = np.r_[:n_ranks, n_ranks - 1 : -1 : -1]
    segment_rank = np.where(mirrored[:, None], n_ranks - 1 - there_and_back, there_and_back).ravel()
    rows = np.bincount(segment_rank, np.diff(cuts).ravel(), n_ranks)

    document = np.r_[long.repeat(2 * n_ranks), short]
    start = np.r_[cuts[:, :-1].ravel(), np.zeros_like(short)]
    stop = np.r_[cuts[:, 1:].ravel(), padded[short]]
    rank = np.r_[segment_rank, deal(padded[short].tolist(), rows.tolist())]
    order = np.argsort(document, kind="stable")
    order = order[(stop > start)[order]]
    return Segments(document[order], start[order], stop[order]), rank[order]


def deal(costs: Sequence[float], loads: Sequence[float], limit: int | None = None) -> np.ndarray:
    """Each item's rank: costliest first, to the least loaded rank that has fewer than `limit`."""
    ranks = np.empty(len(costs), dtype=np.int64)
    heap = sorted((load, rank, 0) for rank, load in enumerate(loads))
    for item in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank, held = heapq.heappop(heap)
        ranks[item] = rank
        if held + 1 != limit:
            heapq.heappush(heap, (load + costs[item], rank, held + 1))
    return ranks
