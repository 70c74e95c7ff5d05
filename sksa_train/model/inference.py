"""Running the decoder on a padded batch, in pieces, with or without a decode cache."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.attention.indexer_loss import count_kl_rows
from sksa_train.model.cache import Cache
from sksa_train.model.context import ForwardContext
from sksa_train.model.sequence.view import View

if TYPE_CHECKING:
    from sksa_train.model.decoder import Decoder

# With a cache, a prompt runs in pieces of about this many rows, which bounds activations and windows.
_CPU_PIECE_ROWS, _DEVICE_PIECE_ROWS, _LEAST_PIECE = 2048, 16384, 256


class Reading(NamedTuple):
    hidden: Tensor  # [B, T, E]
    routes: dict[int, Tensor]  # by layer, [B, T, K]
    layer_inputs: tuple[Tensor, ...]  # each [B, T, E]
    kl: Tensor | None  # the mean over the rows that have a candidate, and then over layers


@torch.autocast("cpu", enabled=False)  # The model computes in its own dtype, and routes in fp32.
@torch.autocast("cuda", enabled=False)
def read_batch(
    decoder: "Decoder",
    inputs: Tensor,
    attention_mask: Tensor | None = None,
    cache: Cache | None = None,
    keep: int = 0,
    return_routes: bool = False,
    sparse: bool | None = None,
    lengths: np.ndarray | None = None,
    **options: Any,
) -> Reading:
    """`inputs` are ids [B, T] or embeddings [B, T, E], and `options` are further fields of the `ForwardContext`.

    The results are of the last `keep` columns, or of all. Each row is one document, unless `packed_lengths` gave
    `lengths`. Those and the KL cannot go with a cache.
    """
    if inputs.dim() != 2 + inputs.is_floating_point() or not inputs.numel():
        name, width = ("inputs_embeds", ", width") if inputs.is_floating_point() else ("input_ids", "")
        raise ValueError(f"{name} has shape {list(inputs.shape)}; it must be [batch, tokens{width}], not empty")
    (batch, length), chunk, device = inputs.shape[:2], decoder.config.chunk_size, inputs.device
    real = _real_tokens(attention_mask, batch, length)
    piece, first_kept = length, max(0, length - keep) if keep else 0
    sparse = decoder.config.sparse if sparse is None else sparse
    if cache is not None:
        if lengths is not None:
            raise ValueError("documents that are packed through position_ids cannot be cached; pass use_cache=False")
        if cache.sparse not in (None, sparse):
            raise ValueError(f"this cache was filled with sparse={cache.sparse}; keep that, or start a new one")
        cache.sparse = sparse
        cache.reserve(real.sum(1), decoder.config)
        cache.columns += length
        if not torch.is_grad_enabled():
            piece = max(_LEAST_PIECE, (_CPU_PIECE_ROWS if inputs.is_cpu else _DEVICE_PIECE_ROWS) // batch)
    results = []
    for start in range(0, length, piece):
        here, states = real[:, start : start + piece], decoder.new_states()
        counts = here.sum(1) if lengths is None else lengths
        view = View(counts, chunk, device) if cache is None else cache.advance(counts, chunk, device)
        rows = _BatchRows(view, here)
        context = ForwardContext(view, sparse=sparse, **options)
        hidden, losses = decoder.read_rows(rows.pack(inputs[:, start : start + piece]), context, states)
        routes = {index: x.routes for index, x in enumerate(states) if return_routes and x.routes is not None}
        if start + piece > first_kept:
            parts = [rows.unpack(hidden, 0), *(rows.unpack(x, -1) for x in routes.values())]
            parts += [rows.unpack(x.input, 0) for x in states if x.input is not None]
            results.append([x[:, max(0, first_kept - start) :] for x in parts])
    if cache is not None and length > 1:
        cache.trim()
    hidden, *joined = results[0] if len(results) == 1 else [torch.cat(x, 1) for x in zip(*results, strict=True)]
    kl = None
    if context.kl:
        layers = decoder.config.routed_layers.items()
        kl = torch.stack([losses[i]["kl"] / max(1, count_kl_rows(view.lengths, x)) for i, x in layers]).mean()
    return Reading(hidden, dict(zip(routes, joined, strict=False)), tuple(joined[len(routes) :]), kl)


def packed_lengths(position_ids: Tensor, attention_mask: Tensor | None, batch: int, length: int) -> np.ndarray | None:
    """The lengths of all documents, row by row, if a row has several. A further one starts at position 0."""
    if position_ids.shape[-1] != length or position_ids.numel() not in (length, batch * length):
        raise ValueError(f"position_ids has shape {list(position_ids.shape)}; it must be [{batch}, {length}]")
    real = _real_tokens(attention_mask, batch, length)
    position = np.broadcast_to(position_ids.reshape(-1, length).cpu().numpy(), real.shape)
    if ((np.diff(position) != 1) & (position[:, 1:] != 0) & real[:, 1:] & real[:, :-1]).any():
        raise ValueError("position_ids must be consecutive, or return to 0 where a new document starts")
    is_first = (real.cumsum(1) == 1)[real]
    starts = is_first | (position[real] == 0)
    return None if (starts == is_first).all() else np.diff(np.flatnonzero(starts), append=len(starts))


def _real_tokens(mask: Tensor | None, batch: int, length: int) -> np.ndarray:
    if mask is None:
        return np.ones((batch, length), dtype=bool)
    if mask.dim() != 2 or len(mask) != batch or mask.shape[1] < length:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it must be [{batch}, {length} or more]")
    return mask[:, -length:].bool().cpu().numpy()


class _BatchRows:
    """It maps between the columns of a padded batch and a view's text rows."""

    def __init__(self, view: View, real: np.ndarray) -> None:
        self.shape, self.n_rows = real.shape, view.n_text
        self.are_same = view.n_text == real.size and real.all()
        if not self.are_same:
            self.columns, self.rows = (view.tensor(np.flatnonzero(x), torch.int64) for x in (real, view.is_real))

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.are_same else x.new_zeros(self.n_rows, *x.shape[1:]).index_copy_(0, self.rows, x[self.columns])

    def unpack(self, x: Tensor, padding: int) -> Tensor:
        if not self.are_same:
            filled = x.new_full((self.shape[0] * self.shape[1], x.shape[1]), padding)
            x = filled.index_copy_(0, self.columns, x[self.rows])
        return x.unflatten(0, self.shape)
