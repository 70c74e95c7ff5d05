"""Triton attention kernels.

The forward and dQ kernels take a tile of queries, times the heads that share a key, against its
spans and the gathered union of its selected blocks. The dK/dV kernel takes contiguous keys against
the gathered queries that read them. No kernel uses atomics, so results repeat bit for bit.
Logits are kept in base 2.
"""

import triton
import triton.language as tl

from sksa_train.ops.runtime.tiles import LOG2_E, dot, load_rows, store_rows, union_keys


@triton.jit
def _forward_step(state, inputs, logits, k, v):
    """Online softmax. The running maximum starts finite, so a masked row never makes a NaN."""
    total, peak, mass = state
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return dot(weights, v, total * decay[:, None]), new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def _dq_step(state, inputs, logits, k, v):
    grad, lse, delta = inputs
    d_logits = tl.exp2(logits - lse[:, None]) * (dot(grad, tl.trans(v)) - delta[:, None])
    return (dot(d_logits, k, state[0]),)


@triton.jit(do_not_specialize=["n_rows"])
def query_tile_kernel(
    Q, K, V, Out, Lse, Grad, Delta, DQ, Spans, SpanBias, Unions, Counts, Bits,
    n_rows, capacity, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    SPANS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, TILE_HEADS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATHER_STAGES: tl.constexpr,
):  # fmt: skip
    """The forward pass, or with `Grad` the query's gradient and Delta = sum(out * grad)."""
    # Late tiles have the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    first_head = tl.program_id(1) * TILE_HEADS
    kv_head = first_head // (HEADS // KV_HEADS)
    member = tl.arange(0, ROWS) // TILE_HEADS
    token = tile * TILE + member
    live = (member < TILE) & (token < n_rows)
    rows = token * HEADS + first_head + tl.arange(0, ROWS) % TILE_HEADS
    q = load_rows(Q, rows, live, DIM, PADDED)
    total = tl.zeros([ROWS, PADDED], tl.float32)
    if Grad is None:
        step: tl.constexpr = _forward_step
        inputs = (q,)
        state = (total, tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32))
    else:
        step: tl.constexpr = _dq_step
        grad = load_rows(Grad, rows, live, DIM, PADDED)
        delta = tl.sum(grad.to(tl.float32) * load_rows(Out, rows, live, DIM, PADDED).to(tl.float32), 1)
        tl.store(Delta + rows, delta, mask=live)
        inputs = (grad, tl.load(Lse + rows, mask=live, other=0.0) * LOG2_E, delta)
        state = (total,)

    for span in tl.static_range(SPANS):
        lo = tl.load(Spans + (token * SPANS + span) * 2, mask=live, other=0)
        hi = tl.load(Spans + (token * SPANS + span) * 2 + 1, mask=live, other=0)
        end = tl.max(tl.where(hi > lo, hi, 0))
        begin = tl.min(tl.where(hi > lo, lo, end))
        shared_lo, shared_hi = tl.max(lo), tl.min(tl.where(live, hi, end))
        for start in range(begin, end, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            key_rows = keys.to(tl.int64) * KV_HEADS + kv_head
            k = load_rows(K, key_rows, keys < end, DIM, PADDED)
            v = load_rows(V, key_rows, keys < end, DIM, PADDED)
            logits = dot(q, tl.trans(k)) * (scale * LOG2_E)
            if SpanBias is not None:
                logits += tl.load(SpanBias + span) * LOG2_E
            if (start < shared_lo) | (start + COLUMNS > shared_hi):
                seen = (keys[None, :] >= lo[:, None]) & (keys[None, :] < hi[:, None])
                logits = tl.where(seen, logits, -float("inf"))
            state = step(state, inputs, logits, k, v)

    if Unions is not None:
        SLOTS: tl.constexpr = COLUMNS // BLOCK
        count = tl.load(Counts + tile)
        words = Bits + tile * (capacity // SLOTS) * TILE + member
        bit = tl.full([COLUMNS], 1, Bits.dtype.element_ty) << (tl.arange(0, COLUMNS) // BLOCK)
        for index in tl.range(tl.cdiv(count, SLOTS), num_stages=GATHER_STAGES):
            keys, exists = union_keys(Unions + tile * capacity, count, index * SLOTS, COLUMNS, BLOCK)
            key_rows = keys.to(tl.int64) * KV_HEADS + kv_head
            k = load_rows(K, key_rows, exists, DIM, PADDED)
            v = load_rows(V, key_rows, exists, DIM, PADDED)
            chosen = (tl.load(words + index * TILE, mask=live, other=0)[:, None] & bit[None, :]) != 0
            logits = tl.where(chosen, dot(q, tl.trans(k)) * (scale * LOG2_E), -float("inf"))
            state = step(state, inputs, logits, k, v)

    if Grad is None:
        total, peak, mass = state
        divisor = tl.where(mass == 0, 1.0, mass)
        store_rows(Out, rows, live, total / divisor[:, None], DIM, PADDED)
        tl.store(Lse + rows, tl.where(mass == 0, -float("inf"), (peak + tl.log2(divisor)) / LOG2_E), mask=live)
    else:
        store_rows(DQ, rows, live, state[0] * scale, DIM, PADDED)


@triton.jit
def _dkv_step(dk, dv, k, v, pointers, rows, live, seen, bias, scale, DIM: tl.constexpr, PADDED: tl.constexpr):
    Q, Grad, Lse, Delta = pointers
    q = load_rows(Q, rows, live, DIM, PADDED)
    grad = load_rows(Grad, rows, live, DIM, PADDED)
    shift = (tl.load(Lse + rows, mask=live, other=0.0) - bias) * LOG2_E
    weights = tl.exp2(tl.where(seen, dot(k, tl.trans(q)) * (scale * LOG2_E) - shift[None, :], -float("inf")))
    dv = dot(weights, grad, dv)
    d_logits = weights * (dot(v, tl.trans(grad)) - tl.load(Delta + rows, mask=live, other=0.0)[None, :])
    return dot(d_logits, q, dk), dv


@triton.jit(do_not_specialize=["n_keys", "n_slabs"])
def key_tile_kernel(
    Q, K, V, Lse, Grad, Delta, DK, DV, Spans, SpanBias, SpanReaders, Order, ReaderEnds, Readers, ReaderBits,
    n_keys, n_slabs, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    SPANS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATHER_STAGES: tl.constexpr,
):  # fmt: skip
    """The gradients of COLUMNS keys and values. Rows run over readers times the group's heads.

    Registers would spill if row numbers were int64 before they are scaled, or if loops hoisted their invariants.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    n_tiles = tl.num_programs(0) // KV_HEADS
    if Order is None:  # one head at a time, so that its gathered queries stay in cache
        tile, kv_head = tl.program_id(0) % n_tiles, tl.program_id(0) // n_tiles
    else:
        tile, kv_head = tl.load(Order + tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    keys = tile * COLUMNS + tl.arange(0, COLUMNS)
    corner = (tile.to(tl.int64) * COLUMNS * KV_HEADS + kv_head) * DIM
    key_rows = tl.arange(0, COLUMNS) * KV_HEADS
    k = load_rows(K + corner, key_rows, keys < n_keys, DIM, PADDED)
    v = load_rows(V + corner, key_rows, keys < n_keys, DIM, PADDED)
    dk = tl.zeros([COLUMNS, PADDED], tl.float32)
    dv = tl.zeros([COLUMNS, PADDED], tl.float32)
    pointers = (Q, Grad, Lse, Delta)

    if Spans is not None:
        for span in tl.range(SPANS, disable_licm=True):
            first = tl.load(SpanReaders + (tile * SPANS + span) * 2)
            count = (tl.load(SpanReaders + (tile * SPANS + span) * 2 + 1) - first) * GROUP
            bias = 0.0 if SpanBias is None else tl.load(SpanBias + span)
            for start in tl.range(0, count, ROWS, disable_licm=True):
                item = start + tl.arange(0, ROWS)
                live = item < count
                token = first + item // GROUP
                lo = tl.load(Spans + (token * SPANS + span) * 2, mask=live, other=0)
                hi = tl.load(Spans + (token * SPANS + span) * 2 + 1, mask=live, other=0)
                seen = (keys[:, None] >= lo[None, :]) & (keys[:, None] < hi[None, :])
                rows = token * HEADS + kv_head * GROUP + item % GROUP
                dk, dv = _dkv_step(dk, dv, k, v, pointers, rows, live, seen, bias, scale, DIM, PADDED)

    if Readers is not None:
        bit = tl.full([COLUMNS], 1, ReaderBits.dtype.element_ty) << (tl.arange(0, COLUMNS) // BLOCK)
        for slab in tl.range(n_slabs, disable_licm=True):
            ends = ReaderEnds + slab * n_tiles.to(tl.int64) + tile
            begin = tl.load(ends)
            n_items = (tl.load(ends + 1) - begin).to(tl.int32) * GROUP
            for start in tl.range(0, n_items, ROWS, num_stages=GATHER_STAGES, disable_licm=True):
                item = start + tl.arange(0, ROWS)
                live = item < n_items
                token = tl.load(Readers + begin + item // GROUP, mask=live, other=0)
                seen = (tl.load(ReaderBits + begin + item // GROUP, mask=live, other=0)[None, :] & bit[:, None]) != 0
                rows = token * HEADS + kv_head * GROUP + item % GROUP
                dk, dv = _dkv_step(dk, dv, k, v, pointers, rows, live, seen, 0.0, scale, DIM, PADDED)

    store_rows(DK + corner, key_rows, keys < n_keys, dk * scale, DIM, PADDED)
    store_rows(DV + corner, key_rows, keys < n_keys, dv, DIM, PADDED)
