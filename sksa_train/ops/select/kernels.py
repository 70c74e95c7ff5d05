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
        blocks = union_keys(Unions + tile * capacity, count, first, COLUMNS, 1)
        k = load_rows(K, blocks, None, DIM, PADDED)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for head in tl.range(HEADS, disable_licm=RELOAD):
            if RELOAD:
                k = load_rows(K, blocks, None, DIM, PADDED)
            q = load_rows(Q, token * HEADS + head, live, DIM, PADDED)
            weight = tl.load(W + token * HEADS + head, mask=live, other=0.0)
            total += weight[:, None] * tl.maximum(dot(q, tl.trans(k)), 0.0, propagate_nan=tl.PropagateNan.ALL)
        slot = first + tl.arange(0, COLUMNS)
        tl.store(Scores + token[:, None] * capacity + slot[None, :], total, mask=live[:, None])


@triton.jit
def _ranks(scores, place, first, count, SINKS: tl.constexpr):
    """Scores as int32 of the same order, with sinks highest and missing entries alone lowest.

    A row's scores lie from place `first` on. Whole runs of 16 are read, so that the loads are vectors.
    """
    value = tl.load(scores[:, None] + place, mask=place < ((first + count + 15) // 16 * 16)[:, None], other=0.0)
    bits, ids = value.to(tl.int32, bitcast=True), place - first[:, None]
    rank = tl.minimum(tl.where(bits < 0, -(bits & _HIGHEST), bits), _HIGHEST - 1)
    return tl.where((ids >= 0) & (ids < count[:, None]), tl.where(ids < SINKS, _HIGHEST, rank), _LOWEST)


@triton.jit
def _count_at_least(held, listed, n_listed, threshold):
    """Among the ranks `held` in registers, and those that follow them in the lists of `n_listed`."""
    LANES: tl.constexpr = held.shape[1]
    found = (held >= threshold[:, None]).to(tl.int32)
    if listed is not None:
        for start in range(LANES, tl.max(n_listed), LANES):
            place = start + tl.arange(0, LANES)[None, :]
            rank = tl.load(listed[:, None] + place, mask=place < n_listed[:, None], other=_LOWEST)
            found += (rank >= threshold[:, None]).to(tl.int32)
    return tl.sum(found, 1)


@triton.jit
def _bisect(held, listed, n_listed, lo, hi, TOP_K: tl.constexpr, SLACK: tl.constexpr):
    """A threshold in [lo, hi] that TOP_K ranks reach, and unless they tie at most SLACK more. TOP_K reach `lo`."""
    while tl.max((lo < hi).to(tl.int32)) != 0:
        middle = (lo >> 1) + (hi >> 1) + ((lo | hi) & 1)
        found = _count_at_least(held, listed, n_listed, middle)
        searching, enough = lo < hi, found >= TOP_K
        lo = tl.where(searching & enough, middle, lo)
        hi = tl.where(searching & (found <= TOP_K + SLACK), middle - (found < TOP_K).to(tl.int32), hi)
    return lo


@triton.jit(do_not_specialize=["n_rows"])
def top_k_kernel(
    Scores, Offsets, Counts, KeptRanks, KeptIds, Routes, n_rows, capacity,
    TOP_K: tl.constexpr, SINKS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Bound the K-th score from below, keep what passes, and bisect among those few.

    A row's count is 0 or above TOP_K. A program whose rows all have 0 leaves at once.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    count = tl.load(Counts + row, mask=row < n_rows, other=0)
    if tl.max(count) > 0:
        offset = tl.load(Offsets + row, mask=row < n_rows, other=0)
        scores, first = Scores + row * capacity + offset // 16 * 16, offset % 16
        kept_ranks, kept_ids = KeptRanks + row * capacity, KeptIds + row * capacity
        lane, end = tl.arange(0, LANES)[None, :], tl.max(first + count)

        # The K-th largest of the lanes' maxima is at most the K-th largest score.
        peaks = tl.full([ROWS, LANES], _LOWEST, tl.int32)
        for start in range(0, end, LANES):
            peaks = tl.maximum(peaks, _ranks(scores, start + lane, first, count, SINKS))
        highest = tl.max(peaks, 1)
        if LANES >= TOP_K:
            bound = tl.min(tl.where(peaks == _LOWEST, _HIGHEST, peaks), 1)
            bound = _bisect(peaks, None, None, bound, highest, TOP_K, TOP_K // 8)
        else:
            bound = tl.full([ROWS], _LOWEST + 1, tl.int32)

        # Scattering takes an address for each entry, so those scans go in shorter steps, which need fewer registers.
        STEP: tl.constexpr = LANES // 4
        step = tl.arange(0, STEP)[None, :]
        n_kept = tl.zeros_like(count)
        for start in range(0, end, STEP):
            rank = _ranks(scores, start + step, first, count, SINKS)
            keep = rank >= bound[:, None]
            place = n_kept[:, None] + tl.cumsum(keep.to(tl.int32), 1) - 1
            tl.store(kept_ranks[:, None] + place, rank, mask=keep)
            tl.store(kept_ids[:, None] + place, start + step - first[:, None], mask=keep)
            n_kept += tl.sum(keep.to(tl.int32), 1)
        tl.debug_barrier()  # other threads read what this one stored

        # Some 1.5 TOP_K are kept, so they fit in registers unless many scores tie.
        held = tl.load(kept_ranks[:, None] + lane, mask=lane < n_kept[:, None], other=_LOWEST)
        threshold = _bisect(held, kept_ranks, n_kept, bound, highest, TOP_K, 0)
        above = _count_at_least(held, kept_ranks, n_kept, tl.minimum(threshold, _HIGHEST - 1) + 1)
        ties_left = TOP_K - tl.where(threshold == _HIGHEST, 0, above)

        n_chosen = tl.zeros_like(count)
        for start in range(0, tl.max(n_kept), STEP):
            exists = start + step < n_kept[:, None]
            kept = tl.load(kept_ranks[:, None] + start + step, mask=exists, other=_LOWEST)
            tied = (kept == threshold[:, None]).to(tl.int32)
            chosen = (kept > threshold[:, None]) | ((tied != 0) & (tl.cumsum(tied, 1) <= ties_left[:, None]))
            target = n_chosen[:, None] + tl.cumsum(chosen.to(tl.int32), 1) - 1
            ids = tl.load(kept_ids[:, None] + start + step, mask=chosen)
            tl.store(Routes + row[:, None] * TOP_K + target, ids, mask=chosen)
            n_chosen += tl.sum(chosen.to(tl.int32), 1)
            ties_left -= tl.sum(tied, 1)
