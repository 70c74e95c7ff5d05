"""Triton attention kernels. Logits are taken in base 2, and scaled only inside the exponent.

`query_tile_kernel` takes a tile of queries, times the heads that share a key, against its spans and
the gathered union of its selected blocks. It is the forward pass, and the backward with five
products, which adds to dK and dV with atomics. The deterministic backward leaves those two to
`key_tile_kernel`, which takes contiguous keys against the gathered queries that read them.
"""

import triton
import triton.language as tl

from sksa_train.ops.runtime.tiles import LOG2_E, add_to_rows, dot, load_rows, softmax_step, store_rows, union_keys


@triton.jit
def _sum_by_key(weights, rows, TRANSPOSED: tl.constexpr):
    """weights^T rows. Warp groups multiply 64 rows at a time, which the transposed product has for any step."""
    if TRANSPOSED:
        return tl.trans(dot(tl.trans(rows), weights))
    else:
        return dot(tl.trans(weights), rows)


@triton.jit
def _step(
    state, inputs, products, factor, k, v, DK, DV, keys,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """With P = softmax and dS = P (dO V^T - delta):  dV += P^T dO,  dK += dS^T Q,  dQ += dS K, before the scale.

    `products` are q . k, or -inf where a row does not see the key, and `factor` makes them logits.
    """
    if len(inputs) == 1:
        return softmax_step(state, products, factor, v)
    else:
        q, grad, lse, delta = inputs
        weights = tl.exp2(products * factor - lse[:, None])
        d_logits = (weights * (dot(grad, tl.trans(v)) - delta[:, None])).to(q.dtype)
        if DK is not None:
            add_to_rows(DV, keys, _sum_by_key(weights.to(q.dtype), grad, TRANSPOSED), V_DIM, KV_HEADS)
            add_to_rows(DK, keys, _sum_by_key(d_logits, q, TRANSPOSED), DIM, KV_HEADS)
        return (dot(d_logits, k, state[0]),)


@triton.jit
def _chosen(words, step, live, TILE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """[rows, COLUMNS]: the rows' choices in one step, from a word of bits for every 32 blocks."""
    WORDS: tl.constexpr = (COLUMNS // BLOCK + 31) // 32
    slot = (tl.arange(0, COLUMNS) // BLOCK)[None, :]
    word = tl.load(words + step * (WORDS * TILE), mask=live, other=0)[:, None]
    for later in tl.static_range(1, WORDS):
        word = tl.where(slot >= 32 * later, tl.load(words + (step * WORDS + later) * TILE, live, 0)[:, None], word)
    return (word & (1 << (slot % 32))) != 0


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
    K += kv_head * DIM
    if V is not None:
        V += kv_head * V_DIM
    if DK is not None:
        DK, DV = DK + kv_head * DIM, DV + kv_head * V_DIM
    factor = scale * LOG2_E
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
        words = Bits + tile * (capacity // min(SLOTS, 32)) * TILE + member

    for span in tl.static_range(SPANS):
        lo = tl.load(Spans + (token * SPANS + span) * 2, mask=live, other=0)
        hi = tl.load(Spans + (token * SPANS + span) * 2 + 1, mask=live, other=0)
        end = tl.max(tl.where(hi > lo, hi, 0))
        begin = tl.min(tl.where(hi > lo, lo, end))
        if NEAR > 0:
            begin = begin // BLOCK * BLOCK
        shared_lo, shared_hi = tl.max(lo), tl.min(tl.where(live, hi, end))
        if span == 0:  # told of at least one step, the assembler overlaps the products' instructions
            end = tl.maximum(end, begin + 1)
            tl.assume(end > begin)
        for start in range(begin, end, COLUMNS):
            place = start + tl.arange(0, COLUMNS)
            keys = tl.minimum(place, end - 1)  # nobody sees the repeats, so their gradients are zero
            k = load_rows(K, keys, None, DIM, PADDED, KV_HEADS)
            v = None if V is None else load_rows(V, keys, None, V_DIM, V_PADDED, KV_HEADS)
            products = dot(q, tl.trans(k))
            if SpanBias is not None:
                products += tl.load(SpanBias + span) / scale
            if (start < shared_lo) | (start + COLUMNS > shared_hi):
                seen = (place[None, :] >= lo[:, None]) & (place[None, :] < hi[:, None])
                if NEAR > 0:
                    step = tl.full([ROWS], 0, tl.int32) + (start - begin) // COLUMNS
                    seen |= _chosen(words, step, live & (step < NEAR // COLUMNS), TILE, COLUMNS, BLOCK)
                products = tl.where(seen, products, -float("inf"))
            state = _step(state, inputs, products, factor, k, v, DK, DV, keys, KV_HEADS, DIM, V_DIM, TRANSPOSED)

    if Unions is not None:
        count = tl.load(Counts + tile)
        for index in tl.range(NEAR // COLUMNS, tl.cdiv(count, SLOTS), num_stages=GATHER_STAGES):
            keys = union_keys(Unions + tile * capacity, count, index * SLOTS, COLUMNS, BLOCK)
            k = load_rows(K, keys, None, DIM, PADDED, KV_HEADS)
            v = None if V is None else load_rows(V, keys, None, V_DIM, V_PADDED, KV_HEADS)
            products = tl.where(_chosen(words, index, live, TILE, COLUMNS, BLOCK), dot(q, tl.trans(k)), -float("inf"))
            state = _step(state, inputs, products, factor, k, v, DK, DV, keys, KV_HEADS, DIM, V_DIM, TRANSPOSED)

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
