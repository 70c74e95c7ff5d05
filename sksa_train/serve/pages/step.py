"""The view of a decoding step that a CUDA graph can hold: all is planned on the device, in fixed shapes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.sequence.streams import Stream
from sksa_train.model.sequence.view import OperatorOptions, PerRow
from sksa_train.ops.step.function import step_routes
from sksa_train.ops.step.pages import Pages
from sksa_train.ops.visibility import Candidates, Indexer, Visibility
from sksa_train.serve.pages.view import PagedView, PagesOf, Stored


class StepView(PagedView):
    """One new token of each sequence.

    Every sequence has a summary row, and makes every kind of item. Those that its token does not complete go to
    page 0, which belongs to no sequence. So do all of a sequence of length 0, which pads the batch.
    """

    is_step, is_one_document = True, False
    segment: PerRow
    position: PerRow

    def __init__(
        self,
        lengths: Tensor,
        longest: int,
        whole_length: int,
        chunk_size: int,
        pages_of: PagesOf,
        constants: dict[Hashable, Tensor],
    ) -> None:
        """`lengths` count the new token, and none is above `longest`. `constants` is kept from step to step."""
        self.chunk_size, self.device, self.pages_of, self._constants = chunk_size, lengths.device, pages_of, constants
        self.lengths, self.whole_lengths = np.array([longest]), np.array([whole_length])
        self.n_text, self._cache = len(lengths), {}
        self._stop = lengths.long()
        self.segment, self.position = torch.arange(self.n_text, device=self.device), (self._stop - 1).clamp(min=0)

    @property
    def is_real(self) -> PerRow:
        return True  # A padding row is a first token, whose result nobody reads.

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(dtype)
        # What comes from the host is the same in every step. A graph must not hold its copy.
        if (key := (values.tobytes(), values.shape, dtype)) not in self._constants:
            self._constants[key] = super().tensor(values, dtype)
        return self._constants[key]

    def stack(self, arrays: Sequence[PerRow], axis: int) -> PerRow:
        return torch.stack(list(arrays), axis)

    def candidates(self, origin: PerRow, counts: PerRow, block_size: int) -> Candidates:
        return Candidates(self.tensor(origin), self.tensor(counts), block_size)

    def origins(self, streams: tuple[Stream, ...]) -> PerRow:
        return self.position.new_zeros(len(streams), self.n_text)

    def whole_length_of_items(self, unit: int) -> np.ndarray:
        return self.whole_lengths

    def _period(self, unit: int) -> int:
        """Tokens between two makings of items. Those that are shorter than a chunk are made together, at its end."""
        return 1 if unit == 1 else max(unit, self.chunk_size)

    def produced(self, unit: int) -> tuple[PerRow, PerRow]:
        def make() -> tuple[Tensor, Tensor]:
            each = self._period(unit) // unit
            first = self.position // self._period(unit) * each
            items = first[:, None] + torch.arange(each, device=self.device)
            return self.segment[:, None].expand(-1, each).flatten(), items.flatten()

        return (self.segment, self.position) if unit == 1 else self.cached(("produced", unit), make)

    def _places(self, pages: Pages, unit: int, members: int = 1) -> Tensor:
        def make() -> Tensor:
            return ((self._stop > 0) & (self._stop % self._period(unit) == 0))[self.produced(unit)[0], None]

        return super()._places(pages, unit, members) * self.cached(("is complete", unit), make)

    def select(
        self, indexer: Indexer, candidates: Candidates, top_k: int, sinks: int, options: OperatorOptions
    ) -> Tensor:
        stored: Any = indexer.key
        ((array, table),) = stored.pages
        return step_routes(indexer._replace(key=array), candidates, top_k, sinks, options.backend, table)

    def attend(
        self, query: Tensor, key: Stored, value: Stored | int, visibility: Visibility, options: OperatorOptions
    ) -> Tensor:
        return self.attend_in_step(
            query, key.pages, value if isinstance(value, int) else value.pages, visibility, options
        )
