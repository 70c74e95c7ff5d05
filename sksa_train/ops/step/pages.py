"""Keys that lie in pages, as a server keeps them, and are found through a block table."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor


class Pages(NamedTuple):
    """Item i of row r is `array[table[r, i // page size], i % page size]`. Other data may lie between two pages."""

    array: Tensor  # [pages, page size, ...]
    table: Tensor  # [rows, pages per row]

    @property
    def layout(self) -> Hashable:
        """Pages that have this in common have the same `places`."""
        return id(self.table), self.array.shape[1], self.array.stride()[:2]

    def places(self, rows: Tensor, items: Tensor) -> Tensor:
        """Where these items of these rows are, for `take` and `put`. Place 0 is the start of page 0."""
        size, (page_step, item_step) = self.array.shape[1], self._steps()
        return self.table[rows, items // size].long() * page_step + items % size * item_step

    def take(self, places: Tensor) -> Tensor:
        return self._by_place().index_select(0, places.flatten()).unflatten(0, places.shape)

    def put(self, places: Tensor, items: Tensor) -> None:
        self._by_place().index_copy_(0, places, items)

    def _steps(self) -> tuple[int, int]:
        """The places from one page to the next, and from one item to the next."""
        page, item = self.array.stride()[:2]
        return page // math.gcd(page, item), item // math.gcd(page, item)

    def _by_place(self) -> Tensor:
        """One index, and not a page and an offset, since a CPU then copies whole items, at five times the speed."""
        (n_pages, size, *shape), (_, stride, *strides) = self.array.shape, self.array.stride()
        page_step, item_step = self._steps()
        n_places = (n_pages - 1) * page_step + (size - 1) * item_step + 1
        return self.array.as_strided((n_places, *shape), (stride // item_step, *strides))


# The keys, or the values, of a step: one array; or pages, which serve either all spans and routes or one span each.
Keys = Tensor | Sequence[Pages]
Values = Keys | int  # A number says that so many of a key's first entries are its value.
