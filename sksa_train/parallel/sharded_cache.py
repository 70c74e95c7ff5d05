"""Generating one sequence on many ranks.

The prompt runs in zigzag shards. The text keys and values of layers that can reach all text stay
where they were computed; windows, summaries and index keys are small, and every rank gets them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sksa_train.model.cache import Cache, CachedView
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.decoder import Decoder
from sksa_train.model.sequence.streams import ALL_TEXT, KeyArray, Segments, Stream
from sksa_train.model.sequence.view import OperatorOptions, View
from sksa_train.ops.attention.function import Attended, attend
from sksa_train.ops.visibility import Candidates, Selection, Value, Visibility
from sksa_train.parallel.sharded_view import Gather, ShardedView


class ShardedCache(Cache):
    """For at most `limit` tokens. After `prefill`, all ranks pass the model the same tokens."""

    def __init__(self, limit: int, group: Any) -> None:
        super().__init__(limit)
        self.group = group
        self.text: dict[int, list[Tensor]] = {}  # per layer, the keys and values held here, in order

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(x.nbytes for arrays in self.text.values() for x in arrays)

    @torch.no_grad()
    def prefill(self, decoder: Decoder, prompt: Tensor, backend: str = "auto") -> Tensor:
        """Take the whole chunks of prompt [T] before its last token, and return the rest."""
        chunk = decoder.config.chunk_size
        taken = (len(prompt) - 1) // chunk * chunk
        self.reserve(np.array([taken]), decoder.config)
        self.lengths, self.columns = np.array([taken]), taken
        position = np.arange(self.expected_length)
        self.is_held = (position // chunk % self.group.size() == self.group.rank()) & (position >= taken)
        view = _PrefillView(self, chunk, prompt.device)
        self.is_held[view.position] = True
        self.held_before = np.r_[0, self.is_held.cumsum()]
        self.slot = view.tensor(self.held_before)
        if taken:
            tokens = prompt[view.tensor(view.position, torch.int64)]
            decoder(tokens, ForwardContext(view, backend, decoder.config.sparse), decoder.new_states())
        return prompt[taken:]

    def reserve(self, counts: np.ndarray, config: ModelConfig) -> None:
        if self.lengths.sum() + counts.sum() > self.expected_length:
            raise ValueError(f"this cache was made for {self.expected_length} tokens")
        super().reserve(counts, config)

    def _view(self, segments: Segments, chunk_size: int, device: torch.device) -> View:
        return _StepView(self, segments, chunk_size, device)

    def append_text(self, layer: int, start: int, *produced: Tensor) -> list[Tensor]:
        """Add this rank's rows from position `start` on, and return all that it holds."""
        if layer not in self.text:
            self.text[layer] = [x.new_zeros(self.held_before[-1], *x.shape[1:]) for x in produced]
        first, count = self.held_before[start], len(produced[0])
        for array, rows in zip(self.text[layer], produced, strict=True):
            array[first : first + count] = rows
        return [array[: first + count] for array in self.text[layer]]

    def local(self, visibility: Visibility) -> Visibility:
        """The part that is held here. Ranks hold whole chunks, and so whole blocks."""
        spans = self.slot[visibility.spans]
        if visibility.selection is None:
            return Visibility(spans)
        routes, (origin, counts, size, _) = visibility.selection
        first = routes.clamp(min=0) * size
        slot = self.slot[first]
        routes = torch.where((routes >= 0) & (self.slot[first + 1] > slot), slot // size, -1)
        return Visibility(spans, None, Selection(routes, Candidates(origin, self.slot[counts * size] // size, size)))


class _PrefillView(ShardedView):
    """Training's view, which also leaves in the cache what later tokens will read."""

    def __init__(self, cache: ShardedCache, chunk_size: int, device: torch.device) -> None:
        super().__init__(cache.lengths, chunk_size, device, cache.group)
        self.decode_cache, self.whole_lengths = cache, cache.whole_lengths

    def fetch(self, layer: int, array: KeyArray, *entries: Sequence[Tensor]) -> Sequence[Tensor]:
        store = self.decode_cache.store(array.streams, self.lengths, self.chunk_size)
        for stream, origin, items in zip(array.streams, store.origins[:, 0], entries, strict=True):
            kept, gather = self._still_read(stream)
            store.write((layer, array.name), self.tensor(origin + kept, torch.int64), gather.fetch(*items))
        return super().fetch(layer, array, *entries)

    def keep_state(self, layer: int, state: Sequence[Tensor], whole_sizes: Sequence[int]) -> None:
        """Every rank gets all heads, since later tokens run on all of them."""
        mine, wholes = self.own_heads(whole_sizes[0]), []
        for x, size in zip(state, whole_sizes, strict=True):
            whole = x.new_zeros(len(x), size, *x.shape[2:])
            whole.narrow(1, mine.start * size // whole_sizes[0], x.shape[1]).copy_(x)
            wholes.append(self.sum_over_shards(whole))
        self.decode_cache.states[layer] = wholes

    def _still_read(self, stream: Stream) -> tuple[np.ndarray, Gather]:
        def make() -> tuple[np.ndarray, Gather]:
            segment, item = self.all_segments.items(stream.unit)
            holder, is_kept = self.segment_rank[segment], item >= stream.first_item(self.lengths, self.chunk_size)
            sends = np.tile(is_kept[holder == self.group.rank()], (self.group.size(), 1))
            return item[is_kept], Gather(self, np.zeros(0), sends, holder[is_kept])

        return self.cached(("still read", stream), make)

    def attend_over_text(
        self,
        layer: int,
        text: Sequence[Tensor],
        visibility: Visibility,
        options: OperatorOptions,
        known: Attended | None,
    ) -> Attended:
        self.decode_cache.append_text(layer, 0, *text[1:])
        return super().attend_over_text(layer, text, visibility, options, known)

    def fetch_text(self, layer: int, *produced: Tensor) -> Callable[[], Sequence[Tensor]]:
        self.decode_cache.append_text(layer, 0, *produced)
        return super().fetch_text(layer, *produced)


class _StepView(CachedView):
    decode_cache: ShardedCache

    def origins(self, streams: tuple[Stream, ...]) -> np.ndarray:
        return np.zeros((1, 1), dtype=np.int64) if streams == (ALL_TEXT,) else super().origins(streams)

    def fetch_text(self, layer: int, *produced: Tensor) -> Callable[[], Sequence[Tensor]]:
        cache = self.decode_cache
        mine = self.cached("held", lambda: self.tensor(np.flatnonzero(cache.is_held[self.position]), torch.int64))
        held = cache.append_text(layer, self.segments.start[0], *(x[mine] for x in produced))
        return lambda: held

    def attend_to_text(
        self, query: Tensor, key: Tensor, value: Value, visibility: Visibility, options: OperatorOptions
    ) -> Attended:
        cache = self.decode_cache
        options = options._replace(sink_logits=None) if cache.group.rank() else options  # They count once.
        return merge_softmaxes(attend(query, key, value, cache.local(visibility), **options._asdict()), cache.group)


def merge_softmaxes(part: Attended, group: Any) -> Attended:
    """Attention over all ranks' keys. A rank that saw none has a log-sum-exp of -inf, and so no weight."""
    mine = torch.cat([part.out.float(), part.lse[..., None]], -1)
    parts = mine.new_empty(group.size(), *mine.shape)
    dist.all_gather_into_tensor(parts.flatten(0, 1), mine, group)
    outs, lses = parts[..., :-1], parts[..., -1:]
    return Attended((lses.softmax(0) * outs).sum(0).to(part.out.dtype), lses.logsumexp(0)[..., 0])
