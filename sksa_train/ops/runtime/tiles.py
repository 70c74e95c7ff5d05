"""Pieces that every Triton kernel shares. Offsets are widened to int64 before they are scaled."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _row_pointers(base, rows, live, SIZE: tl.constexpr, PADDED: tl.constexpr, EVERY: tl.constexpr, first=None):
    columns = tl.arange(0, PADDED) if first is None else first + tl.arange(0, PADDED)
    mask = None if live is None else live[:, None]
    if SIZE != PADDED or first is not None:
        mask = (columns < SIZE)[None, :] if live is None else mask & (columns < SIZE)[None, :]
    pointers = base + rows.to(tl.int64)[:, None] * (EVERY * SIZE) + columns[None, :]
    return pointers, tl.full(pointers.shape, 1, tl.int1) if mask is None else mask


@triton.jit
def load_rows(base, rows, live, SIZE: tl.constexpr, PADDED: tl.constexpr, EVERY: tl.constexpr = 1):
    """Rows `EVERY * rows` of a contiguous [*, SIZE] matrix, zero past SIZE and where not live. None means all live."""
    pointers, mask = _row_pointers(base, rows, live, SIZE, PADDED, EVERY)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(base, rows, live, values, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers, mask = _row_pointers(base, rows, live, SIZE, PADDED, 1)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def load_columns(base, rows, live, first, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """The same for COLUMNS entries of each row, from `first` on."""
    pointers, mask = _row_pointers(base, rows, live, SIZE, COLUMNS, 1, first)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_columns(base, rows, live, values, first, SIZE: tl.constexpr):
    pointers, mask = _row_pointers(base, rows, live, SIZE, values.shape[1], 1, first)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def add_to_rows(base, rows, values, SIZE: tl.constexpr, EVERY: tl.constexpr):
    """Atomically, in fp32. Nothing reads the sums before the kernel ends, so no ordering is asked for."""
    pointers, mask = _row_pointers(base, rows, None, SIZE, values.shape[1], EVERY)
    tl.atomic_add(pointers, values, mask=mask, sem="relaxed")


@triton.jit
def dot(a, b, total=None):
    """a @ b + total in fp32. fp32 inputs keep their precision instead of passing through TF32."""
    if b.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total)


@triton.jit
def load_parts(base, rows, live, DIM: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr):
    """Rows as a tile of their MAIN first entries and, if they are longer, one of the rest."""
    if TAIL > 0:
        return load_columns(base, rows, live, 0, DIM, MAIN), load_columns(base, rows, live, MAIN, DIM, TAIL)
    else:
        return (load_columns(base, rows, live, 0, DIM, MAIN),)


@triton.jit
def dot_parts(q, k):
    """q @ k^T, of two results of `load_parts`."""
    products = dot(q[0], tl.trans(k[0]))
    if len(q) > 1:
        products = dot(q[1], tl.trans(k[1]), products)
    return products


@triton.jit
def softmax_step(state, products, factor, v):
    """Online softmax of `products * factor`, in base 2. The maximum starts finite, so a masked row makes no NaN."""
    total, peak, mass = state
    new_peak = tl.maximum(peak, tl.max(products, 1) * factor)
    weights = tl.exp2(products * factor - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    if v is not None:
        total = dot(weights, v, total * decay[:, None])
    return total, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def union_keys(union, count, first, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """COLUMNS keys of a tile's union, from slot `first` on.

    Past the union's end its last block is repeated, so that loading the keys needs no mask.
    """
    column = tl.arange(0, COLUMNS)
    return tl.load(union + tl.minimum(first + column // BLOCK, count - 1)) * BLOCK + column % BLOCK
