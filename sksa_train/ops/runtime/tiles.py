"""Pieces that every Triton kernel shares. Offsets are widened to int64 before they are scaled."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _row_pointers(base, rows, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    mask = live[:, None]
    if SIZE != PADDED:
        mask = mask & (columns < SIZE)[None, :]
    return base + rows.to(tl.int64)[:, None] * SIZE + columns[None, :], mask


@triton.jit
def load_rows(base, rows, live, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Rows of a contiguous [*, SIZE] matrix, zero where not live and past SIZE."""
    pointers, mask = _row_pointers(base, rows, live, SIZE, PADDED)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(base, rows, live, values, SIZE: tl.constexpr, PADDED: tl.constexpr):
    pointers, mask = _row_pointers(base, rows, live, SIZE, PADDED)
    tl.store(pointers, values.to(base.dtype.element_ty), mask=mask)


@triton.jit
def add_to_rows(base, rows, live, values, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Atomically, in fp32. Nothing reads the sums before the kernel ends, so no ordering is asked for."""
    pointers, mask = _row_pointers(base, rows, live, SIZE, PADDED)
    tl.atomic_add(pointers, values, mask=mask, sem="relaxed")


@triton.jit
def dot(a, b, total=None):
    """a @ b + total in fp32. fp32 inputs keep their precision instead of passing through TF32."""
    if b.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a.to(b.dtype), b, total)


@triton.jit
def union_keys(union, count, first, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """COLUMNS keys of a tile's union, from slot `first` on, and which of them exist."""
    column = tl.arange(0, COLUMNS)
    slot = first + column // BLOCK
    live = slot < count
    return tl.load(union + slot, mask=live, other=0) * BLOCK + column % BLOCK, live
