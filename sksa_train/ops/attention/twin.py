"""The attention kernels' PyTorch twin: gather each tile's keys, then call the CPU flash operator."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.attention.causal_runs import causal_runs, flash, flash_backward
from sksa_train.ops.plan.gathering import exact, gather, slot_mask
from sksa_train.ops.plan.tiles import ceil_div, tile_batches, tile_hull, tiled
from sksa_train.ops.plan.twin import selected_unions
from sksa_train.ops.visibility import Visibility

# Elements of gathered keys, or of their mask, per call: enough to share among threads, few enough to stay in cache.
_BATCH_ELEMENTS = 2**21


def selection_tile(group: int) -> int:
    """Longer tiles gather less often, but compute more pairs that no row asked for."""
    return 32 if group == 1 else 16 if group < 8 else 8


def _equally_wide(*tensors: Tensor) -> list[Tensor]:
    """The flash operator takes one head size. Zeros change no product."""
    width = max(x.shape[2] for x in tensors)
    return [x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in tensors]


class TorchAttention:
    def __init__(self, visibility: Visibility, query: Tensor, key: Tensor, deterministic: bool = True) -> None:
        self.n_rows, self.n_keys = len(query), len(key)
        self.kv_heads, self.group = key.shape[1], query.shape[1] // key.shape[1]
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        lo, hi = visibility.spans.clone().unbind(-1)
        self.runs = causal_runs(visibility)
        for run in self.runs:
            hi[run.rows] = lo[run.rows]  # the tiles leave these rows alone
        selection = visibility.selection
        if selection is not None and not selection.candidates.counts.any():
            selection = None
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

    def forward(self, query: Tensor, key: Tensor, value: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        value = key if value is None else value
        v_dim, (query, key, value) = value.shape[2], _equally_wide(query, key, value)
        out = query.new_zeros(query.shape)
        lse = query.new_zeros(query.shape[:2], dtype=self.dtype)
        for rows, keys, mask in self._batches():
            k, v = gather(key, keys).transpose(1, 2), gather(value, keys).transpose(1, 2)
            tile_out, tile_lse = flash(self._fold(query[rows]), k, v, attn_mask=mask, scale=scale)
            self._unfold(tile_out, out[rows])
            self._unfold(tile_lse, lse[rows])
        # The flash operator reports 0 for a row that sees nothing.
        sees = (self.hi > self.lo).any(-1)
        if self.unions is not None and self.unions.slots is not None:
            sees |= (self.unions.slots >= 0).any(-1)
        lse.masked_fill_(~sees.flatten()[: self.n_rows, None], -torch.inf)
        for run in self.runs:
            out[run.rows], lse[run.rows] = run.forward(query, key, value, scale)
        return out[..., :v_dim].contiguous(), lse

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        dim, v_dim = key.shape[2], value.shape[2]
        query, key, value, out, grad = _equally_wide(query, key, value, out, grad)
        dq = query.new_zeros(query.shape)
        dk, dv = (key.new_zeros(key.shape, dtype=self.dtype) for _ in range(2))
        for rows, keys, mask in self._batches():
            k, v = gather(key, keys).transpose(1, 2), gather(value, keys).transpose(1, 2)
            g, q, o, row_lse = (self._fold(x[rows]) for x in (grad, query, out, lse))
            tile_dq, *tile_dkv = flash_backward(g, q, k, v, o, row_lse, 0.0, False, attn_mask=mask, scale=scale)
            self._unfold(tile_dq, dq[rows])
            for total, part in zip((dk, dv), tile_dkv, strict=True):
                total.flatten(1).index_add_(0, keys.flatten(), part.transpose(1, 2).flatten(0, 1).flatten(1))
        for run in self.runs:
            run.backward((query, key, value, out, lse, grad), (dq, dk, dv), scale)
        return dq[..., :dim], dk[..., :dim].to(key.dtype), dv[..., :v_dim].to(value.dtype)
