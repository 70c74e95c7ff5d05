"""The view of a batch with pieces of prompts in it, which is planned on the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.sequence.streams import Segments, Stream, starts_of
from sksa_train.model.sequence.view import OperatorOptions
from sksa_train.ops.attention.function import SharedPlan
from sksa_train.ops.step.function import step_routes
from sksa_train.ops.visibility import Candidates, Indexer, Visibility
from sksa_train.serve.pages.view import PagedView, PagesOf, Stored


class _Part(NamedTuple):
    """Some neighbouring sequences, which an operator takes in one call."""

    sequences: range
    rows: slice


class MixedView(PagedView):
    """Any number of new tokens of each sequence.

    The first sequences, as far as they have one token each, are decoding, and read their pages in place. For the others
    a layer copies the keys within reach into one array, as the tiles of a prompt's rows read most of them. It does so
    for `most_keys` tokens at a time, since many sequences may share the pages of one long prefix.
    """

    def __init__(
        self,
        start: np.ndarray,
        stop: np.ndarray,
        whole_length: int,
        chunk_size: int,
        device: torch.device,
        pages_of: PagesOf,
        most_keys: int,
    ) -> None:
        super().__init__(stop, chunk_size, device, Segments(np.arange(len(stop)), start, stop))
        self.pages_of, self.whole_lengths = pages_of, np.full_like(stop, whole_length)
        self.is_mid_chunk = not self.segments.end_any(chunk_size)
        self.n_decoding = int(np.cumprod(stop - start == 1).sum())
        self._parts = list(self._prompt_parts(most_keys))

    def _prompt_parts(self, most_keys: int) -> Iterator[_Part]:
        first_rows = np.r_[0, np.cumsum(self.segments.stop - self.segments.start)].tolist()
        first, n_sequences = self.n_decoding, len(self.lengths)
        while first < n_sequences:
            stop = first + max(1, int((np.cumsum(self.lengths[first:]) <= most_keys).sum()))
            yield _Part(range(first, stop), slice(first_rows[first], first_rows[stop]))
            first = stop

    def _copied(self, streams: tuple[Stream, ...], part: _Part) -> list[Segments]:
        """Per stream, the items of each sequence that a part's copy has room for."""
        _, start, stop = (x[part.sequences] for x in self.segments)
        # A stream that is read alone gets whole chunks, so that block b of the index keys is block b of the text keys.
        stop = self.padded[part.sequences] if len(streams) == 1 else stop
        sequences = np.array(part.sequences)
        return [Segments(sequences, x.first_item(start, self.chunk_size), stop // x.unit) for x in streams]

    def origins(self, streams: tuple[Stream, ...]) -> np.ndarray:
        def make() -> np.ndarray:
            origins = np.zeros((len(streams), len(self.lengths)), dtype=np.int64)
            for part in self._parts:
                _, first, stop = np.array(self._copied(streams, part)).transpose(1, 0, 2)
                origins[:, part.sequences] = starts_of((stop - first).ravel()).reshape(first.shape) - first
            return origins

        return self.cached(("origins", streams), make)

    def _copy(self, stored: Stored, part: _Part) -> Tensor:
        copies = []
        for index, (stream, pages) in enumerate(zip(*stored, strict=True)):
            if (key := ("copied", stored.streams, index, pages.layout, part.sequences)) not in self._cache:
                copied = self._copied(stored.streams, part)[index]
                segment, item = copied.items(1)
                sequence = copied.document[segment]
                # A place that is not written yet may hold anything, and tiles read it. So the last item fills in.
                made = self.lengths - self.lengths % (1 if stream.unit == 1 else self.chunk_size)
                item = np.minimum(item, np.maximum(0, made // stream.unit - 1)[sequence])
                self._cache[key] = pages.places(*(self.tensor(x, torch.int64) for x in (sequence, item)))
            copies.append(pages.take(self._cache[key]))
        return copies[0] if len(copies) == 1 else torch.cat(copies)

    def select(
        self, indexer: Indexer, candidates: Candidates, top_k: int, sinks: int, options: OperatorOptions
    ) -> Tensor:
        stored: Any = indexer.key

        def of_rows(rows: slice, key: Tensor) -> tuple[Indexer, Candidates, int, int]:
            return Indexer(indexer.query[rows], key, indexer.weight[rows]), candidates.take(rows, rows), top_k, sinks

        routes = []
        if self.n_decoding:
            ((array, table),) = stored.pages
            routes.append(step_routes(*of_rows(slice(self.n_decoding), array), options.backend, table))
        for part in self._parts:
            routes.append(super().select(*of_rows(part.rows, self._copy(stored, part)), options))
        return routes[0] if len(routes) == 1 else torch.cat(routes)

    def attend(
        self, query: Tensor, key: Stored, value: Stored, visibility: Visibility, options: OperatorOptions
    ) -> Tensor:
        outs, rows = [], slice(self.n_decoding)
        if self.n_decoding:
            spans = self.cached(("decoding", id(visibility.spans)), lambda: visibility.spans[rows])
            decoding = visibility.take(rows)._replace(spans=spans)
            outs.append(self.attend_in_step(query[rows], key.pages, value.pages, decoding, options))
        # Layers that share routes share one plan for each part.
        shared = options.shared_plan or SharedPlan()
        shared.planned = shared.planned or [SharedPlan() for _ in self._parts]
        for part, plan in zip(self._parts, shared.planned, strict=True):
            inputs = (query[part.rows], self._copy(key, part), self._copy(value, part), visibility.take(part.rows))
            outs.append(super().attend(*inputs, options._replace(shared_plan=plan)))
        return outs[0] if len(outs) == 1 else torch.cat(outs)
