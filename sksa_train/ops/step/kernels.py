"""Triton kernels of a decoding step. Several programs share a row's keys, since there are few rows to fill a GPU."""

import triton
import triton.language as tl

from sksa_train.ops.runtime.tiles import LOG2_E, dot, dot_parts, load_parts, load_rows, softmax_step, store_rows


@triton.jit
def _load_keys(Array, strides, pages, keys, live, PAGE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """One head of these keys, through a row's `pages` if it has any. `strides` are a page's and a key's."""
    if pages is None:
        offsets = keys.to(tl.int64) * strides[1]
    else:
        page = tl.load(pages + keys // PAGE, mask=live, other=0)
        offsets = page.to(tl.int64) * strides[0] + (keys % PAGE).to(tl.int64) * strides[1]
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(Array + offsets[:, None] + columns, mask=live[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def _attend_to(
    state, q, K, V, strides, pages, keys, live, bias, scale, PAGE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr
):
    key_strides, value_strides = strides
    MAIN: tl.constexpr = q[0].shape[1]
    k = (_load_keys(K, key_strides, pages, keys, live, PAGE, DIM, MAIN),)
    if len(q) > 1:
        k = (k[0], _load_keys(K + MAIN, key_strides, pages, keys, live, PAGE, DIM - MAIN, q[1].shape[1]))
    v = k[0] if V is None else _load_keys(V, value_strides, pages, keys, live, PAGE, V_DIM, state[0].shape[1])
    products = dot_parts(q, k) + tl.where(live, bias / scale, -float("inf"))[None, :]
    return softmax_step(state, products, scale * LOG2_E, v)


@triton.jit(do_not_specialize=["table_stride", "first_share", "all_shares"])
def step_attention_kernel(
    Q, K, V, Table, Spans, SpanBias, Routes, Origins, Counts, Partial, PartialLse,
    key_strides, value_strides, table_stride, first_share, all_shares, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, SPANS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Heads that share a key, over one share of their row's keys. The log-sum-exp is in base 2.

    The strides are a page's, a key's and a head's. Several launches may fill a head's `all_shares` results.
    Without `V`, the value is the start of the key.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PARTS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    row, share, shares = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    kv_head = (tl.program_id(1) // PARTS).to(tl.int64)
    member = tl.program_id(1) % PARTS * ROWS + tl.arange(0, ROWS)
    heads = row * HEADS + kv_head * GROUP + member
    q = load_parts(Q, heads, member < GROUP, DIM, MAIN, TAIL)
    if V is not None:
        V += kv_head * value_strides[2]
    K += kv_head * key_strides[2]
    strides = (key_strides, value_strides)
    pages = None if Table is None else Table + row * table_stride
    state = (tl.zeros([ROWS, V_PADDED], tl.float32), tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32))
    column = tl.arange(0, COLUMNS)

    for span in range(SPANS):
        lo, hi = tl.load(Spans + (row * SPANS + span) * 2), tl.load(Spans + (row * SPANS + span) * 2 + 1)
        bias = 0.0 if SpanBias is None else tl.load(SpanBias + span)
        # The last shares go first here, since the first ones take the routes.
        for start in tl.range(lo + (shares - 1 - share) * COLUMNS, hi, shares * COLUMNS, num_stages=STAGES):
            keys = start + column
            state = _attend_to(state, q, K, V, strides, pages, keys, keys < hi, bias, scale, PAGE, DIM, V_DIM)

    if Routes is not None:
        origin, count = tl.load(Origins + row), tl.load(Counts + row)
        end = tl.minimum(count, TOP_K) * BLOCK
        for start in tl.range(share * COLUMNS, end, shares * COLUMNS, num_stages=STAGES):
            place = start + column
            route = tl.load(Routes + row * TOP_K + place // BLOCK, mask=place < end, other=-1)
            keys = (origin + route) * BLOCK + place % BLOCK
            state = _attend_to(state, q, K, V, strides, pages, keys, route >= 0, 0.0, scale, PAGE, DIM, V_DIM)

    total, peak, mass = state
    divisor = tl.where(mass == 0, 1.0, mass)
    result = heads * all_shares + first_share + share
    store_rows(Partial, result, member < GROUP, total / divisor[:, None], V_DIM, V_PADDED)
    tl.store(PartialLse + result, peak + tl.log2(divisor), mask=member < GROUP)


@triton.jit(do_not_specialize=["shares"])
def merge_shares_kernel(
    Partial, PartialLse, Out, shares, V_DIM: tl.constexpr, V_PADDED: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """One head's output: its shares' outputs, each weighted by its part of the softmax's mass."""
    head, share = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    lse = tl.load(PartialLse + head * shares + share, mask=share < shares, other=-float("inf"))
    weight = tl.exp2(lse - tl.max(lse))
    out = tl.sum(load_rows(Partial, head * shares + share, share < shares, V_DIM, V_PADDED) * weight[:, None], 0)
    columns = tl.arange(0, V_PADDED)
    tl.store(Out + head * V_DIM + columns, (out / tl.sum(weight)).to(Out.dtype.element_ty), mask=columns < V_DIM)


@triton.jit(do_not_specialize=["table_stride"])
def step_scores_kernel(
    Q, K, W, Table, Origins, Counts, Scores, key_strides, table_stride, width,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Scores[row, candidate] over one share of a row's candidates, with the indexer's heads as a tile's rows."""
    row = tl.program_id(0).to(tl.int64)
    origin, count = tl.load(Origins + row), tl.load(Counts + row)
    pages = None if Table is None else Table + row * table_stride
    for start in range(tl.program_id(1) * COLUMNS, count, tl.num_programs(1) * COLUMNS):
        ids = start + tl.arange(0, COLUMNS)
        k = _load_keys(K, key_strides, pages, origin + ids, ids < count, PAGE, DIM, PADDED)
        total = tl.zeros([COLUMNS], tl.float32)
        for first_head in range(0, HEADS, ROWS):
            head = first_head + tl.arange(0, ROWS)
            q = load_rows(Q, row * HEADS + head, head < HEADS, DIM, PADDED)
            weight = tl.load(W + row * HEADS + head, mask=head < HEADS, other=0.0)
            rectified = tl.maximum(dot(k, tl.trans(q)), 0.0, propagate_nan=tl.PropagateNan.ALL)
            total += tl.sum(weight[None, :] * rectified, 1)
        tl.store(Scores + row * width + ids, total, mask=ids < count)
