"""Dense attention on PyTorch's SDPA, for vLLM's own models. It is the baseline that exports are timed against."""

import numpy as np
import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # SDPA's kernel, which also gives the log-sum-exp


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)

    def build(self, common_prefix_len, common_attn_metadata, **_):
        return common_attn_metadata


class Sdpa(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window, *_, **__):
        self.scale, self.window = scale, sliding_window

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if (batch := attn_metadata) is None:
            return output.zero_()
        size, slots = kv_cache.shape[2], kv_cache.transpose(1, 2).flatten(0, 1)  # [slots, Hkv, key and value]
        slots[batch.slot_mapping] = torch.cat([key, value], -1)
        starts, tables = batch.query_start_loc_cpu.tolist(), batch.block_table_tensor.numpy()
        for start, stop, length, table in zip(starts, starts[1:], batch.seq_lens.tolist(), tables, strict=False):
            if self.window is None:
                own = (key[start:stop], value[start:stop])
                output[start:stop] = self._in_place(query[start:stop], *own, slots, table, size, length)
            else:
                output[start:stop] = self._in_window(query[start:stop], slots, table, size, length)
        return output

    def _in_place(self, query, key, value, slots, table, size, length):
        """The new tokens among themselves, and each run of neighbouring pages where it lies, joined by their mass."""
        n_rows, earlier = len(query), length - len(query)
        q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
        parts = [_flash(q, k, v, is_causal=True, scale=self.scale)]
        pages = table[: -(-earlier // size)]
        grouped = q.reshape(1, k.shape[1], -1, q.shape[3])  # The heads that share a key are its rows.
        for run in np.split(pages, np.flatnonzero(np.diff(pages) != 1) + 1) if earlier else ():
            stored = slots[run[0] * size :][: min(earlier, len(run) * size)]
            out, lse = _flash(grouped, *stored.transpose(0, 1)[None].chunk(2, -1), scale=self.scale)
            parts.append((out.reshape(q.shape), lse.reshape(1, -1, n_rows)))
            earlier -= len(stored)
        outs, lses = (torch.cat(x) for x in zip(*parts, strict=True))
        return (outs * lses.softmax(0)[..., None]).sum(0).transpose(0, 1)

    def _in_window(self, query, slots, table, size, length):
        rows = torch.arange(length - len(query), length)[:, None]
        at = torch.arange(max(0, length - len(query) - self.window + 1), length)
        key, value = slots[torch.from_numpy(table)[at // size] * size + at % size].transpose(0, 1).chunk(2, -1)
        mask = (at <= rows) & (at > rows - self.window)
        out = F.scaled_dot_product_attention(query.transpose(0, 1), key, value, mask, scale=self.scale, enable_gqa=True)
        return out.transpose(0, 1)


class SdpaBackend(AttentionBackend):
    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Sdpa

    @staticmethod
    def get_builder_cls():
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls):
        return (KVCacheLayout.LBNHC,)
