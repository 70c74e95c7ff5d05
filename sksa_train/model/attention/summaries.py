"""What summary rows compute: attention over their own chunk, and C-KSA's pooling of groups."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from sksa_train.ops.runtime.fusion import fused


class Heads(NamedTuple):
    """Queries [rows, H, d], and keys and values [rows, Hkv, d], after RoPE."""

    query: Tensor
    key: Tensor
    value: Tensor


class SummaryRows(NamedTuple):
    heads: Heads
    unrotated_key: Tensor
    output: Tensor  # [summary rows, H, d]: their attention over their chunk and themselves


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[rows, heads * head_dim] -> [rows, heads, head_dim], also where there are no rows."""
    return x.unflatten(1, (x.shape[1] // head_dim, head_dim))


@fused
def chunk_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_size: int,
    scale: float,
    itself: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Each summary's query [n, H, d] over each block of its chunk's keys [n, C, Hkv, d].

    With `itself`, the summary's key and value, the one block also holds the summary itself.
    Returns [n * blocks, H, d]. A handful of keys per row gives tensor cores nothing to do.
    """
    if itself is not None:
        keys, values = torch.cat([keys, itself[0][:, None]], 1), torch.cat([values, itself[1][:, None]], 1)
        block_size += 1
    q = rearrange(query.float(), "n (kv group) d -> n 1 1 kv group d", kv=keys.shape[2]) * scale
    k, v = (rearrange(x, "n (block i) kv d -> n block i kv 1 d", i=block_size) for x in (keys, values))
    weights = (q * k).sum(-1, keepdim=True).softmax(2)
    return rearrange((weights * v).sum(2), "n block kv group d -> (n block) (kv group) d").to(query.dtype)


def pool_groups(keys: Tensor, values: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor]:
    """[groups, G, Hkv, d] -> [groups, Hkv, d], weighted by the softmax of logits [groups, G, 1 or Hkv * d]."""
    if logits is None:
        return keys.mean(1), values.mean(1)
    weights = logits.softmax(1)
    key, value = ((weights * x.flatten(2)).sum(1).unflatten(1, x.shape[2:]).to(x.dtype) for x in (keys, values))
    return key, value
