"""Triton kernels of W8A8 inference. A slot is one of a row's choices of expert: row * TOP_K + choice."""

import triton
import triton.language as tl

from sksa_train.ops.int8.twin import LEAST_PEAK, STEPS, STEPS_AND_A_HAIR, ZERO_ROW_PEAK
from sksa_train.ops.runtime.tiles import load_rows, store_rows

_STEPS, _STEPS_AND_A_HAIR = tl.constexpr(STEPS), tl.constexpr(STEPS_AND_A_HAIR)
_LEAST_PEAK, _ZERO_ROW_PEAK = tl.constexpr(LEAST_PEAK), tl.constexpr(ZERO_ROW_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds half to even, and leaves the integer in the low bits
_BAND = tl.constexpr(8)  # tiles of rows that cross the weights together, and so share them in the L2 cache


@triton.jit
def _own_rows(n_rows, ROWS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < n_rows


@triton.jit
def _magnitude_bits(x):
    """Ordered like |x|, with NaN highest: a maximum of floats would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store_rounded(Values, Scales, rows, live, x, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    peak = tl.max(_magnitude_bits(x), 1).to(tl.float32, bitcast=True)
    peak = tl.where(peak <= _LEAST_PEAK, _ZERO_ROW_PEAK, peak)
    steps = tl.minimum(x * (tl.div_rn(1.0, peak) * _STEPS_AND_A_HAIR)[:, None], 127.0)
    store_rows(Values, rows, live, (steps + _ROUNDER).to(tl.int32, bitcast=True), WIDTH, PADDED)
    tl.store(Scales + rows, tl.div_rn(peak, _STEPS), mask=live)


@triton.jit(do_not_specialize=["n_rows"])
def quantize_kernel(X, Values, Scales, n_rows, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    rows, live = _own_rows(n_rows, ROWS)
    _store_rounded(Values, Scales, rows, live, load_rows(X, rows, live, WIDTH, PADDED).to(tl.float32), WIDTH, PADDED)


@triton.jit(do_not_specialize=["n_rows"])
def norm_quantize_kernel(
    X, Update, Weight, Total, Normed, eps, Values, Scales, n_rows,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The sum and the norm pass through the model's dtype, as they do between PyTorch's operators."""
    rows, live = _own_rows(n_rows, ROWS)
    x = load_rows(X, rows, live, WIDTH, PADDED).to(tl.float32)
    if Update is not None:
        x = (x + load_rows(Update, rows, live, WIDTH, PADDED).to(tl.float32)).to(X.dtype.element_ty).to(tl.float32)
        store_rows(Total, rows, live, x, WIDTH, PADDED)
    columns = tl.arange(0, PADDED)[None, :]
    weight = tl.load(Weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    normed = (x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * weight).to(X.dtype.element_ty)
    store_rows(Normed, rows, live, normed, WIDTH, PADDED)
    _store_rounded(Values, Scales, rows, live, normed.to(tl.float32), WIDTH, PADDED)


@triton.jit(do_not_specialize=["n_rows"])
def swiglu_quantize_kernel(
    Gate, Up, Values, Scales, n_rows,
    SPACING: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """With a SPACING of 2, rows of `Gate` and `Up` take turns in one buffer."""
    rows, live = _own_rows(n_rows, ROWS)
    gate = load_rows(Gate, rows * SPACING, live, WIDTH, PADDED).to(tl.float32)
    up = load_rows(Up, rows * SPACING, live, WIDTH, PADDED).to(tl.float32)
    _store_rounded(Values, Scales, rows, live, gate / (1 + tl.exp(-gate)) * up, WIDTH, PADDED)


@triton.jit
def _expert_tile(Ends, tile, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """Whose tile this is, its first place in the sorted order, and that expert's end. Spare tiles are empty."""
    expert = tl.arange(0, PADDED)
    ends = tl.load(Ends + expert, mask=expert < EXPERTS, other=0)
    starts = tl.load(Ends + expert - 1, mask=(expert > 0) & (expert < EXPERTS), other=0)
    n_tiles = tl.cdiv(ends - starts, ROWS)
    own_tile = tile - (tl.cumsum(n_tiles, 0) - n_tiles)
    owns = ((own_tile >= 0) & (own_tile < n_tiles)).to(tl.int32)
    return tl.sum(owns * expert), tl.sum(owns * (starts + own_tile * ROWS)), tl.sum(owns * ends)


@triton.jit(do_not_specialize=["XScales", "n_rows"])
def int8_product_kernel(
    X, XScales, W, WScales, Bias, Out, Slots, Ends, n_rows,
    N_IN: tl.constexpr, N_OUT: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Out = X @ W.T, scaled. With `Slots` sorted by expert, Out[slot] = X[slot // SLOTS_PER_ROW] @ W[its expert].T."""
    ACROSS: tl.constexpr = (N_OUT + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    tile, across = tl.swizzle2d(program // ACROSS, program % ACROSS, tl.num_programs(0) // ACROSS, ACROSS, _BAND)
    if Slots is None:
        expert, first, end = 0, tile * ROWS, n_rows
    else:
        expert, first, end = _expert_tile(Ends, tile, EXPERTS, PADDED_EXPERTS, ROWS)
        if first >= end:
            return
    # Past an edge the last row or column is read again, which spares the loop its masks.
    place, column = first + tl.arange(0, ROWS), across * COLUMNS + tl.arange(0, COLUMNS)
    target = tl.minimum(place, end - 1)
    if Slots is not None:
        target = tl.load(Slots + target)
    source = (target // SLOTS_PER_ROW).to(tl.int64)
    channel = tl.minimum(column, N_OUT - 1).to(tl.int64) + tl.cast(expert, tl.int64) * N_OUT

    term = tl.arange(0, DEPTH)
    x_at, w_at = X + source[:, None] * N_IN + term[None, :], W + channel[None, :] * N_IN + term[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, N_IN, DEPTH):
        if N_IN % DEPTH == 0:
            x, w = tl.load(x_at + start), tl.load(w_at + start)
        else:
            x = tl.load(x_at + start, mask=term[None, :] < N_IN - start, other=0)
            w = tl.load(w_at + start, mask=term[:, None] < N_IN - start, other=0)
        total = tl.dot(x, w, total, out_dtype=tl.int32)

    out = total.to(tl.float32) * tl.load(XScales + source)[:, None] * tl.load(WScales + channel)[None, :]
    if Bias is not None:
        out += tl.load(Bias + channel).to(tl.float32)[None, :]
    inside = (place < end)[:, None] & (column < N_OUT)[None, :]
    tl.store(Out + target.to(tl.int64)[:, None] * N_OUT + column[None, :], out.to(Out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["n_rows"])
def top_experts_kernel(
    Probabilities, Experts, n_rows, TOP_K: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    """Likeliest first, and the lower index on a tie. Scores may be negative."""
    rows, live = _own_rows(n_rows, ROWS)
    scores, expert = load_rows(Probabilities, rows, live, WIDTH, PADDED), tl.arange(0, PADDED)[None, :]
    LOWEST: tl.constexpr = -(2**31)  # for the padding, and for the experts already taken
    ranks = tl.where(expert < WIDTH, tl.where(scores < 0, -_magnitude_bits(scores), _magnitude_bits(scores)), LOWEST)
    for choice in range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks, 1)[:, None], expert, PADDED), 1)
        tl.store(Experts + rows * TOP_K + choice, best, mask=live)
        ranks = tl.where(expert == best[:, None], LOWEST, ranks)


@triton.jit(do_not_specialize=["n_slots"])
def sort_slots_kernel(Experts, Slots, Ends, n_slots, LANES: tl.constexpr):
    """A counting sort, with a program per expert: its slots follow those of all lower experts."""
    expert, lane = tl.program_id(0), tl.arange(0, LANES)
    lower = tl.zeros([LANES], tl.int32)
    for start in range(0, n_slots, LANES):
        lower += (tl.load(Experts + start + lane, mask=start + lane < n_slots, other=expert) < expert).to(tl.int32)
    end = tl.sum(lower)
    for start in range(0, n_slots, LANES):
        own = tl.load(Experts + start + lane, mask=start + lane < n_slots, other=-1) == expert
        tl.store(Slots + end + tl.cumsum(own.to(tl.int32), 0) - 1, start + lane, mask=own)
        end += tl.sum(own.to(tl.int32))
    tl.store(Ends + expert, end)


@triton.jit(do_not_specialize=["n_rows"])
def weighted_sum_kernel(
    BySlot, Weights, Out, n_rows, TOP_K: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    rows, live = _own_rows(n_rows, ROWS)
    total = tl.zeros([ROWS, PADDED], tl.float32)
    for choice in range(TOP_K):
        slots = rows * TOP_K + choice
        weight = tl.load(Weights + slots, mask=live, other=0.0)
        total += weight[:, None] * load_rows(BySlot, slots, live, WIDTH, PADDED).to(tl.float32)
    store_rows(Out, rows, live, total, WIDTH, PADDED)
