"""Boxes of named tensors. Weights move between files and ranks in these, whatever the layout."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    data: Tensor

    @classmethod
    def whole(cls, name: str, data: Tensor) -> "Piece":
        return cls(name, tuple(data.shape), (0,) * data.dim(), data.detach())

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))


def cover_once(shape: Sequence[int], boxes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether boxes, each an offset and a size, hold every element exactly once. In time linear in their number.

    Differenced along every axis, a box leaves +1 or -1 at its corners. Those must cancel, but for the tensor's own.
    """
    signs = [math.prod(sides) for sides in product((1, -1), repeat=len(shape))]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, some in ((-1, [([0] * len(shape), shape)]), (1, boxes)):
        for offset, size in some:
            ends = [(start, start + length) for start, length in zip(offset, size, strict=True)]
            for corner, sign in zip(product(*ends), signs, strict=True):
                corners[corner] += weight * sign
    return not any(corners.values())


def flat_pieces(
    name: str, shape: Sequence[int], shard_shape: Sequence[int], shard_offset: Sequence[int], start: int, flat: Tensor
) -> Iterator[Piece]:
    """`flat` is the elements from `start` on of a flattened shard. Whatever lies outside `shape` is padding."""
    for corner, data in _boxes(tuple(shard_shape), start, flat[: max(0, math.prod(shard_shape) - start)]):
        offset = tuple(a + b for a, b in zip(shard_offset, corner, strict=True))
        inside = data[tuple(slice(max(0, size - at)) for size, at in zip(shape, offset, strict=True))]
        if inside.numel():
            yield Piece(name, tuple(shape), offset, inside)


def _boxes(shape: tuple[int, ...], start: int, flat: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """The rest of a row, whole rows, then the start of a row."""
    row_size = math.prod(shape[1:])
    while len(flat):
        row, column = divmod(start, row_size)
        if column == 0 and len(flat) >= row_size:
            taken = len(flat) // row_size * row_size
            yield (row, *[0] * len(shape[1:])), flat[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(flat), row_size - column)
            yield from (((row, *corner), data[None]) for corner, data in _boxes(shape[1:], column, flat[:taken]))
        start, flat = start + taken, flat[taken:]
