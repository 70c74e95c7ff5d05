"""The model's view of a sequence: which rows are here, and where the keys that they read are.

The hidden state holds all text rows, then one summary row per chunk. Only attention mixes rows,
so the two kinds are never interleaved.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sksa_train.ops.attention.function import Attended, Exchange, attend
from sksa_train.ops.visibility import Visibility

_Value = TypeVar("_Value")


class Runs(NamedTuple):
    """Stretches [start, stop) of documents, in order."""

    document: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def items(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """Run and index within the document of each `unit` tokens that end in these runs."""
        first = self.start // unit
        counts = self.stop // unit - first
        run = np.repeat(np.arange(len(counts)), counts)
        return run, np.arange(len(run)) + (first - starts_of(counts))[run]


class Stream(NamedTuple):
    """Things that rows read, one per `unit` tokens: text keys, index keys, summaries, meta entries.

    With a window, a row reads none from before the group of chunks in which its window starts.
    """

    unit: int
    window_chunks: int | None = None
    group_size: int = 1

    def first_item(self, position: np.ndarray, chunk_size: int) -> np.ndarray:
        if self.window_chunks is None:
            return np.zeros_like(position)
        group = np.maximum(0, position // chunk_size - self.window_chunks) // self.group_size
        return group * self.group_size * chunk_size // self.unit


ALL_TEXT = Stream(1)


class Subset(NamedTuple):
    """Some rows, in order: as an index into tensors, and into arrays on the host."""

    on_device: Tensor | slice
    on_host: np.ndarray | slice


ALL_ROWS, NO_ROWS = Subset(slice(None), slice(None)), Subset(slice(0), slice(0))


class Call(NamedTuple):
    """How a layer calls the attention operator."""

    scale: float
    backend: str
    deterministic: bool


class Reach:
    """The `size` items of a stream that this view's rows read.

    Item i of a run's document is at `origins[run] + i` in what `fetch` returns.
    """

    def __init__(self, origins: np.ndarray, size: int) -> None:
        self.origins, self.size = origins, size

    @property
    def exchange(self) -> Exchange | None:
        """Given where some are held by other ranks."""
        return None

    def fetch(self, *produced: Tensor) -> tuple[Tensor, ...]:
        """From the items that this view's rows produce to those that they read. Differentiable."""
        return produced


def starts_of(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


def padded_lengths(lengths: Sequence[int] | np.ndarray, chunk_size: int) -> np.ndarray:
    return -(-np.asarray(lengths, dtype=np.int64) // chunk_size) * chunk_size


class View:
    """Whole packed documents, each padded to whole chunks. Subclasses hold parts of them.

    All bookkeeping is done on the host, so no step waits for the device to learn a size.
    """

    is_step = False  # set where a decode cache continues each sequence by one token
    is_mid_chunk = False  # set where a decode cache continues and no chunk ends, so summary work can be skipped
    layer_index = 0  # the layer that is running, for views that keep something per layer

    def __init__(
        self, lengths: Sequence[int] | np.ndarray, chunk_size: int, device: torch.device, runs: Runs | None = None
    ) -> None:
        self.lengths, self.chunk_size, self.device = np.asarray(lengths, dtype=np.int64), chunk_size, device
        self.padded = padded_lengths(lengths, chunk_size)
        self.is_one_document = runs is None and len(self.padded) == 1
        self.runs = runs or Runs(np.arange(len(self.padded)), np.zeros_like(self.padded), self.padded)
        self.run, self.position = self.runs.items(1)  # per text row
        self.n_text = len(self.position)
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """What depends on the rows alone is made once and shared by all layers."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def tensor(self, values: np.ndarray, dtype: torch.dtype = torch.int32) -> Tensor:
        host = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
        return (host.pin_memory() if self.device.type == "cuda" else host).to(self.device, non_blocking=True)

    def subset(self, rows: np.ndarray) -> Subset:
        return Subset(self.tensor(rows, torch.int64), rows)

    @cached_property
    def is_real(self) -> np.ndarray:
        """Per text row: not padding."""
        return self.position < self.lengths[self.runs.document[self.run]]

    @cached_property
    def token_index(self) -> np.ndarray:
        """Per text row, its place among the unpadded tokens of all documents; 0 for padding."""
        return (starts_of(self.lengths)[self.runs.document[self.run]] + self.position) * self.is_real

    def pick(self, per_token: np.ndarray, padding: int) -> Tensor:
        """This view's text rows of an array over the unpadded tokens of all documents."""
        return self.tensor(np.where(self.is_real, per_token[self.token_index], padding), torch.int64)

    def sum_over_shards(self, x: Tensor) -> Tensor:
        """Over all the views of these documents, without a gradient."""
        return x

    def produced(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """Run and index of the items that these rows make. All but tokens are made when a chunk ends."""
        document, start, stop = self.runs
        whole = 1 if unit == 1 else self.chunk_size
        return Runs(document, start - start % whole, stop - stop % whole).items(unit)

    def last_positions(self, unit: int) -> np.ndarray:
        """The position of the last token of each item that is produced here."""
        return (self.produced(unit)[1] + 1) * unit - 1

    def chunks(self, *text: Tensor) -> Sequence[Tensor]:
        """[text rows, ...] -> [summary rows, C, ...]"""
        return [x.unflatten(0, (self.n_text // self.chunk_size, self.chunk_size)) for x in text]

    def groups(self, stream: Stream, size: int, *produced: Tensor) -> Sequence[Tensor]:
        """[items, ...] -> [groups, size, ...], for the groups whose last member is produced here."""

        def make() -> Tensor:
            run, group = self.runs.items(stream.unit * size)
            first = self.origins((stream,))[0, run] + group * size
            return self.tensor(first[:, None] + np.arange(size), torch.int64)

        members = self.cached(("members", stream, size), make)
        return [
            x.index_select(0, members.flatten()).unflatten(0, members.shape) for x in self.fetch((stream,), produced)
        ]

    def reach(self, stream: Stream) -> Reach:
        return self.cached(stream, lambda: self._reach(stream))

    def _reach(self, stream: Stream) -> Reach:
        counts = self.runs.stop // stream.unit
        return Reach(starts_of(counts), int(counts.sum()))

    def fetch(self, streams: tuple[Stream, ...], *entries: Sequence[Tensor]) -> Sequence[Tensor]:
        """From each stream's items that these rows produce to those that they read, joined in one array."""
        fetched = [self.reach(stream).fetch(*items) for stream, items in zip(streams, entries, strict=True)]
        return fetched[0] if len(fetched) == 1 else [torch.cat(parts) for parts in zip(*fetched, strict=True)]

    def origins(self, streams: tuple[Stream, ...]) -> np.ndarray:
        """[streams, runs]: where item 0 of a run's document is in that array."""
        reaches = [self.reach(stream) for stream in streams]
        return np.array([x.origins for x in reaches]) + starts_of(np.array([x.size for x in reaches]))[:, None]

    def origin(self, stream: Stream) -> np.ndarray:
        """Per text row, for a stream that is fetched alone."""
        return self.origins((stream,))[0, self.run]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, call: Call) -> Tensor:
        """Over keys that have been fetched."""
        return attend(query, key, value, visibility, *call).out

    def attend_over_text(
        self, text: Sequence[Tensor], visibility: Visibility, call: Call, known: Attended | None
    ) -> Attended:
        """Over all text, given these rows' queries, keys and values."""
        query, key, value = text
        return attend(query, key, value, visibility, *call, self.reach(ALL_TEXT).exchange, known)
