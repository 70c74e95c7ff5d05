"""KSA: a window of W chunks of text, and one summary for each chunk before it. C-KSA pools old summaries in groups.

For a row at t, with chunks of C tokens, groups of G summaries, w = max(0, t // C - W) and m = w // G:

    KSA      text [wC, t], summaries [0, w)
    C-KSA    text [wC, t], summaries [mG, w), meta entries [0, m)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from sksa_train.model.attention.patterns.pattern import AttentionInputs, KernelCall, KeyPattern, Milestones, span_table
from sksa_train.model.attention.rope import rotate
from sksa_train.model.attention.summaries import SummaryRows, pool_groups
from sksa_train.model.layers.factory import Factory, Linear
from sksa_train.model.roles import Role, amend, declare
from sksa_train.model.sequence.streams import ItemShapes, KeyArray, Stream
from sksa_train.model.sequence.view import PerRow, View
from sksa_train.ops.visibility import Visibility

if TYPE_CHECKING:
    from sksa_train.model.config import ModelConfig


@dataclass(frozen=True)
class Summarised(KeyPattern):
    chunk_size: int
    window_chunks: int
    group_size: int = 1  # With 1, nothing is pooled.
    pooling: str = "mean"
    mass_correction: bool = False

    @property
    def pools(self) -> bool:
        return self.group_size > 1

    @property
    def unpooled(self) -> "Summarised":
        return Summarised(self.chunk_size, self.window_chunks)

    @cached_property
    def keys(self) -> KeyArray:
        """Text, summaries and, where groups are pooled, meta entries."""
        chunk, window, group = self.chunk_size, self.window_chunks, self.group_size
        far = (Stream(chunk, window, group), Stream(chunk * group)) if self.pools else (Stream(chunk),)
        return KeyArray("keys", (Stream(1, window), *far))

    @cached_property
    def open_group(self) -> KeyArray:
        """The summaries of the group that is not whole yet, with their pooling logits."""
        return KeyArray("open group", (Stream(self.chunk_size, 0, self.group_size),))

    @property
    def key_arrays(self) -> tuple[KeyArray, ...]:
        return (self.keys, self.open_group) if self.pools else (self.keys,)

    def stored(self, key_and_value: ItemShapes) -> dict[KeyArray, ItemShapes]:
        shapes = super().stored(key_and_value)
        if self.pools and self.pooling != "mean":
            shapes[self.open_group] += ((1 if self.pooling == "scalar" else math.prod(key_and_value[0]),),)
        return shapes

    @property
    def kernel_call(self) -> KernelCall:
        return KernelCall(len(self.keys.streams), self.mass_correction, exchanges_keys=False)

    def milestones(self, sparse: bool) -> Milestones:
        slides, pooled = (self.chunk_size * (self.window_chunks + chunks) for chunks in (1, self.group_size))
        return Milestones(slides, slides, pooled if self.pools else math.inf)

    def bounds(self, position: PerRow) -> list[tuple[PerRow, PerRow]]:
        """For each stream of `keys`, the start and the stop of what these positions read."""
        w, zero = (position // self.chunk_size - self.window_chunks).clip(min=0), position * 0
        text, m = (w * self.chunk_size, position + 1), w // self.group_size
        return [text, (m * self.group_size, w), (zero, m)] if self.pools else [text, (zero, w)]

    def keys_read(self, position: np.ndarray, sparse: bool) -> np.ndarray:
        return np.sum([stop - start for start, stop in self.bounds(position)], 0)

    def visibility(self, view: View) -> Visibility:
        def make() -> Visibility:
            origins, within = view.origins(self.keys.streams)[:, view.segment], self.bounds(view.position)
            bounds = [(origin + start, origin + stop) for origin, (start, stop) in zip(origins, within, strict=True)]
            bias = np.array([0, 0, math.log(self.group_size)])
            return Visibility(
                span_table(view, *bounds), view.tensor(bias, torch.float32) if self.mass_correction else None
            )

        return view.cached(self, make)

    def add_weights(self, block: nn.Module, config: "ModelConfig", factory: Factory) -> None:
        if self.pooling == "mean":
            return
        scorer: nn.Module
        if self.pooling == "scalar":
            scorer, bias, split_dim = Linear(config.hidden_size, 1, bias=False), torch.empty(self.group_size), None
        else:
            width = config.num_key_value_heads * config.head_dim
            scorer = factory.column(config.hidden_size, width, quantized=False)
            bias, split_dim = torch.empty(self.group_size, width // factory.tp.size), 1
        # With logits of zero, pooling starts as a mean.
        block.meta_pool_scorer = amend(scorer, "pooling", start="zeros", reads_input=True, rows="summaries")
        block.meta_pool_position_bias = nn.Parameter(bias)
        declare(block, meta_pool_position_bias=Role("bias", "zeros", "pooling", split_dim))

    def attend(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor | None]:
        view = inputs.context.view
        entries: list[Sequence[Tensor]] = [inputs.text[1:]]
        if inputs.summaries:
            entries.append(inputs.summaries.heads[1:])
            if self.pools:
                entries.append(self._meta_entries(inputs, inputs.summaries))
        key, value = view.fetch(inputs.block.index, self.keys, *entries)
        return view.attend(inputs.text.query, key, value, self.visibility(view), inputs.options), None

    def _meta_entries(self, inputs: AttentionInputs, summaries: SummaryRows) -> tuple[Tensor, Tensor]:
        """The keys and values of the groups that end here. A group is pooled by whoever holds its last chunk."""
        block, view = inputs.block, inputs.context.view
        x, scores, bias = inputs.x[view.n_text :], [], None
        if self.pooling == "scalar":
            scores = [block.tp.enter(block.meta_pool_scorer(x))]
            bias = block.tp.enter(block.meta_pool_position_bias)[:, None]
        elif self.pooling == "dimension_wise":
            scores, bias = [block.meta_pool_scorer(block.tp.enter(x))], block.meta_pool_position_bias
        members = (summaries.unrotated_key, summaries.heads.value, *scores)
        keys, values, *logits = view.groups(block.index, self.open_group, self.group_size, *members)
        key, value = pool_groups(keys, values, None if bias is None else logits[0].float() + bias)
        return rotate(key, inputs.rotary.angles(self.chunk_size * self.group_size)), value
