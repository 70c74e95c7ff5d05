"""Triton kernels of the indexer's KL. They work on [rows, slots of the tile's union] buffers."""

import triton
import triton.language as tl

from sksa_train.ops.kl.twin import PROBABILITY_FLOOR
from sksa_train.ops.runtime.tiles import LOG2_E, dot, load_rows, store_rows, union_keys

_FLOOR = tl.constexpr(PROBABILITY_FLOOR)
# A score's gradient lies in [-1, 1] and is mostly tiny. Scaled by this, it survives fp16.
_LIFT = tl.constexpr(2.0**14)


@triton.jit(do_not_specialize=["Counts", "n_rows"])
def teacher_kernel(
    Q, K, Lse, Unions, Counts, Targets, n_rows, capacity, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, POOL_MAX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attention probabilities summed over heads, then pooled per block. Nothing is masked."""
    SLOTS: tl.constexpr = COLUMNS // BLOCK
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile = tl.program_id(1).to(tl.int64)
    count = tl.load(Counts + tile)
    # With groups of heads, whatever a loop hoisted would spill registers.
    for first in tl.range(tl.program_id(0) * SLOTS, count, tl.num_programs(0) * SLOTS, disable_licm=GROUP > 1):
        token = tile * ROWS + tl.arange(0, ROWS)
        live = token < n_rows
        keys = union_keys(Unions + tile * capacity, count, first, COLUMNS, BLOCK)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for kv_head in tl.range(KV_HEADS, disable_licm=GROUP > 1):
            k = load_rows(K + kv_head * DIM, keys, None, DIM, PADDED, KV_HEADS)
            for member in range(GROUP):
                rows = token * HEADS + kv_head * GROUP + member
                q = load_rows(Q, rows, live, DIM, PADDED)
                lse = tl.load(Lse + rows, mask=live, other=0.0) * LOG2_E
                total += tl.exp2(dot(q, tl.trans(k)) * (scale * LOG2_E) - lse[:, None])
        by_block = tl.reshape(total, [ROWS, SLOTS, BLOCK])
        pooled = tl.max(by_block, 2) if POOL_MAX else tl.sum(by_block, 2)
        slot = first + tl.arange(0, SLOTS)
        tl.store(Targets + token[:, None] * capacity + slot[None, :], pooled, mask=live[:, None])


@triton.jit
def _row_entries(Slots, row, offset, count, capacity, place, TOP_K: tl.constexpr):
    """Buffer offsets of the rows' entries: their routes' slots, or a range of slots."""
    exists = place < count[:, None]
    if Slots is None:
        slot = offset[:, None] + place
    else:
        slot = tl.load(Slots + row[:, None] * TOP_K + place, mask=exists, other=-1)
        exists = slot >= 0
    return row[:, None] * capacity + slot, exists


@triton.jit(do_not_specialize=["n_rows"])
def row_kl_kernel(
    Targets, Scores, Slots, Offsets, Counts, Losses, DScores, n_rows, capacity,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each row's KL, and its gradient by the scores into a zeroed buffer."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < n_rows
    if Slots is None:
        offset = tl.load(Offsets + row, mask=live, other=0)
        count = tl.load(Counts + row, mask=live, other=0)
    else:
        offset = tl.zeros([ROWS], tl.int32)
        count = tl.where(live, TOP_K, 0)
    lane = tl.arange(0, LANES)[None, :]

    # Sums stay per lane inside the loops: Triton 3.6 fails to compile a carried sum of loads.
    masses = tl.zeros([ROWS, LANES], tl.float32)
    peak = tl.full([ROWS], -1e30, tl.float32)
    partition = tl.zeros([ROWS], tl.float32)
    for start in range(0, tl.max(count), LANES):
        at, exists = _row_entries(Slots, row, offset, count, capacity, start + lane, TOP_K)
        masses += tl.load(Targets + at, mask=exists, other=0.0)
        score = tl.load(Scores + at, mask=exists, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        partition = partition * tl.exp(peak - new_peak) + tl.sum(tl.exp(score - new_peak[:, None]), 1)
        peak = new_peak
    mass = tl.sum(masses, 1)
    log_partition = tl.log(tl.where(partition == 0, 1.0, partition))

    losses = tl.zeros([ROWS, LANES], tl.float32)
    for start in range(0, tl.max(count), LANES):
        at, exists = _row_entries(Slots, row, offset, count, capacity, start + lane, TOP_K)
        exists = exists & (mass != 0)[:, None]
        target = tl.load(Targets + at, mask=exists, other=0.0) / tl.where(mass == 0, 1.0, mass)[:, None]
        score = tl.load(Scores + at, mask=exists, other=0.0)
        log_student = tl.where(exists, score - peak[:, None] - log_partition[:, None], 0.0)
        losses += target * (tl.log(tl.maximum(target, _FLOOR)) - log_student)
        tl.store(DScores + at, ((tl.exp(log_student) - target) * _LIFT).to(DScores.dtype.element_ty), mask=exists)
    tl.store(Losses + row, tl.sum(losses, 1), mask=live)


@triton.jit(do_not_specialize=["Counts", "n_rows"])
def index_dq_kernel(
    Q, K, W, Unions, Counts, DScores, DQ, DW, n_rows, capacity,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With g = dI where q . k > 0 and u = g @ k:  dq = w u  and  dw = q . u, over one share of the union."""
    head, tile, share = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    token = tile * ROWS + tl.arange(0, ROWS)
    live = token < n_rows
    rows = token * HEADS + head
    q = load_rows(Q, rows, live, DIM, PADDED)
    count = tl.load(Counts + tile)
    pulled = tl.zeros([ROWS, PADDED], tl.float32)
    # Told of at least one step, the assembler overlaps the products' instructions. Otherwise it does not.
    end = tl.maximum(count, share * COLUMNS + 1)
    tl.assume(end > share * COLUMNS)
    for first in range(share * COLUMNS, end, tl.num_programs(2) * COLUMNS):
        slot = first + tl.arange(0, COLUMNS)
        k = load_rows(K, tl.load(Unions + tile * capacity + slot, mask=slot < count, other=0), None, DIM, PADDED)
        d_scores = tl.load(DScores + token[:, None] * capacity + slot[None, :], mask=live[:, None], other=0.0)
        pulled = dot(tl.where(dot(q, tl.trans(k)) > 0, d_scores, 0.0), k, pulled)
    pulled /= _LIFT
    own_rows = share.to(tl.int64) * n_rows * HEADS + rows
    store_rows(DQ, own_rows, live, pulled * tl.load(W + rows, mask=live, other=0.0)[:, None], DIM, PADDED)
    tl.store(DW + own_rows, tl.sum(pulled * q.to(tl.float32), 1), mask=live)


@triton.jit(do_not_specialize=["Counts", "n_rows"])
def index_dk_kernel(
    Q, K, WeightedQ, Unions, Counts, DScores, Partial, n_rows, capacity,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Partial[tile, slot] = g^T (w q) over one tile's rows and all heads."""
    tile = tl.program_id(1).to(tl.int64)
    count = tl.load(Counts + tile)
    for first in range(tl.program_id(0) * COLUMNS, count, tl.num_programs(0) * COLUMNS):
        slot = first + tl.arange(0, COLUMNS)
        k = load_rows(K, union_keys(Unions + tile * capacity, count, first, COLUMNS, 1), None, DIM, PADDED)
        pushed = tl.zeros([COLUMNS, PADDED], tl.float32)
        for half in tl.static_range(2):  # a whole tile of rows would spill registers
            token = tile * ROWS + half * (ROWS // 2) + tl.arange(0, ROWS // 2)
            live = token < n_rows
            d_scores = tl.load(DScores + token[None, :] * capacity + slot[:, None], mask=live[None, :], other=0.0)
            for head in range(HEADS):
                q = load_rows(Q, token * HEADS + head, live, DIM, PADDED)
                weighted = load_rows(WeightedQ, token * HEADS + head, live, DIM, PADDED)
                pushed = dot(tl.where(dot(k, tl.trans(q)) > 0, d_scores, 0.0), weighted, pushed)
        store_rows(Partial, tile * capacity + slot, slot < count, pushed / _LIFT, DIM, PADDED)


@triton.jit(do_not_specialize=["Starts", "Lengths", "n_blocks", "n_tiles"])
def sum_partials_kernel(
    Partial, Starts, Lengths, Places, DK, n_blocks, n_tiles, width, capacity,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """DK[block] += Partial[tile, the block's slot], tile by tile, so the order is fixed."""
    block = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = block < n_blocks
    total = load_rows(DK, block, live, DIM, PADDED)
    for index in range(n_tiles):
        tile = tl.full([ROWS], index, tl.int64)
        column = block - tl.load(Starts + index)
        inside = (column >= 0) & (column < tl.load(Lengths + index))
        if Places is None:
            slot = tl.where(inside, column, -1)
        else:
            slot = tl.load(Places + tile * width + column, mask=inside, other=-1)
        total += load_rows(Partial, tile * capacity + slot, slot >= 0, DIM, PADDED)
    store_rows(DK, block, live, total, DIM, PADDED)
