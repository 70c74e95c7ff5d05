"""The attention kernels' PyTorch twin: gather each tile's keys, then call the CPU flash operator."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sksa_train.ops.plan.twin import ceil_div, selected_unions, tile_batches, tile_hull, tiled
from sksa_train.ops.visibility import Visibility

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# Elements of gathered keys, or of their mask, per call: enough to share among threads, few enough to stay in cache.
_BATCH_ELEMENTS = 2**21


def selection_tile(group: int) -> int:
    """Longer tiles gather less often, but compute more pairs that no row asked for."""
    return 32 if group == 1 else 16 if group < 8 else 8


def exact(x: Tensor) -> Tensor:
    """At least fp32."""
    return x if x.dtype == torch.float64 else x.float()


def gather(x: Tensor, index: Tensor) -> Tensor:
    """x[index], in at least fp32."""
    return exact(x.index_select(0, index.flatten()).unflatten(0, index.shape))


def slot_mask(slots: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """[..., K] slots -> [..., width] additive mask."""
    mask = torch.full((*slots.shape[:-1], width + 1), -torch.inf, dtype=dtype)
    return mask.scatter_(-1, slots.long() + 1, 0.0)[..., 1:]


class TorchAttention:
    def __init__(self, visibility: Visibility, query: Tensor, key: Tensor) -> None:
        self.n_rows, self.n_keys = len(query), len(key)
        self.kv_heads, self.group = key.shape[1], query.shape[1] // key.shape[1]
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        lo, hi = visibility.spans.unbind(-1)
        selection = visibility.selection
        if selection is None:
            seen = int((hi - lo).sum()) // self.n_rows
            tile = 32 if seen < 512 else 64 if seen < 2048 else 256
        else:
            tile = selection_tile(self.group)
        self.tile = tile = min(tile, self.n_rows)
        self.lo, self.hi = tiled(lo, tile), tiled(hi, tile)
        self.bias = [0.0] * lo.shape[1] if visibility.span_bias is None else visibility.span_bias.tolist()
        self.start, widths = tile_hull(lo, hi, tile)
        self.unions = None
        if selection is not None:
            self.block_size = selection.candidates.block_size
            self.unions = selected_unions(selection, tile, ceil_div(self.n_keys, self.block_size))
            widths = torch.cat([widths, self.unions.counts[:, None] * self.block_size], 1)
        self.widths = widths
        self.budget = _BATCH_ELEMENTS // max(key[0].numel(), tile * self.group)

    def _batches(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Rows, the keys [tiles, U] that they read, and the mask [tiles, 1, tile * group, U]."""
        for part in tile_batches(self.widths.sum(1).tolist(), self.budget):
            widths = self.widths[part].amax(0).tolist()
            if not any(widths):
                continue
            mask = torch.empty(part.stop - part.start, self.tile, self.group, sum(widths), dtype=self.dtype)
            masks, keys = mask.split(widths, -1), []
            for span, bias in enumerate(self.bias):
                keys.append(self.start[part, span, None] + torch.arange(widths[span]))
                at = keys[-1][:, None]
                seen = (at >= self.lo[part, :, span, None]) & (at < self.hi[part, :, span, None])
                masks[span].copy_(torch.where(seen, torch.tensor(bias, dtype=self.dtype), -torch.inf)[:, :, None])
            if self.unions is not None and self.unions.slots is not None:
                size, count = self.block_size, widths[-1] // self.block_size
                # Ordered by place within the block, so the block mask repeats in long runs.
                keys.append((self.unions.blocks[part, None, :count] * size + torch.arange(size)[:, None]).flatten(1))
                chosen = slot_mask(self.unions.slots[part], count, self.dtype)
                masks[-1].unflatten(-1, (size, count)).copy_(chosen[:, :, None, None])
            rows = slice(part.start * self.tile, min(self.n_rows, part.stop * self.tile))
            yield rows, torch.cat(keys, 1).clamp_(max=self.n_keys - 1), mask.flatten(1, 2)[:, None]

    def _fold(self, x: Tensor) -> Tensor:
        """[rows, H, ...] -> [tiles, Hkv, tile * group, ...]: a group's heads share their keys."""
        x = tiled(exact(x), self.tile).unflatten(2, (self.kv_heads, self.group))
        return x.transpose(1, 2).flatten(2, 3).contiguous()

    def _unfold(self, x: Tensor, into: Tensor) -> None:
        x = x.unflatten(2, (self.tile, self.group)).transpose(1, 2).flatten(0, 1)
        into.unflatten(1, (self.kv_heads, self.group)).copy_(x[: len(into)])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out = query.new_zeros(query.shape)
        lse = query.new_zeros(query.shape[:2], dtype=self.dtype)
        for rows, keys, mask in self._batches():
            k, v = gather(key, keys).transpose(1, 2), gather(value, keys).transpose(1, 2)
            tile_out, tile_lse = _flash(self._fold(query[rows]), k, v, attn_mask=mask, scale=scale)
            self._unfold(tile_out, out[rows])
            self._unfold(tile_lse, lse[rows])
        # The flash operator reports 0 for a row that sees nothing.
        sees = (self.hi > self.lo).any(-1)
        if self.unions is not None and self.unions.slots is not None:
            sees |= (self.unions.slots >= 0).any(-1)
        return out, lse.masked_fill_(~sees.flatten()[: self.n_rows, None], -torch.inf)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq = query.new_zeros(query.shape)
        dk, dv = (key.new_zeros(key.shape, dtype=self.dtype) for _ in range(2))
        for rows, keys, mask in self._batches():
            k, v = gather(key, keys).transpose(1, 2), gather(value, keys).transpose(1, 2)
            g, q, o, row_lse = (self._fold(x[rows]) for x in (grad, query, out, lse))
            tile_dq, *tile_dkv = _flash_backward(g, q, k, v, o, row_lse, 0.0, False, attn_mask=mask, scale=scale)
            self._unfold(tile_dq, dq[rows])
            for total, part in zip((dk, dv), tile_dkv, strict=True):
                total.flatten(1).index_add_(0, keys.flatten(), part.transpose(1, 2).flatten(0, 1).flatten(1))
        return dq, dk.to(key.dtype), dv.to(value.dtype)
