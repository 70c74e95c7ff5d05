"""Triton kernels for index scores and for each row's top-k."""

import triton
import triton.language as tl

from sksa_train.ops.runtime.tiles import dot, load_rows, union_keys

_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["Counts", "n_rows"])
def index_scores_kernel(
    Q, K, W, Unions, Counts, Scores, n_rows, capacity,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Scores[row, slot] for every slot of the row's tile, whether or not the row may choose it."""
    RELOAD: tl.constexpr = K.dtype.element_ty == tl.float32  # kept over all heads, fp32 keys would spill registers
    tile = tl.program_id(1).to(tl.int64)
    count = tl.load(Counts + tile)
    for first in range(tl.program_id(0) * COLUMNS, count, tl.num_programs(0) * COLUMNS):
        token = tile * ROWS + tl.arange(0, ROWS)
        live = token < n_rows
        blocks, exists = union_keys(Unions + tile * capacity, count, first, COLUMNS, 1)
        k = load_rows(K, blocks, exists, DIM, PADDED)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for head in tl.range(HEADS, disable_licm=RELOAD):
            if RELOAD:
                k = load_rows(K, blocks, exists, DIM, PADDED)
            q = load_rows(Q, token * HEADS + head, live, DIM, PADDED)
            weight = tl.load(W + token * HEADS + head, mask=live, other=0.0)
            total += weight[:, None] * tl.maximum(dot(q, tl.trans(k)), 0.0, propagate_nan=tl.PropagateNan.ALL)
        slot = first + tl.arange(0, COLUMNS)
        tl.store(Scores + token[:, None] * capacity + slot[None, :], total, mask=live[:, None])


@triton.jit
def _ranks(scores, ids, count, SINKS: tl.constexpr):
    """Scores as int32 of the same order, with sinks highest and missing entries alone lowest."""
    exists = ids < count[:, None]
    value = tl.load(scores[:, None] + ids, mask=exists, other=0.0)
    bits = value.to(tl.int32, bitcast=True)
    rank = tl.minimum(tl.where(bits < 0, -(bits & _HIGHEST), bits), _HIGHEST - 1)
    return tl.where(exists, tl.where(ids < SINKS, _HIGHEST, rank), _LOWEST)


@triton.jit
def _count_at_least(ranks, count, threshold, LANES: tl.constexpr):
    found = tl.zeros([count.shape[0], LANES], tl.int32)
    for start in range(0, tl.max(count), LANES):
        place = start + tl.arange(0, LANES)[None, :]
        exists = place < count[:, None]
        rank = tl.load(ranks[:, None] + place, mask=exists, other=0)
        found += (exists & (rank >= threshold[:, None])).to(tl.int32)
    return tl.sum(found, 1)


@triton.jit(do_not_specialize=["n_rows"])
def top_k_kernel(
    Scores, Offsets, Counts, KeptRanks, KeptIds, Routes, n_rows, capacity,
    TOP_K: tl.constexpr, SINKS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Bound the K-th score from below, keep what passes, and bisect among those few."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    count = tl.load(Counts + row, mask=row < n_rows, other=0)
    scores = Scores + row * capacity + tl.load(Offsets + row, mask=row < n_rows, other=0)
    kept_ranks, kept_ids = KeptRanks + row * capacity, KeptIds + row * capacity
    lane = tl.arange(0, LANES)[None, :]

    # The K-th largest of the lanes' maxima is at most the K-th largest score. Both searches set
    # one bit at a time, from the top, in the order-preserving unsigned form rank ^ _LOWEST.
    peaks = tl.full([ROWS, LANES], _LOWEST, tl.int32)
    for start in range(0, tl.max(count), LANES):
        peaks = tl.maximum(peaks, _ranks(scores, start + lane, count, SINKS))
    bound = tl.full([ROWS], _LOWEST, tl.int32)
    one = tl.full([ROWS], 1, tl.int32)
    for index in range(18):
        trial = bound ^ (one << (31 - index))
        bound = tl.where(tl.sum((peaks >= trial[:, None]).to(tl.int32), 1) >= TOP_K, trial, bound)

    n_kept = tl.zeros_like(count)
    for start in range(0, tl.max(count), LANES):
        rank = _ranks(scores, start + lane, count, SINKS)
        keep = (rank >= bound[:, None]) & (rank != _LOWEST)
        place = n_kept[:, None] + tl.cumsum(keep.to(tl.int32), 1) - 1
        tl.store(kept_ranks[:, None] + place, rank, mask=keep)
        tl.store(kept_ids[:, None] + place, start + lane, mask=keep)
        n_kept += tl.sum(keep.to(tl.int32), 1)
    tl.debug_barrier()  # other threads read what this one stored

    KEPT_LANES: tl.constexpr = LANES // 2
    threshold = tl.full([ROWS], _LOWEST, tl.int32)
    for index in range(32):
        trial = threshold ^ (one << (31 - index))
        threshold = tl.where(_count_at_least(kept_ranks, n_kept, trial, KEPT_LANES) >= TOP_K, trial, threshold)
    above = _count_at_least(kept_ranks, n_kept, tl.minimum(threshold, _HIGHEST - 1) + 1, KEPT_LANES)
    ties_left = TOP_K - tl.where(threshold == _HIGHEST, 0, above)

    n_chosen = tl.zeros_like(count)
    for start in range(0, tl.max(n_kept), KEPT_LANES):
        source = start + tl.arange(0, KEPT_LANES)[None, :]
        exists = source < n_kept[:, None]
        kept = tl.load(kept_ranks[:, None] + source, mask=exists, other=_LOWEST)
        tied = (exists & (kept == threshold[:, None])).to(tl.int32)
        chosen = (kept > threshold[:, None]) | ((tied != 0) & (tl.cumsum(tied, 1) <= ties_left[:, None]))
        target = n_chosen[:, None] + tl.cumsum(chosen.to(tl.int32), 1) - 1
        tl.store(Routes + row[:, None] * TOP_K + target, tl.load(kept_ids[:, None] + source, mask=chosen), mask=chosen)
        n_chosen += tl.sum(chosen.to(tl.int32), 1)
        ties_left -= tl.sum(tied, 1)
