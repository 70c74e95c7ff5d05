"""Plans for the Triton attention kernels, and their launches."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sksa_train.ops.attention_kernels import key_tile_kernel, query_tile_kernel
from sksa_train.ops.launch import launch, padded_dim, settings_for
from sksa_train.ops.plan import absolute_blocks, ceil_div, selected_unions, slabs
from sksa_train.ops.visibility import Selection, Visibility


def _bit_table(places: Tensor, n_words: int, per_word: int) -> Tensor:
    """[..., rows, K] distinct places, or -1 -> [..., n_words, rows] with those bits set."""
    dtype = torch.int32 if per_word <= 32 else torch.int64
    places = places.mT
    bits = (places >= 0).to(dtype) << (places & (per_word - 1))
    table = places.new_zeros(*places.shape[:-2], n_words, places.shape[-1], dtype=dtype)
    return table.scatter_add_(-2, (places.clamp(min=0) // per_word).long(), bits)


def _span_readers(spans: Tensor, n_key_tiles: int, columns: int) -> Tensor:
    """[key tiles, R, 2]: a range of rows that holds every reader of the tile through that span."""
    lo, hi = spans.permute(2, 1, 0)
    empty = hi <= lo
    reached = hi.masked_fill(empty, 0).cummax(1).values
    pending = lo.masked_fill(empty, n_key_tiles * columns).flip(1).cummin(1).values.flip(1)
    starts = torch.arange(n_key_tiles, dtype=torch.int32, device=spans.device).repeat(len(lo), 1) * columns
    first = torch.searchsorted(reached.contiguous(), starts, right=True, out_int32=True)
    end = torch.searchsorted(pending.contiguous(), starts + columns, out_int32=True)
    return torch.stack([first.T, end.maximum(first).T], -1).contiguous()


def _block_readers(selection: Selection, n_key_tiles: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transposed plan: per slab of rows and tile of keys, the rows that chose a block there.

    Returns offsets [slabs, key tiles + 1] into the other two: the rows, and their blocks as bits.
    """
    n_rows, top_k = selection.routes.shape
    per_row = min(top_k, n_key_tiles)
    ends, readers, bits = [], [], []
    for rows in slabs(n_rows, max(n_key_tiles, 4 * top_k), selection.routes.device):
        table = _bit_table(absolute_blocks(selection, rows), n_key_tiles, columns // selection.candidates.block_size)
        height = table.shape[1]
        found = torch.nonzero_static(table.flatten(), size=height * per_row, fill_value=0)[:, 0]
        counts = table.count_nonzero(1)
        ends.append(torch.cat([counts.new_zeros(1), counts.cumsum(0)]) + rows.start * per_row)
        readers.append((found % height + rows.start).int())
        bits.append(table.flatten()[found])
    return torch.stack(ends), torch.cat(readers), torch.cat(bits)


class TritonAttention:
    def __init__(self, visibility: Visibility, query: Tensor, key: Tensor) -> None:
        self.selection, self.n_keys = visibility.selection, len(key)
        n_spans = visibility.spans.shape[1]
        self.spans = visibility.spans.contiguous() if n_spans else None
        self.span_bias = visibility.span_bias
        self.block_size = self.selection.candidates.block_size if self.selection else 1
        self.query_settings = {name: settings_for(name, query) for name in ("attention_forward", "attention_dq")}
        self.key_settings = settings_for("attention_dkv", query)
        self.rows, self.columns = self.query_settings["attention_forward"][:2]
        heads, dim = query.shape[1:]
        group = heads // key.shape[1]
        self.tile_heads = max(n for n in range(1, self.rows // 4 + 1) if group % n == 0)
        self.tile = self.rows // self.tile_heads
        self.shapes: dict[str, Any] = {
            "HEADS": heads,
            "KV_HEADS": key.shape[1],
            "DIM": dim,
            "PADDED": padded_dim(dim),
            "SPANS": n_spans,
            "BLOCK": self.block_size,
        }

    @cached_property
    def query_plan(self) -> tuple[Tensor | None, ...]:
        """Each tile's union and its length, and per step of the kernel a word of bits per row."""
        if self.selection is None:
            return None, None, None
        blocks, counts, slots = selected_unions(self.selection, self.tile, ceil_div(self.n_keys, self.block_size))
        assert slots is not None
        per_word = self.columns // self.block_size
        parts = slabs(len(slots), 4 * slots[0].numel(), slots.device)
        return blocks, counts, torch.cat([_bit_table(slots[p], blocks.shape[1] // per_word, per_word) for p in parts])

    @cached_property
    def key_plan(self) -> tuple[Tensor | None, ...]:
        columns = self.key_settings.columns
        n_tiles = ceil_div(self.n_keys, columns)
        by_span = None if self.spans is None else _span_readers(self.spans, n_tiles, columns)
        return by_span, *(_block_readers(self.selection, n_tiles, columns) if self.selection else [None] * 3)

    def _launch_query_tiles(self, name: str, query: Tensor, *tensors: Tensor | None, scale: float) -> None:
        unions = self.query_plan[0]
        settings = self.query_settings[name]
        launch(
            query_tile_kernel,
            (ceil_div(len(query), self.tile), query.shape[1] // self.tile_heads),
            *(query, *tensors, self.spans, self.span_bias, *self.query_plan),
            *(len(query), 0 if unions is None else unions.shape[1], scale),
            **self.shapes,
            TILE=self.tile,
            TILE_HEADS=self.tile_heads,
            ROWS=self.rows,
            COLUMNS=self.columns,
            num_warps=settings.warps,
            num_stages=settings.stages,
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        query, key, value = (x.contiguous() for x in (query, key, value))
        out, lse = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        self._launch_query_tiles("attention_forward", query, key, value, out, lse, None, None, None, scale=scale)
        return out, lse

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, out, lse, grad = (x.contiguous() for x in (query, key, value, out, lse, grad))
        dq, dk, dv, delta = map(torch.empty_like, (query, key, value, lse))
        self._launch_query_tiles("attention_dq", query, key, value, out, lse, grad, delta, dq, scale=scale)
        settings, reader_ends = self.key_settings, self.key_plan[1]
        launch(
            key_tile_kernel,
            (ceil_div(len(key), settings.columns), key.shape[1]),
            *(query, key, value, lse, grad, delta, dk, dv, self.spans, self.span_bias, *self.key_plan),
            *(len(key), 0 if reader_ends is None else len(reader_ends), scale),
            **self.shapes,
            ROWS=settings.rows,
            COLUMNS=settings.columns,
            num_warps=settings.warps,
            num_stages=settings.stages,
        )
        return dq, dk, dv
