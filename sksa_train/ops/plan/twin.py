"""The tile plan: neighbouring rows pick mostly the same blocks, so a tile reads their union once.

`selected_unions` reads sizes from its tensors, so it serves the CPU; the launcher does the same on a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.ops.plan.tiles import UNION_ALIGNMENT, candidate_hull, round_up, slabs, tiled
from sksa_train.ops.visibility import Selection


class Unions(NamedTuple):
    """Per tile of rows, the blocks that any of its rows reads."""

    blocks: Tensor  # [tiles, capacity] int32, ascending; entries past `counts` hold n_blocks
    counts: Tensor  # [tiles] int32
    slots: Tensor | None  # [tiles, tile, K] int32: each route's place in its union, or -1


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
