"""Triton kernels for one wide key. A token's heads fill a tile, so it reads just its own keys and needs no plan.

A row's keys are counted through its span and then through its routes, and each has that *place* in the buffers.
The backward is two kernels, since the sums for dQ and dK of so wide a key do not fit the registers. The first leaves
the probabilities and the logits' gradients in buffers, so no product is taken twice. The second takes some channels at
a time, and adds up the heads before it adds to a key.
"""

import triton
import triton.language as tl

from sksa_train.ops.plan.tiles import UNION_ALIGNMENT
from sksa_train.ops.runtime.tiles import LOG2_E, dot, dot_parts, load_columns, load_parts, softmax_step, store_columns

_WIDEST_STEP = tl.constexpr(UNION_ALIGNMENT)


@triton.jit
def _listing(Spans, Routes, Origins, Counts, token, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """What `_keys_at` needs of a token, and how many places it has."""
    lo, in_span, origin, count = 0, 0, 0, 0
    if Spans is not None:
        lo = tl.load(Spans + token * 2)
        in_span = tl.maximum(tl.load(Spans + token * 2 + 1) - lo, 0)
    if Routes is not None:
        origin, count = tl.load(Origins + token), tl.maximum(tl.load(Counts + token), 0)
    return (lo, in_span, origin, count), in_span + tl.where(count > 0, TOP_K * BLOCK, 0)


@triton.jit
def _keys_at(listing, Routes, token, place, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """The keys at these places, and which are seen. The others are key 0, so that loading needs no mask."""
    lo, in_span, origin, count = listing
    keys, seen = lo + place, place < in_span
    if Routes is not None:
        later = place - in_span
        route = tl.load(Routes + token * TOP_K + later // BLOCK, mask=later.to(tl.uint32) < TOP_K * BLOCK, other=-1)
        keys = tl.where(seen, keys, (origin + route) * BLOCK + later % BLOCK)
        seen |= route.to(tl.uint32) < count  # Unsigned, a negative number is too large.
    return tl.where(seen, keys, 0), seen


@triton.jit
def latent_forward_kernel(
    Q, K, V, Out, Lse, Spans, Routes, Origins, Counts, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
    V_DIM: tl.constexpr, V_PADDED: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Without `V`, the value is the start of the key. Without `Out`, only the log-sum-exp."""
    PARTS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token = (tl.program_id(0) // PARTS).to(tl.int64)
    head = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    rows, live = token * HEADS + head, head < HEADS
    q = load_parts(Q, rows, live, DIM, MAIN, TAIL)
    listing, n_places = _listing(Spans, Routes, Origins, Counts, token, TOP_K, BLOCK)
    state = (tl.zeros([ROWS, V_PADDED], tl.float32), tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32))
    end = tl.maximum(n_places, 1)  # Told of at least one step, the assembler overlaps the products' instructions.
    tl.assume(end > 0)
    for start in tl.range(0, end, COLUMNS, disable_licm=True):
        keys, seen = _keys_at(listing, Routes, token, start + tl.arange(0, COLUMNS), TOP_K, BLOCK)
        k = load_parts(K, keys, None, DIM, MAIN, TAIL)
        v = None if Out is None else k[0] if V is None else load_columns(V, keys, None, 0, V_DIM, V_PADDED)
        state = softmax_step(state, tl.where(seen[None, :], dot_parts(q, k), -float("inf")), scale * LOG2_E, v)
    total, peak, mass = state
    divisor = tl.where(mass == 0, 1.0, mass)
    if Out is not None:
        store_columns(Out, rows, live, total / divisor[:, None], 0, V_DIM)
    tl.store(Lse + rows, tl.where(mass == 0, -float("inf"), (peak + tl.log2(divisor)) / LOG2_E), mask=live)


@triton.jit
def latent_weights_kernel(
    Q, K, V, Lse, Grad, Delta, Weights, DLogits, Spans, Routes, Origins, Counts, width, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """P = softmax and dS = scale P (dO V^T - delta), into [tokens, HEADS, width]. Without `V`, it starts the key."""
    steps = width // COLUMNS
    token, start = (tl.program_id(0) // steps).to(tl.int64), tl.program_id(0) % steps * COLUMNS
    listing, n_places = _listing(Spans, Routes, Origins, Counts, token, TOP_K, BLOCK)
    if start // _WIDEST_STEP * _WIDEST_STEP < n_places:  # The next kernel reads whole steps of its own.
        head, place = tl.program_id(1) * ROWS + tl.arange(0, ROWS), start + tl.arange(0, COLUMNS)
        rows, live = token * HEADS + head, head < HEADS
        keys, seen = _keys_at(listing, Routes, token, place, TOP_K, BLOCK)
        products, pulls = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, max(DIM, V_DIM), CHANNELS):
            k = load_columns(K, keys, None, first, DIM, CHANNELS)
            v = k if V is None else load_columns(V, keys, None, first, V_DIM, CHANNELS)
            products = dot(load_columns(Q, rows, live, first, DIM, CHANNELS), tl.trans(k), products)
            pulls = dot(load_columns(Grad, rows, live, first, V_DIM, CHANNELS), tl.trans(v), pulls)
        lse, delta = tl.load(Lse + rows, mask=live, other=0.0), tl.load(Delta + rows, mask=live, other=0.0)
        weights = tl.exp2(tl.where(seen[None, :], (products * scale - lse[:, None]) * LOG2_E, -float("inf")))
        at = rows[:, None] * width + place[None, :]
        tl.store(Weights + at, weights.to(Q.dtype.element_ty), mask=live[:, None])
        tl.store(DLogits + at, (weights * (pulls - delta[:, None]) * scale).to(Q.dtype.element_ty), mask=live[:, None])


@triton.jit
def _add_to_keys(Sums, Unit, keys, seen, values, first, SIZE: tl.constexpr):
    """With a `Unit`, the sums are int64 and count in that unit. Sums of integers do not depend on their order."""
    channel = first + tl.arange(0, values.shape[1])
    targets = Sums + keys.to(tl.int64)[:, None] * SIZE + channel[None, :]
    counted = values if Unit is None else (values / tl.load(Unit)).to(tl.int64)
    tl.atomic_add(targets, counted, mask=seen[:, None] & (channel < SIZE)[None, :], sem="relaxed")


@triton.jit
def latent_gradients_kernel(
    Q, K, Grad, Weights, DLogits, DQ, DK, DV, Unit, Spans, Routes, Origins, Counts, width,
    HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """dQ = dS K,  dK += dS^T Q  and  dV += P^T dO, for ROWS heads and CHANNELS entries. Without `DV`, that is dK."""
    PARTS: tl.constexpr = (max(DIM, V_DIM) + CHANNELS - 1) // CHANNELS
    token, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * CHANNELS
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows, live = token * HEADS + head, head < HEADS
    q, grad = load_columns(Q, rows, live, first, DIM, CHANNELS), load_columns(Grad, rows, live, first, V_DIM, CHANNELS)
    listing, n_places = _listing(Spans, Routes, Origins, Counts, token, TOP_K, BLOCK)
    dq = tl.zeros([ROWS, CHANNELS], tl.float32)
    written = tl.where(n_places > 0, HEADS, 0)  # How many heads the buffers hold.
    with_values = tl.where(first < V_DIM, written, 0)
    end = tl.maximum(n_places, 1)
    tl.assume(end > 0)
    for start in tl.range(0, end, COLUMNS, disable_licm=True):
        place = start + tl.arange(0, COLUMNS)
        keys, seen = _keys_at(listing, Routes, token, place, TOP_K, BLOCK)
        at = rows[:, None] * width + place[None, :]
        d_logits = tl.load(DLogits + at, mask=head[:, None] < written, other=0.0)
        dq = dot(d_logits, load_columns(K, keys, None, first, DIM, CHANNELS), dq)
        pushed = dot(tl.trans(tl.load(Weights + at, mask=head[:, None] < with_values, other=0.0)), grad)
        if DV is None:
            pushed = dot(tl.trans(d_logits), q, pushed)
        else:
            _add_to_keys(DV, Unit, keys, seen, pushed, first, V_DIM)
            pushed = dot(tl.trans(d_logits), q)
        _add_to_keys(DK, Unit, keys, seen, pushed, first, DIM)
    store_columns(DQ, rows, live, dq, first, DIM)


@triton.jit
def latent_teacher_kernel(
    Q, K, Lse, Targets, Slots, Offsets, Spans, Routes, Origins, Counts, capacity, first_head, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Targets[token, a key's slot] += its attention probability, summed over ROWS heads.

    A route's slot is in `Slots`, and a span's keys lie from the token's offset on. Several programs share a token.
    """
    token = tl.program_id(0).to(tl.int64)
    head = first_head + tl.arange(0, ROWS)
    rows, live = token * HEADS + head, head < HEADS
    q = load_parts(Q, rows, live, DIM, MAIN, TAIL)
    lse = tl.load(Lse + rows, mask=live, other=float("inf")) * LOG2_E
    listing, n_places = _listing(Spans, Routes, Origins, Counts, token, TOP_K, 1)
    for start in range(tl.program_id(1) * COLUMNS, n_places, tl.num_programs(1) * COLUMNS):
        place = start + tl.arange(0, COLUMNS)
        keys, seen = _keys_at(listing, Routes, token, place, TOP_K, 1)
        products = dot_parts(q, load_parts(K, keys, None, DIM, MAIN, TAIL))
        mass = tl.sum(tl.exp2(products * (scale * LOG2_E) - lse[:, None]), 0)
        slot = tl.load(Offsets + token) + place if Slots is None else tl.load(Slots + token * TOP_K + place, seen, 0)
        targets = Targets + token * capacity + slot
        tl.store(targets, tl.load(targets, mask=seen, other=0.0) + mass, mask=seen)
