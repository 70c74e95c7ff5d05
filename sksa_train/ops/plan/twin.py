"""The tile plan: neighbouring rows pick mostly the same blocks, so a tile reads their union once.

`selected_unions` reads sizes from its tensors, so it serves the CPU; `plan_triton` is its twin.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.visibility import Candidates, Selection

# Unions are padded to a multiple of this, so that no kernel specialises on their length.
UNION_ALIGNMENT = 128
_FAR = 2**31 - 1
_CPU_SCRATCH, _GPU_SCRATCH = 2**21, 2**27


class Unions(NamedTuple):
    """Per tile of rows, the blocks that any of its rows reads."""

    blocks: Tensor  # [tiles, capacity] int32, ascending; entries past `counts` hold n_blocks
    counts: Tensor  # [tiles] int32
    slots: Tensor | None  # [tiles, tile, K] int32: each route's place in its union, or -1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def scratch_elements(device: torch.device) -> int:
    return _CPU_SCRATCH if device.type == "cpu" else _GPU_SCRATCH


def slabs(n: int, cost: int, device: torch.device, multiple: int = 1) -> Iterator[slice]:
    """Cut n items, each needing `cost` scratch elements, so that the scratch stays bounded."""
    size = max(1, scratch_elements(device) // max(1, cost * multiple)) * multiple
    return (slice(start, min(n, start + size)) for start in range(0, n, size))


def tile_batches(widths: list[int], budget: int) -> Iterator[slice]:
    """Runs of tiles that fit the budget when all are padded to their widest."""
    start = widest = 0
    for index, width in enumerate(widths):
        widest = max(widest, width)
        if index > start and (index - start + 1) * widest > budget:
            yield slice(start, index)
            start, widest = index, width
    if widths:
        yield slice(start, len(widths))


def tiles_within(group: np.ndarray, tile: int) -> np.ndarray:
    """[tiles + 1] edges that cut each run of equal `group` into tiles of at most `tile` items."""
    item = np.arange(len(group))
    run_start = np.maximum.accumulate(item * (np.diff(group, prepend=group[:1]) != 0))
    return np.r_[np.flatnonzero((item - run_start) % tile == 0), len(group)]


def tile_members(edges: np.ndarray, part: slice) -> tuple[np.ndarray, np.ndarray]:
    """These tiles' items [tiles, longest], and which are real: a shorter tile repeats its last."""
    first, end = edges[:-1][part, None], edges[1:][part, None]
    members = first + np.arange((end - first).max())
    return np.minimum(members, end - 1), members < end


def tiled(x: Tensor, tile: int, fill: int = 0) -> Tensor:
    """[N, ...] -> [tiles, tile, ...], with the last tile filled up."""
    if missing := -len(x) % tile:
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, missing), value=fill)
    return x.unflatten(0, (-1, tile))


def tile_hull(lo: Tensor, hi: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """Start and length of the smallest range that covers each tile's non-empty [lo, hi)."""
    empty = hi <= lo
    end = tiled(hi.masked_fill(empty, 0), tile).amax(1)
    start = tiled(lo.masked_fill(empty, _FAR), tile, _FAR).amin(1).minimum(end)
    return start, end - start


def candidate_hull(candidates: Candidates, tile: int) -> tuple[Tensor, Tensor]:
    return tile_hull(candidates.origin, candidates.origin + candidates.counts, tile)


def absolute_blocks(selection: Selection, rows: slice) -> Tensor:
    """The rows' routes as blocks of the key array, -1 where a route is to be ignored."""
    routes, (origin, count, *_) = selection.routes[rows], selection.candidates.take(rows)
    return torch.where((routes >= 0) & (routes < count[:, None]), routes + origin[:, None], -1)


def selected_unions(selection: Selection, tile: int, n_blocks: int) -> Unions:
    """Mark each tile's blocks in a table, number the marks, and look every route up."""
    routes = selection.routes
    top_k = routes.shape[1]
    start, lengths = candidate_hull(selection.candidates, tile)
    n_tiles, width = len(start), int(lengths.max())
    capacity = round_up(max(1, min(width, tile * top_k)), UNION_ALIGNMENT)
    blocks = routes.new_empty(n_tiles, capacity)
    counts = routes.new_empty(n_tiles)
    slots = routes.new_empty(n_tiles, tile * top_k)
    for part in slabs(n_tiles, max(width, 4 * tile * top_k), routes.device):
        ids = absolute_blocks(selection, slice(part.start * tile, part.stop * tile))
        ids = tiled(ids, tile, -1).flatten(1)
        # Column 0 of both tables collects the ignored routes.
        columns = (ids - (start[part, None] - 1)).clamp_(min=0).long()
        marks = routes.new_zeros(len(ids), width + 1).scatter_(1, columns, 1)
        marks[:, 0].zero_()
        numbers = marks.cumsum_(1)
        places = numbers.gather(1, columns)
        listed = routes.new_full((len(ids), capacity + 1), n_blocks)
        blocks[part] = listed.scatter_(1, places.long(), ids)[:, 1:]
        counts[part] = numbers[:, -1]
        torch.sub(places, 1, out=slots[part])
    return Unions(blocks, counts, slots.view(n_tiles, tile, top_k))


def union_factor(selection: Selection, tile: int, n_blocks: int) -> float:
    """Pairs that the tiles compute, over pairs that the rows asked for."""
    unions = selected_unions(selection, tile, n_blocks)
    assert unions.slots is not None
    return float(unions.counts.sum() * tile / (unions.slots >= 0).sum().clamp(min=1))
