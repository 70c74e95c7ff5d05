"""The model's view of a sequence: which rows are here, and where the keys that they read are.

The hidden state holds all text rows, then one summary row per chunk. Only attention mixes rows,
so the two kinds are never interleaved.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.sequence.streams import ALL_TEXT, TEXT, KeyArray, Segments, Stream, padded_lengths, starts_of
from sksa_train.ops.attention.function import Attended, Exchange, SharedPlan, attend
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.step.function import step_attention
from sksa_train.ops.step.pages import Keys, Values
from sksa_train.ops.visibility import Candidates, Indexer, Visibility

# One integer per row. It is a NumPy array, or a tensor in a view that plans on the device, so formulas on it keep to
# what both have: operators and `clip`.
PerRow = Any


class Subset(NamedTuple):
    """Some rows, in order: as an index into tensors, and into arrays on the host."""

    on_device: Tensor | slice
    on_host: np.ndarray | slice


ALL_ROWS, NO_ROWS = Subset(slice(None), slice(None)), Subset(slice(0), slice(0))


class OperatorOptions(NamedTuple):
    """The arguments of the attention operator that are the same for all rows."""

    scale: float
    backend: str
    deterministic: bool
    shared_plan: SharedPlan | None
    sink_logits: Tensor | None = None


class Reach:
    """The `size` items of a stream that this view's rows read.

    Item i of a segment's document is at `origins[segment] + i` in what `fetch` returns.
    """

    def __init__(self, origins: np.ndarray, size: int) -> None:
        self.origins, self.size = origins, size

    @property
    def exchange(self) -> Exchange | None:
        """The way to get the items that other ranks hold, if there are any."""
        return None

    def fetch(self, *produced: Tensor) -> tuple[Tensor, ...]:
        """From the items that this view's rows produce to those that they read. Differentiable."""
        return self.start(*produced)()

    def start(self, *produced: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        """The same in two steps, between which other work can be done, in backward too."""
        return lambda: produced


class View:
    """Whole packed documents, each padded to whole chunks. Subclasses hold parts of them.

    All bookkeeping is done on the host, so no step waits for the device to learn a size.
    """

    is_step = False  # True where a decode cache continues each sequence by one token.
    is_mid_chunk = False  # True where a decode cache continues and no chunk ends, so there are no summary rows.
    # With a cache, how many of these rows read each key that it holds; 0 where `fetch` gives no tensors.
    rows_per_stored_key: float | None = None

    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray,
        chunk_size: int,
        device: torch.device,
        segments: Segments | None = None,
    ) -> None:
        self.lengths, self.chunk_size, self.device = np.asarray(lengths, dtype=np.int64), chunk_size, device
        self.whole_lengths = self.lengths  # A decode cache puts here the lengths that it expects.
        self.padded = padded_lengths(lengths, chunk_size)
        self.is_one_document = segments is None and len(self.padded) == 1
        self.segments = segments or Segments(np.arange(len(self.padded)), np.zeros_like(self.padded), self.padded)
        self.segment, self.position = self.segments.items(1)  # per text row
        self.n_text = len(self.position)
        self._cache: dict[Hashable, Any] = {}

    def cached[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What depends on the rows alone is made once and shared by all layers."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def tensor(self, values: np.ndarray, dtype: torch.dtype = torch.int32) -> Tensor:
        host = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
        return (host.pin_memory() if self.device.type == "cuda" else host).to(self.device, non_blocking=True)

    def stack(self, arrays: Sequence[PerRow], axis: int) -> PerRow:
        return np.stack(arrays, axis)

    def candidates(self, origin: PerRow, counts: PerRow, block_size: int) -> Candidates:
        return Candidates(self.tensor(origin), self.tensor(counts), block_size, np.stack([origin, counts]))

    def subset(self, rows: np.ndarray) -> Subset:
        return Subset(self.tensor(rows, torch.int64), rows)

    @cached_property
    def is_real(self) -> np.ndarray:
        """Whether each text row is a token, and not padding."""
        return self.position < self.lengths[self.segments.document[self.segment]]

    @cached_property
    def token_index(self) -> np.ndarray:
        """Per text row, its place among the unpadded tokens of all documents; 0 for padding."""
        return (starts_of(self.lengths)[self.segments.document[self.segment]] + self.position) * self.is_real

    def pick(self, per_token: np.ndarray, padding: int) -> Tensor:
        """This view's text rows of an array over the unpadded tokens of all documents."""
        return self.tensor(np.where(self.is_real, per_token[self.token_index], padding), torch.int64)

    def sum_over_shards(self, x: Tensor) -> Tensor:
        """The sum of x over all ranks that share these documents, without a gradient."""
        return x

    def produced(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """The segment and the index of each item that these rows make. All but tokens are made when a chunk ends."""
        document, start, stop = self.segments
        whole = 1 if unit == 1 else self.chunk_size
        return Segments(document, start - start % whole, stop - stop % whole).items(unit)

    def last_positions(self, unit: int) -> np.ndarray:
        """The position of the last token of each item that is produced here."""
        return (self.produced(unit)[1] + 1) * unit - 1

    def whole_length_of_items(self, unit: int) -> np.ndarray:
        """For each of those items, the length that LongRoPE takes its document to have."""
        return self.whole_lengths[self.segments.document[self.produced(unit)[0]]]

    def chunks(self, layer: int, array: KeyArray, *text: Tensor) -> Sequence[Tensor]:
        """[text rows, ...] -> [summary rows, C, ...]. A cache keeps the rows of an unfinished chunk in `array`."""
        return [x.unflatten(0, (self.n_text // self.chunk_size, self.chunk_size)) for x in text]

    def groups(self, layer: int, array: KeyArray, size: int, *produced: Tensor) -> Sequence[Tensor]:
        """[items, ...] -> [groups, size, ...], for the groups whose last member is produced here."""
        (stream,) = array.streams

        def make() -> Tensor:
            segment, group = self.segments.items(stream.unit * size)
            first = self.origins((stream,))[0, segment] + group * size
            return self.tensor(first[:, None] + np.arange(size), torch.int64)

        members = self.cached(("members", stream, size), make)
        return [
            x.index_select(0, members.flatten()).unflatten(0, members.shape) for x in self.fetch(layer, array, produced)
        ]

    @property
    def run_lengths(self) -> np.ndarray:
        """The rows of each document among those that `to_whole_documents` gives."""
        return self.segments.stop - self.segments.start

    def to_whole_documents(self, x: Tensor) -> Tensor:
        """For a recurrence: from these rows [rows, heads, d] to those of all ranks, in order, in the `own_heads`."""
        return x

    def own_heads(self, n_heads: int) -> slice:
        return slice(None)

    def to_own_rows(self, x: Tensor, n_heads: int) -> Tensor:
        """The way back."""
        return x

    def kept_state(self, layer: int) -> Sequence[Tensor | None]:
        """A recurrent layer's latest inputs and its state, by document, where a cache continues them."""
        return None, None

    def keep_state(self, layer: int, state: Sequence[Tensor], whole_sizes: Sequence[int]) -> None:
        """Those two after these rows. Dimension 1 has the `own_heads`, out of `whole_sizes`."""

    def reach(self, stream: Stream) -> Reach:
        return self.cached(stream, lambda: self._reach(stream))

    def _reach(self, stream: Stream) -> Reach:
        counts = self.segments.stop // stream.unit
        return Reach(starts_of(counts), int(counts.sum()))

    def fetch(self, layer: int, array: KeyArray, *entries: Sequence[Tensor]) -> Sequence[Any]:
        """From each stream's items that these rows produce to those that they read, joined in one array.

        The results are for `select` and `attend`. A view of pages gives no tensors, but the means to read them.
        """
        fetched = [self.reach(stream).fetch(*items) for stream, items in zip(array.streams, entries, strict=True)]
        return fetched[0] if len(fetched) == 1 else [torch.cat(parts) for parts in zip(*fetched, strict=True)]

    def origins(self, streams: tuple[Stream, ...]) -> np.ndarray:
        """[streams, segments]: where item 0 of a segment's document is in that array."""
        reaches = [self.reach(stream) for stream in streams]
        return np.array([x.origins for x in reaches]) + starts_of(np.array([x.size for x in reaches]))[:, None]

    def origin(self, stream: Stream) -> np.ndarray:
        """The same for each text row, of a stream that is fetched alone."""
        return self.origins((stream,))[0, self.segment]

    def select(
        self, indexer: Indexer, candidates: Candidates, top_k: int, sinks: int, options: OperatorOptions
    ) -> Tensor:
        """The rows' routes, from index keys that have been fetched."""
        return select_routes(indexer, candidates, top_k, sinks, options.backend, options.deterministic)

    def attend(self, query: Tensor, key: Any, value: Any, visibility: Visibility, options: OperatorOptions) -> Tensor:
        """Attention over keys that have been fetched."""
        return attend(query, key, value, visibility, **options._asdict()).out

    def fetch_text(self, layer: int, *produced: Tensor) -> Callable[[], Sequence[Any]]:
        """Start fetching all the text that these rows may read. The result waits for it."""
        return self.reach(ALL_TEXT).start(*produced)

    def attend_to_text(
        self, query: Tensor, key: Any, value: Any, visibility: Visibility, options: OperatorOptions
    ) -> Attended:
        """Attention over what that has fetched."""
        return attend(query, key, value, visibility, **options._asdict())

    def attend_over_text(
        self,
        layer: int,
        text: Sequence[Tensor],
        visibility: Visibility,
        options: OperatorOptions,
        known: Attended | None,
    ) -> Attended:
        """Both, from these rows' queries, keys and values, a group of heads at a time. `known` is an earlier result."""
        query, key, value = text
        exchange = self.reach(ALL_TEXT).exchange
        return attend(query, key, value, visibility, exchange=exchange, known=known, **options._asdict())


class ContinuingView(View):
    """More tokens of sequences whose earlier keys are stored. Its `fetch` adds to the store."""

    rows_per_stored_key: float | None = 0

    def chunks(self, layer: int, array: KeyArray, *text: Tensor) -> Sequence[Tensor]:
        if self.is_mid_chunk:
            self.fetch(layer, array, text)
            return ()
        return self.groups(layer, array, self.chunk_size, *text)

    def attend_in_step(
        self, query: Tensor, key: Keys, value: Values, visibility: Visibility, options: OperatorOptions
    ) -> Tensor:
        """For rows that are each the one new token of a sequence."""

        def make() -> tuple[Tensor, Any]:  # Holding the spans keeps their id from being used again.
            return visibility.spans, step_attention(visibility, key, options.backend)

        return self.cached(("step", id(visibility.spans)), make)[1](
            query, key, value, visibility, options.scale, options.sink_logits
        )

    def attend_over_text(
        self,
        layer: int,
        text: Sequence[Tensor],
        visibility: Visibility,
        options: OperatorOptions,
        known: Attended | None,
    ) -> Attended:
        key, value = self.fetch_text(layer, *text[1:])()
        return self.attend_to_text(text[0], key, value, visibility, options)

    def fetch_text(self, layer: int, *produced: Tensor) -> Callable[[], Sequence[Any]]:
        fetched = self.fetch(layer, TEXT, produced)
        return lambda: fetched

    def attend_to_text(
        self, query: Tensor, key: Any, value: Any, visibility: Visibility, options: OperatorOptions
    ) -> Attended:
        out = self.attend(query, key, value, visibility, options)
        return Attended(out, out.new_empty(0))  # Only training reads the log-sum-exp.
