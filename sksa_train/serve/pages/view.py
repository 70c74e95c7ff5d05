"""What the two views of pages have in common: storing new items, and reading groups of them back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.model.sequence.streams import KeyArray, Stream
from sksa_train.model.sequence.view import ContinuingView
from sksa_train.ops.step.pages import Pages

# For a layer's key array: per stream, the pages of each of an item's tensors. Tables have a row for each sequence.
PagesOf = Callable[[int, KeyArray], Sequence[Sequence[Pages]]]


class Stored(NamedTuple):
    """What `fetch` gives in place of a tensor."""

    streams: tuple[Stream, ...]
    pages: tuple[Pages, ...]  # one for each stream


class PagedView(ContinuingView):
    """A layer stores all sequences' items before it reads any, since one may read a page that another is filling."""

    pages_of: PagesOf

    def _places(self, pages: Pages, unit: int, members: int = 1) -> Tensor:
        """[produced here, members]: where the members are of each `unit` tokens that these rows end."""
        sequence, index = (self.tensor(x, torch.int64)[:, None] for x in self.produced(unit))
        return pages.places(sequence, index * members + torch.arange(members, device=self.device))

    def _cached_places(self, pages: Pages, unit: int, members: int = 1) -> Tensor:
        return self.cached(("places", pages.layout, unit, members), lambda: self._places(pages, unit, members))

    def fetch(self, layer: int, array: KeyArray, *entries: Sequence[Tensor]) -> Sequence[Stored]:
        by_stream = self.pages_of(layer, array)
        # Where no chunk ends, only text has entries.
        for stream, tensors, items in zip(array.streams, by_stream, entries, strict=False):
            places = self._cached_places(tensors[0], stream.unit)[:, 0]
            for pages, x in zip(tensors, items, strict=True):
                pages.put(places, x)
        return [Stored(array.streams, pages) for pages in zip(*by_stream, strict=True)]

    def groups(self, layer: int, array: KeyArray, size: int, *produced: Tensor) -> Sequence[Tensor]:
        tensors = [stored.pages[0] for stored in self.fetch(layer, array, produced)]
        places = self._cached_places(tensors[0], array.streams[0].unit * size, size)
        return [pages.take(places) for pages in tensors]
