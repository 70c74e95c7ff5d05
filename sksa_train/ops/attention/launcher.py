"""Launching the Triton attention kernels."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sksa_train.ops.attention.kernels import key_tile_kernel, query_tile_kernel
from sksa_train.ops.plan.launcher import (
    block_readers,
    planned_slabs,
    route_bits,
    span_readers,
    union_capacity,
    word_dtype,
)
from sksa_train.ops.plan.twin import ceil_div
from sksa_train.ops.runtime.launch import Settings, launch, padded_dim, settings_for
from sksa_train.ops.visibility import Visibility

_QueryPlan = tuple[slice, Tensor | None, Tensor | None, Tensor | None]


def _options(settings: Settings) -> dict[str, int]:
    # A gather loads its indices first, so it needs twice the stages to fetch as far ahead.
    return settings.options | {"GATHER_STAGES": 2 * settings.stages - 1}


class TritonAttention:
    def __init__(self, visibility: Visibility, query: Tensor, key: Tensor) -> None:
        self.selection, self.n_keys = visibility.selection, len(key)
        n_spans = visibility.spans.shape[1]
        self.spans = visibility.spans.contiguous() if n_spans else None
        self.span_bias = visibility.span_bias
        self.block_size = self.selection.candidates.block_size if self.selection else 1
        kind = "sparse" if self.selection else "span"
        self.settings = {name: settings_for(f"{kind}_{name}", query) for name in ("forward", "dq", "dkv")}
        if self.selection:  # a row's choices in one step are the bits of one word
            widest = 64 * self.block_size
            self.settings = {name: x._replace(columns=min(x.columns, widest)) for name, x in self.settings.items()}
        heads, dim = query.shape[1:]
        if len(query) * max(heads, 2 * n_spans) >= 2**31:
            raise ValueError(f"{len(query)} tokens of {heads} heads are too many for one GPU; the limit is 2^31 rows")
        self.group = heads // key.shape[1]
        self.shapes: dict[str, Any] = {
            "HEADS": heads,
            "KV_HEADS": key.shape[1],
            "DIM": dim,
            "PADDED": padded_dim(dim),
            "SPANS": n_spans,
            "BLOCK": self.block_size,
        }
        self._whole_plans: dict[Settings, _QueryPlan] = {}

    def tile_shape(self, settings: Settings) -> tuple[int, int]:
        """The tokens and the heads that make up a program's rows."""
        heads = max(n for n in range(1, settings.rows // 4 + 1) if self.group % n == 0)
        return settings.rows // heads, heads

    def query_plans(self, settings: Settings) -> Iterator[_QueryPlan]:
        """Per slab: its rows, each tile's union and its length, and per step of the kernel a word of bits per row."""
        if self.selection is None:
            yield slice(None), None, None, None
        elif settings in self._whole_plans:
            yield self._whole_plans[settings]
        else:
            routes, candidates = self.selection
            tile, n_blocks = self.tile_shape(settings)[0], ceil_div(self.n_keys, self.block_size)
            per_word = settings.columns // self.block_size
            words = union_capacity(n_blocks, tile, routes) // per_word * tile
            for slab in planned_slabs(candidates, routes, tile, n_blocks, words * word_dtype(per_word).itemsize // 4):
                plan = (slab.rows, slab.blocks, slab.counts, route_bits(slab, per_word))
                if slab.rows.start == 0 and slab.rows.stop >= len(routes):
                    self._whole_plans[settings] = plan  # for the next group of heads
                yield plan

    @cached_property
    def key_plan(self) -> tuple[Tensor | None, ...]:
        columns = self.settings["dkv"].columns
        n_tiles = ceil_div(self.n_keys, columns)
        by_span = None if self.spans is None else span_readers(self.spans, n_tiles, columns)
        if self.selection:
            return by_span, None, *block_readers(self.selection, n_tiles, columns)
        # Summaries and meta entries come last among the keys but have the most readers.
        order = None if by_span is None else by_span.diff().sum((1, 2)).argsort(descending=True, stable=True).int()
        return by_span, order, None, None, None

    def _launch_query_tiles(self, name: str, key: Tensor, value: Tensor, scale: float, *by_row: Any) -> None:
        settings = self.settings[name]
        tile, tile_heads = self.tile_shape(settings)
        for rows, unions, counts, bits in self.query_plans(settings):
            query, *others = (None if x is None else x[rows] for x in (*by_row, self.spans))
            assert query is not None
            launch(
                query_tile_kernel,
                (ceil_div(len(query), tile), query.shape[1] // tile_heads),
                *(query, key, value, *others, self.span_bias, unions, counts, bits),
                *(len(query), 0 if unions is None else unions.shape[1], scale),
                **self.shapes,
                **_options(settings),
                TILE=tile,
                TILE_HEADS=tile_heads,
            )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        query, key, value = (x.contiguous() for x in (query, key, value))
        out, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        self._launch_query_tiles("forward", key, value, scale, query, out, lse, None, None, None)
        return out, lse

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, out, lse, grad = (x.contiguous() for x in (query, key, value, out, lse, grad))
        dq, dk, dv, delta = map(torch.empty_like, (query, key, value, lse))
        self._launch_query_tiles("dq", key, value, scale, query, out, lse, grad, delta, dq)
        settings, reader_ends = self.settings["dkv"], self.key_plan[2]
        n_tiles = ceil_div(len(key), settings.columns)
        launch(
            key_tile_kernel,
            (n_tiles * key.shape[1],),
            *(query, key, value, lse, grad, delta, dk, dv, self.spans, self.span_bias, *self.key_plan),
            *(len(key), 0 if reader_ends is None else (len(reader_ends) - 1) // n_tiles, scale),
            **self.shapes,
            **_options(settings),
        )
        return dq, dk, dv
