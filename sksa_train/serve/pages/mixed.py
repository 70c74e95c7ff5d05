"""The view of a batch with pieces of prompts in it, which is planned on the host."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.model.sequence.streams import Segments, Stream, starts_of
from sksa_train.model.sequence.view import OperatorOptions
from sksa_train.ops.attention.function import SharedPlan
from sksa_train.ops.step.function import step_routes
from sksa_train.ops.step.pages import Pages
from sksa_train.ops.visibility import Candidates, Indexer, Visibility
from sksa_train.serve.pages.view import PagedView, PagesOf, Stored

_FEW_ROWS = 64  # A piece with more is never read in place.
_MOST_SCORES = 2**24  # that the rows of one call in place may need, which take 12 bytes each


class _Part(NamedTuple):
    """Some neighbouring sequences, which an operator takes in one call."""

    sequences: range
    rows: slice


def _rows_worth_a_copy(config: ModelConfig, lengths: np.ndarray) -> np.ndarray:
    """From so many rows of a sequence on, reading in place moves more bytes than reading and writing a copy."""
    by_row = held = np.zeros(len(lengths))
    key_and_value = sum(map(math.prod, config.key_and_value()))
    for layer, count in Counter(config.layer_specs).items():
        index = lengths // layer.indexer.block_size * layer.indexer.head_dim if layer.indexer else 0
        by_row = by_row + count * (index + key_and_value * layer.pattern.keys_read(lengths - 1, config.sparse))
        held = held + count * (index + key_and_value * layer.pattern.keys_read(lengths - 1, False))
    return 2 * held / np.maximum(1, by_row)


class MixedView(PagedView):
    """Any number of new tokens of each sequence. A server puts the sequences with the fewest first.

    The first ones, which decode or add a little to a long context, read their pages in place, a row at a time. For the
    others a layer copies the keys within reach into one array, as the tiles of a prompt's rows read most of them. It
    does so for `most_keys` tokens at a time, since many sequences may share the pages of one long prefix.
    """

    def __init__(
        self,
        start: np.ndarray,
        stop: np.ndarray,
        whole_length: int,
        config: ModelConfig,
        device: torch.device,
        pages_of: PagesOf,
        most_keys: int,
    ) -> None:
        super().__init__(stop, config.chunk_size, device, Segments(np.arange(len(stop)), start, stop))
        self.pages_of, self.whole_lengths, counts = pages_of, np.full_like(stop, whole_length), stop - start
        self.is_mid_chunk = not self.segments.end_any(config.chunk_size)
        is_few = np.minimum.accumulate(counts <= _FEW_ROWS) & (counts < _rows_worth_a_copy(config, stop))
        n_in_place, first_rows = int(np.flatnonzero(is_few).max(initial=-1)) + 1, np.r_[0, counts.cumsum()].tolist()
        n_rows, at_once = first_rows[n_in_place], max(1, _MOST_SCORES // int(stop.max()))
        self._in_place = [slice(row, min(row + at_once, n_rows)) for row in range(0, n_rows, at_once)]
        self._parts = list(self._prompt_parts(n_in_place, first_rows, most_keys))

    def _prompt_parts(self, first: int, first_rows: list[int], most_keys: int) -> Iterator[_Part]:
        while first < len(self.lengths):
            stop = first + max(1, int((np.cumsum(self.lengths[first:]) <= most_keys).sum()))
            yield _Part(range(first, stop), slice(first_rows[first], first_rows[stop]))
            first = stop

    def _by_row(self, stored: Stored, rows: slice) -> list[Pages]:
        """With a table row for each of these rows."""

        def of_rows(table: Tensor) -> Tensor:
            return self.cached(("table", id(table), rows), lambda: table[self.tensor(self.segment[rows], torch.int64)])

        return [Pages(array, of_rows(table)) for array, table in stored.pages]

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
        # Only the last part's places are kept for the next layer, as all parts' would grow with the requests.
        kept = self.cached("copied", dict[Any, Any])
        if kept.get("part") != part:
            kept.clear()
            kept["part"] = part
        copies = []
        for index, pages in enumerate(stored.pages):
            if (key := (stored.streams, index, pages.layout)) not in kept:
                kept[key] = self._places_of(pages, stored.streams[index], self._copied(stored.streams, part)[index])
            copies.append(pages.take(kept[key]))
        return copies[0] if len(copies) == 1 else torch.cat(copies)

    def _places_of(self, pages: Pages, stream: Stream, copied: Segments) -> Tensor:
        """The host says only where each sequence's items start, since there are as many as the context is long."""
        sequence, first, stop = copied
        # A place that is not written yet may hold anything, and tiles read it. So the last item fills in.
        made = self.lengths[sequence] - self.lengths[sequence] % (1 if stream.unit == 1 else self.chunk_size)
        by_sequence = [stop - first, sequence, first - starts_of(stop - first), np.maximum(0, made // stream.unit - 1)]
        counts, *others = self.tensor(np.array(by_sequence), torch.int64)
        segment = torch.repeat_interleave(counts, output_size=(total := int((stop - first).sum())))
        rows, shift, last = (x[segment] for x in others)
        return pages.places(rows, (torch.arange(total, device=self.device) + shift).minimum(last))

    def select(
        self, indexer: Indexer, candidates: Candidates, top_k: int, sinks: int, options: OperatorOptions
    ) -> Tensor:
        stored: Any = indexer.key

        def of_rows(rows: slice, key: Tensor) -> tuple[Indexer, Candidates, int, int]:
            return Indexer(indexer.query[rows], key, indexer.weight[rows]), candidates.take(rows, rows), top_k, sinks

        routes = []
        for rows in self._in_place:
            ((array, table),) = self._by_row(stored, rows)
            routes.append(step_routes(*of_rows(rows, array), options.backend, table))
        for part in self._parts:
            routes.append(super().select(*of_rows(part.rows, self._copy(stored, part)), options))
        return routes[0] if len(routes) == 1 else torch.cat(routes)

    def attend(
        self, query: Tensor, key: Stored, value: Stored | int, visibility: Visibility, options: OperatorOptions
    ) -> Tensor:
        outs = []
        for rows in self._in_place:
            own = visibility.take(rows)
            # Layers with the same spans get the same tensor, and so share what is worked out from it.
            own = own._replace(spans=self._cache.setdefault(("spans", id(visibility.spans), rows), own.spans))
            values = value if isinstance(value, int) else self._by_row(value, rows)
            outs.append(self.attend_in_step(query[rows], self._by_row(key, rows), values, own, options))
        # Layers that share routes share one plan for each part.
        shared = options.shared_plan or SharedPlan()
        shared.planned = shared.planned or [SharedPlan() for _ in self._parts]
        for part, plan in zip(self._parts, shared.planned, strict=True):
            copied = value if isinstance(value, int) else self._copy(value, part)
            inputs = (query[part.rows], self._copy(key, part), copied, visibility.take(part.rows))
            outs.append(super().attend(*inputs, options._replace(shared_plan=plan)))
        return outs[0] if len(outs) == 1 else torch.cat(outs)
