"""The public operators, on packed sequences described by cumulative lengths.

Lengths are cumulative int32 over the flattened tokens. Empty sequences are legal, so a leading 0
works too. With fewer queries than keys, a sequence's queries are its last positions. `backend` is
"triton", "torch", or "auto" for Triton on a GPU. With `deterministic`, a GPU gives the same bits on
every run, more slowly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.ops.attention.function import attend
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.latent.shapes import WIDEST_HEAD, WIDEST_LATENT, WIDEST_TAIL
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Value, Visibility

_MAX_BLOCK = 16  # a step of the kernels holds whole blocks
Lengths = Tensor | Sequence[int]


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Lengths,
    actual_seq_kvlen: Lengths,
    sparse_count: int,
    backend: str = "auto",
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Select each query's `sparse_count` causal keys by the sum over heads of w * ReLU(q . k).

    Takes query [B, S, J, e], key [B, Sk, 1, e] and weight [B, S, J]; fold any scale into the
    weight. Returns int32 indices [T, 1, K], counted from the start of their own sequence,
    ascending, then -1, with ties going to the lower index; and the three inputs flattened over
    tokens, still differentiable, for `dsa_kl_loss`.
    """
    _require(
        (index_query.dim(), index_key.dim(), merge_weight.dim()) == (4, 4, 3),
        "index_query, index_key and merge_weight must be [B, S, J, e], [B, Sk, 1, e] and [B, S, J]",
    )
    _require(sparse_count > 0, f"sparse_count is {sparse_count}; it must be positive")
    query, key, weight = (x.flatten(0, 1) for x in (index_query, index_key, merge_weight))
    indexer = _indexer(query, key, weight)
    rows = _locate_rows(actual_seq_qlen, actual_seq_kvlen, query, key)
    routes = select_routes(indexer, rows.candidates(query.device), sparse_count, 0, backend, deterministic)
    return routes[:, None], query, key, weight


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Value,
    indices: Tensor,
    actual_seq_qlen: Lengths,
    actual_seq_kvlen: Lengths,
    block_size: int = 1,
    local_window: int = 0,
    scale: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> Tensor:
    """Causal attention of query [T, H, d] over the selected blocks of key [Tk, Hkv, d].

    `value` is [Tk, Hkv, dv], and the result [T, H, dv]. With one key head it may be the number dv, which
    says that a key's first dv entries are its value: 512 of 576 in MLA's absorbed form.
    `indices` is [T, 1, K]: distinct block ids counted from the start of their own sequence, and
    -1 for none. A `local_window` of L adds the last L keys, extended back to a block boundary; a
    key that is also selected counts once. A query that sees no key gets zeros. `scale` defaults
    to 1 / sqrt(d).
    """
    _check_heads(query, key)
    _check_value(key, value)
    _require(block_size > 0, f"block_size is {block_size}; it must be positive")
    _require(local_window >= 0, f"local_window is {local_window}; it must not be negative")
    routes = _routes(indices, query)
    rows = _locate_rows(actual_seq_qlen, actual_seq_kvlen, query, key)
    size = math.gcd(block_size, _MAX_BLOCK)
    start, position = rows.start, rows.position
    if size > 1 and len(rows.key_ends) > 1:
        start, key, value = _align_sequences(rows, size, key, value)

    # The block that holds the query is cut short by causality, so it is read as a span.
    whole_blocks = (position - local_window + 1).clamp_(min=0) // block_size
    pieces = block_size // size
    candidates = _candidates(start // size, whole_blocks * pieces, size, query.device)
    start, position, whole_blocks = (_on(x, query.device) for x in (start, position, whole_blocks))
    span_end = position + 1
    if not local_window and block_size > 1:
        span_end = torch.where((routes == whole_blocks[:, None]).any(1), span_end, whole_blocks * block_size)
    # So are the blocks of a row that lists them all in order, as `dsa_indexer` does where it has no choice.
    ids = torch.arange(routes.shape[1], dtype=torch.int32, device=routes.device)
    chooses = (whole_blocks > len(ids)) | ((routes != ids) & (ids < whole_blocks[:, None])).any(1)
    spans = (start[:, None] + torch.stack([whole_blocks * block_size * chooses, span_end], 1))[:, None]

    if pieces > 1:
        piece = torch.arange(pieces, dtype=torch.int32, device=routes.device)
        routes = (routes.clamp(-1, len(key) // block_size + 1)[..., None] * pieces + piece).flatten(1)
    selection = Selection(routes, candidates._replace(counts=candidates.counts * chooses))
    visibility = Visibility(spans, None, selection, routes.shape[1] * size + local_window + block_size)
    query, scale = _with_positive_scale(query, scale)
    return attend(query, key, value, visibility, scale, backend, deterministic).out


def dsa_kl_loss(
    query: Tensor,
    key: Tensor,
    q_idx: Tensor,
    k_idx: Tensor,
    w: Tensor,
    indices: Tensor | None,
    actual_seq_qlen: Lengths,
    actual_seq_kvlen: Lengths,
    scale: float | None = None,
    backend: str = "auto",
    deterministic: bool = False,
) -> Tensor:
    """Mean over query rows of KL(head-averaged attention || softmax of the index scores).

    Both distributions cover the keys in `indices`, or every causal key when it is None (the dense
    warm-up). Only `q_idx` [T, J, e], `k_idx` [Tk, 1, e] and `w` [T, J] get gradients.
    """
    _check_heads(query, key)
    indexer = _indexer(q_idx, k_idx, w)
    _require(
        (len(q_idx), len(k_idx)) == (len(query), len(key)),
        f"q_idx and k_idx hold {len(q_idx)} and {len(k_idx)} tokens, "
        f"but query and key hold {len(query)} and {len(key)}",
    )
    routes = None if indices is None else _routes(indices, query)
    rows = _locate_rows(actual_seq_qlen, actual_seq_kvlen, query, key)
    query, scale = _with_positive_scale(query.detach(), scale)
    teacher = Teacher(query, key.detach(), None, scale)
    result = indexer_kl(teacher, indexer, rows.candidates(query.device), routes, backend, deterministic)
    return result.attach(*indexer) / max(1, len(query))


class _Rows(NamedTuple):
    """On the device of the lengths. If that is the host, it can size a GPU's buffers by them."""

    key_ends: Tensor  # [sequences]
    sequence: Tensor  # [T]
    start: Tensor  # [T] the sequence's first key
    position: Tensor  # [T] within the sequence

    def candidates(self, device: torch.device) -> Candidates:
        return _candidates(self.start, self.position + 1, 1, device)


def _candidates(origin: Tensor, counts: Tensor, block_size: int, device: torch.device) -> Candidates:
    bounds = np.stack([origin.numpy(), counts.numpy()]) if origin.is_cpu else None
    return Candidates(_on(origin, device), _on(counts, device), block_size, bounds)


def _on(x: Tensor, device: torch.device) -> Tensor:
    """Pinned memory is copied without waiting for the GPU."""
    return x.pin_memory().to(device, non_blocking=True) if x.is_cpu and device.type == "cuda" else x.to(device)


def _locate_rows(query_lengths: Lengths, key_lengths: Lengths, query: Tensor, key: Tensor) -> _Rows:
    query_ends, key_ends = torch.as_tensor(query_lengths), torch.as_tensor(key_lengths)
    _require(
        query_ends.dim() == 1 and query_ends.shape == key_ends.shape and len(key_ends) > 0,
        "actual_seq_qlen and actual_seq_kvlen must list the same sequences, one entry each",
    )
    _require(
        not (query_ends.is_floating_point() or key_ends.is_floating_point()),
        "actual_seq_qlen and actual_seq_kvlen must be integers",
    )
    key_ends = key_ends.to(query_ends.device)
    query_sizes, key_sizes = _sizes(query_ends), _sizes(key_ends)
    valid = ((query_sizes >= 0) & (key_sizes >= query_sizes)).all()
    valid &= (query_ends[-1] == len(query)) & (key_ends[-1] == len(key))
    message = (
        f"actual_seq_qlen and actual_seq_kvlen must be cumulative, end at {len(query)} and "
        f"{len(key)}, and give no sequence more queries than keys"
    )
    if valid.is_cpu:
        _require(bool(valid), message)
    else:
        torch._assert_async(valid, message)  # reading it would stall the device
    query_ends, key_ends, key_sizes = (x.int().contiguous() for x in (query_ends, key_ends, key_sizes))
    row = torch.arange(len(query), dtype=torch.int32, device=query_ends.device)
    sequence = torch.searchsorted(query_ends, row, right=True)
    position = row + (key_sizes - query_ends)[sequence]
    return _Rows(key_ends, sequence, (key_ends - key_sizes)[sequence], position)


def _sizes(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


def _align_sequences(rows: _Rows, size: int, key: Tensor, value: Value) -> tuple[Tensor, Tensor, Value]:
    """Move every sequence's keys to a block boundary. Returns each row's new start too."""
    padding = -_sizes(rows.key_ends) % size
    shift = padding.cumsum(0, dtype=torch.int32) - padding
    old = torch.arange(len(key), device=shift.device)
    new = _on(old + shift[torch.searchsorted(rows.key_ends, old, right=True)], key.device)
    n_keys = len(key) + len(shift) * (size - 1)

    def moved(x: Tensor) -> Tensor:
        return x.new_zeros(n_keys, *x.shape[1:]).index_copy(0, new, x)

    return rows.start + shift[rows.sequence], moved(key), value if isinstance(value, int) else moved(value)


def _indexer(query: Tensor, key: Tensor, weight: Tensor) -> Indexer:
    _check_heads(query, key, "the indexer's ")
    _require(key.shape[1] == 1, f"the indexer's key has {key.shape[1]} heads; it must have 1")
    _require(
        weight.shape == query.shape[:2],
        f"the indexer's weight is {_describe(weight)}; it must be {list(query.shape[:2])}",
    )
    return Indexer(query, key[:, 0], weight)


def _routes(indices: Tensor, query: Tensor) -> Tensor:
    _require(
        indices.dim() == 3
        and indices.shape[:2] == (len(query), 1)
        and indices.shape[2] > 0
        and indices.dtype in (torch.int32, torch.int64),
        f"indices is {_describe(indices)}; it must be int32 [{len(query)}, 1, K]",
    )
    return indices[:, 0].to(query.device, torch.int32)


def _check_heads(query: Tensor, key: Tensor, whose: str = "") -> None:
    found = f"{whose}query is {_describe(query)} and key is {_describe(key)}"
    _require(
        query.dim() == key.dim() == 3 and query.shape[2] == key.shape[2] and query.dtype == key.dtype,
        f"{found}; they must be [tokens, heads, size], with one size and dtype",
    )
    _require(query.shape[1] % key.shape[1] == 0, f"{found}; key heads must divide query heads")
    widest = WIDEST_LATENT + WIDEST_TAIL if key.shape[1] == 1 and not whose else WIDEST_HEAD
    _require(query.shape[2] <= widest, f"{found}; the head size is at most {widest}")


def _check_value(key: Tensor, value: Value) -> None:
    widest = WIDEST_LATENT if key.shape[1] == 1 else WIDEST_HEAD
    if isinstance(value, Tensor):
        _require(
            value.shape[:-1] == key.shape[:2] and value.dtype == key.dtype,
            f"value is {_describe(value)} but key is {_describe(key)}; they must match in all but the head size",
        )
        _require(value.shape[2] <= widest, f"value is {_describe(value)}; the head size is at most {widest}")
    else:
        _require(
            type(value) is int and key.shape[1] == 1 and 0 < value <= min(widest, key.shape[2]),
            f"value is {value!r} and key is {_describe(key)}; a width needs one key head, and is 1 to {WIDEST_LATENT}",
        )


def _with_positive_scale(query: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The kernels mask and take maxima before they scale, so any other scale moves into the query."""
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return (query, scale) if scale > 0 else (-query, -scale) if scale < 0 else (query * 0, 1.0)


def _describe(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
