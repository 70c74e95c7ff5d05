"""Triton attention kernels. Logits are kept in base 2.

`query_tile_kernel` takes a tile of queries, times the heads that share a key, against its spans and
the gathered union of its selected blocks. It is the forward pass, and the backward with five
products, which adds to dK and dV with atomics. The deterministic backward leaves those two to
`key_tile_kernel`, which takes contiguous keys against the gathered queries that read them.
"""

import triton
import triton.language as tl

from sksa_train.ops.runtime.tiles import LOG2_E, add_to_rows, dot, load_rows, store_rows, union_keys


@triton.jit
def _forward_step(state, logits, v):
    """Online softmax. The running maximum starts finite, so a masked row never makes a NaN."""
    total, peak, mass = state
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    if v is not None:
        total = dot(weights, v, total * decay[:, None])
    return total, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def _sum_by_key(weights, rows, TRANSPOSED: tl.constexpr):
    """weights^T rows. Warp groups multiply 64 rows at a time, which the transposed product has for any step."""
    if TRANSPOSED:
        return tl.trans(dot(tl.trans(rows), weights))
    else:
        return dot(tl.trans(weights), rows)


@triton.jit
def _step(
    state, inputs, logits, k, v, DK, DV, key_rows, exists,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """With P = softmax and dS = P (dO V^T - delta):  dV += P^T dO,  dK += dS^T Q,  dQ += dS K, before the scale."""
    if len(inputs) == 1:
        return _forward_step(state, logits, v)
    else:
        q, grad, lse, delta = inputs
        weights = tl.exp2(logits - lse[:, None])
        d_logits = (weights * (dot(grad, tl.trans(v)) - delta[:, None])).to(q.dtype)
        if DK is not None:
            add_to_rows(DV, key_rows, exists, _sum_by_key(weights.to(q.dtype), grad, TRANSPOSED), V_DIM, v.shape[1])
            add_to_rows(DK, key_rows, exists, _sum_by_key(d_logits, q, TRANSPOSED), DIM, k.shape[1])
        return (dot(d_logits, k, state[0]),)


@triton.jit(do_not_specialize=["n_rows"])
def query_tile_kernel(
    Q, K, V, DK, DV, Out, Lse, Grad, Delta, DQ, Spans, SpanBias, Unions, Counts, Bits,
    n_rows, capacity, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, SPANS: tl.constexpr, BLOCK: tl.constexpr,
    TILE: tl.constexpr, TILE_HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NEAR: tl.constexpr, TRANSPOSED: tl.constexpr, GATHER_STAGES: tl.constexpr,
):  # fmt: skip
    """Without `Grad`, the forward pass; without `V` too, only its log-sum-exp.

    With `Grad`, dQ, and either dK and dV, or Delta = sum(out * grad) for `key_tile_kernel`.
    The first words of `Bits` are for the span's first NEAR keys, which are left out of the union.
    """
    # Late tiles have the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    first_head = tl.program_id(1) * TILE_HEADS
    kv_head = first_head // (HEADS // KV_HEADS)
    member = tl.arange(0, ROWS) // TILE_HEADS
    token = tile * TILE + member
    live = (member < TILE) & (token < n_rows)
    rows = token * HEADS + first_head + tl.arange(0, ROWS) % TILE_HEADS
    q = load_rows(Q, rows, live, DIM, PADDED)
    if Grad is None:
        inputs = (q,)
        peak, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        state = (tl.zeros([ROWS, V_PADDED], tl.float32), peak, mass)
    else:
        grad = load_rows(Grad, rows, live, V_DIM, V_PADDED)
        delta = tl.sum(grad.to(tl.float32) * load_rows(Out, rows, live, V_DIM, V_PADDED).to(tl.float32), 1)
        if Delta is not None:
            tl.store(Delta + rows, delta, mask=live)
        inputs = (q, grad, tl.load(Lse + rows, mask=live, other=0.0) * LOG2_E, delta)
        state = (tl.zeros([ROWS, PADDED], tl.float32),)

    if Unions is not None:
        SLOTS: tl.constexpr = COLUMNS // BLOCK
        words = Bits + tile * (capacity // SLOTS) * TILE + member
        bit = tl.full([COLUMNS], 1, Bits.dtype.element_ty) << (tl.arange(0, COLUMNS) // BLOCK)

    for span in tl.static_range(SPANS):
        lo = tl.load(Spans + (token * SPANS + span) * 2, mask=live, other=0)
        hi = tl.load(Spans + (token * SPANS + span) * 2 + 1, mask=live, other=0)
        end = tl.max(tl.where(hi > lo, hi, 0))
        begin = tl.min(tl.where(hi > lo, lo, end))
        if NEAR > 0:
            begin = begin // BLOCK * BLOCK
        shared_lo, shared_hi = tl.max(lo), tl.min(tl.where(live, hi, end))
        for start in range(begin, end, COLUMNS):
            keys = start + tl.arange(0, COLUMNS)
            key_rows = keys.to(tl.int64) * KV_HEADS + kv_head
            k = load_rows(K, key_rows, keys < end, DIM, PADDED)
            v = None if V is None else load_rows(V, key_rows, keys < end, V_DIM, V_PADDED)
            logits = dot(q, tl.trans(k)) * (scale * LOG2_E)
            if SpanBias is not None:
                logits += tl.load(SpanBias + span) * LOG2_E
            if (start < shared_lo) | (start + COLUMNS > shared_hi):
                seen = (keys[None, :] >= lo[:, None]) & (keys[None, :] < hi[:, None])
                if NEAR > 0:
                    step = tl.full([ROWS], 0, tl.int32) + (start - begin) // COLUMNS
                    word = tl.load(words + step * TILE, mask=live & (step < NEAR // COLUMNS), other=0)
                    seen |= (word[:, None] & bit[None, :]) != 0
                logits = tl.where(seen, logits, -float("inf"))
            state = _step(state, inputs, logits, k, v, DK, DV, key_rows, keys < end, DIM, V_DIM, TRANSPOSED)

    if Unions is not None:
        count = tl.load(Counts + tile)
        for index in tl.range(NEAR // COLUMNS, tl.cdiv(count, SLOTS), num_stages=GATHER_STAGES):
            keys, exists = union_keys(Unions + tile * capacity, count, index * SLOTS, COLUMNS, BLOCK)
            key_rows = keys.to(tl.int64) * KV_HEADS + kv_head
            k = load_rows(K, key_rows, exists, DIM, PADDED)
            v = None if V is None else load_rows(V, key_rows, exists, V_DIM, V_PADDED)
            chosen = (tl.load(words + index * TILE, mask=live, other=0)[:, None] & bit[None, :]) != 0
            logits = tl.where(chosen, dot(q, tl.trans(k)) * (scale * LOG2_E), -float("inf"))
            state = _step(state, inputs, logits, k, v, DK, DV, key_rows, exists, DIM, V_DIM, TRANSPOSED)

    if Grad is None:
        total, peak, mass = state
        divisor = tl.where(mass == 0, 1.0, mass)
        if V is not None:
            store_rows(Out, rows, live, total / divisor[:, None], V_DIM, V_PADDED)
        tl.store(Lse + rows, tl.where(mass == 0, -float("inf"), (peak + tl.log2(divisor)) / LOG2_E), mask=live)
    else:
        store_rows(DQ, rows, live, state[0] * scale, DIM, PADDED)


@triton.jit
def _dkv_step(dk, dv, k, v, pointers, rows, live, seen, bias, scale, DIM: tl.constexpr, V_DIM: tl.constexpr):
    Q, Grad, Lse, Delta = pointers
    q = load_rows(Q, rows, live, DIM, k.shape[1])
    grad = load_rows(Grad, rows, live, V_DIM, v.shape[1])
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
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, SPANS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GATHER_STAGES: tl.constexpr,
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
    corner = tile.to(tl.int64) * COLUMNS * KV_HEADS + kv_head
    key_rows = tl.arange(0, COLUMNS) * KV_HEADS
    k = load_rows(K + corner * DIM, key_rows, keys < n_keys, DIM, PADDED)
    v = load_rows(V + corner * V_DIM, key_rows, keys < n_keys, V_DIM, V_PADDED)
    dk = tl.zeros([COLUMNS, PADDED], tl.float32)
    dv = tl.zeros([COLUMNS, V_PADDED], tl.float32)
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
                dk, dv = _dkv_step(dk, dv, k, v, pointers, rows, live, seen, bias, scale, DIM, V_DIM)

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
                dk, dv = _dkv_step(dk, dv, k, v, pointers, rows, live, seen, 0.0, scale, DIM, V_DIM)

    store_rows(DK + corner * DIM, key_rows, keys < n_keys, dk * scale, DIM, PADDED)
    store_rows(DV + corner * V_DIM, key_rows, keys < n_keys, dv, V_DIM, V_PADDED)
