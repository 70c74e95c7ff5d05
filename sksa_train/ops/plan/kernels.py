"""Triton kernels that turn routes into plans. Their only atomics OR integers, in any order alike."""

import triton
import triton.language as tl


@triton.jit
def _row_routes(Routes, Origins, Counts, n_rows, TOP_K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
    """This program's rows, places in their routes, the blocks named there, and which of those count."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    place = (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    count = tl.load(Counts + row, mask=row < n_rows, other=0)
    route = tl.load(Routes + row * TOP_K + place, mask=(count > 0) & (place < TOP_K), other=-1)
    valid = (route >= 0) & (route < count)
    return row, place, tl.where(valid, route, 0) + tl.load(Origins + row, mask=row < n_rows, other=0), valid


@triton.jit
def _set_bits(words, stride, place, valid, PER_WORD: tl.constexpr):
    bit = tl.full(place.shape, 1, words.dtype.element_ty) << (place % PER_WORD)
    tl.atomic_or(words + (place // PER_WORD).to(tl.int64) * stride, bit, mask=valid, sem="relaxed")


@triton.jit(do_not_specialize=["n_rows", "Starts"])
def mark_kernel(
    Routes, Origins, Counts, n_rows, Starts, Marks, width,
    TILE: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Marks[tile, block - Starts[tile]] = 1 for each block that a row of the tile chose."""
    row, _, block, valid = _row_routes(Routes, Origins, Counts, n_rows, TOP_K, ROWS, LANES)
    column = block - tl.load(Starts + row // TILE, mask=row < n_rows, other=0)
    tl.store(Marks + row // TILE * width + column, 1, mask=valid)


@triton.jit(do_not_specialize=["Starts", "Lengths", "Near"])
def number_kernel(
    Marks, Starts, Lengths, Near, Places, Unions, UnionSizes, width, capacity,
    RESERVED: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """List a tile's marked blocks from slot RESERVED on. Places gets each block's slot, or -1.

    Blocks in the tile's range of `Near` are not listed: they get the reserved slots, in order.
    """
    tile = tl.program_id(0).to(tl.int64)
    first, length = tl.load(Starts + tile), tl.load(Lengths + tile)
    size = tl.zeros_like(length) + RESERVED
    for start in range(0, length, LANES):
        column = start + tl.arange(0, LANES)
        mark = tl.load(Marks + tile * width + column, mask=column < length, other=0).to(tl.int32)
        unlisted = tl.full([LANES], -1, tl.int32)
        if Near is not None:
            place = first + column - tl.load(Near + 2 * tile)
            is_near = (place >= 0) & (place < tl.load(Near + 2 * tile + 1))
            mark, unlisted = tl.where(is_near, 0, mark), tl.where(is_near, place, -1)
        slot = size + tl.cumsum(mark, 0) - 1
        tl.store(Places + tile * width + column, tl.where(mark != 0, slot, unlisted), mask=column < length)
        tl.store(Unions + tile * capacity + slot, first + column, mask=mark != 0)
        size += tl.sum(mark)
    tl.store(UnionSizes + tile, size)


@triton.jit(do_not_specialize=["n_rows", "Starts", "n_words"])
def look_up_kernel(
    Routes, Origins, Counts, n_rows, Starts, Places, width, Out, n_words,
    PER_WORD: tl.constexpr, TILE: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each route's slot: in Out[row, place], or with PER_WORD as a bit of Out[tile, word, row of the tile]."""
    row, place, block, valid = _row_routes(Routes, Origins, Counts, n_rows, TOP_K, ROWS, LANES)
    column = block - tl.load(Starts + row // TILE, mask=row < n_rows, other=0)
    slot = tl.load(Places + row // TILE * width + column, mask=valid, other=-1)
    if PER_WORD is None:
        tl.store(Out + row * TOP_K + place, slot, mask=(row < n_rows) & (place < TOP_K))
    else:
        _set_bits(Out + row // TILE * n_words * TILE + row % TILE, TILE, tl.maximum(slot, 0), valid, PER_WORD)


@triton.jit(do_not_specialize=["n_rows"])
def transpose_kernel(
    Routes, Origins, Counts, n_rows, Table,
    PER_WORD: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Table[tile of PER_WORD blocks, row] gets a bit for each block that the row chose there."""
    row, _, block, valid = _row_routes(Routes, Origins, Counts, n_rows, TOP_K, ROWS, LANES)
    _set_bits(Table + row, n_rows, block, valid, PER_WORD)


@triton.jit(do_not_specialize=["Ends", "n_rows", "first_row"])
def readers_kernel(Table, Ends, Readers, ReaderBits, n_rows, first_row, LANES: tl.constexpr):
    """List a tile's rows that have bits, from Ends[tile] on. Without `Readers`, count them into Ends[tile + 1]."""
    tile = tl.program_id(0).to(tl.int64)
    end = tl.zeros_like(tile) if Readers is None else tl.load(Ends + tile)
    for start in range(0, n_rows, LANES):
        row = start + tl.arange(0, LANES)
        bits = tl.load(Table + tile * n_rows + row, mask=row < n_rows, other=0)
        reads = (bits != 0).to(tl.int32)
        if Readers is not None:
            entry = end + tl.cumsum(reads, 0) - 1
            tl.store(Readers + entry, first_row + row, mask=bits != 0)
            tl.store(ReaderBits + entry, bits, mask=bits != 0)
        end += tl.sum(reads)
    if Readers is None:
        tl.store(Ends + tile + 1, end)
