"""Running the decoder on a padded batch, in pieces, with or without a decode cache."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.cache import Cache
from sksa_train.model.context import ForwardContext
from sksa_train.model.sequence.view import View

if TYPE_CHECKING:
    from sksa_train.model.decoder import Decoder

# With a cache, a prompt runs in pieces of about this many rows, which bounds activations and windows.
_CPU_PIECE_ROWS, _DEVICE_PIECE_ROWS, _LEAST_PIECE = 2048, 16384, 256


@torch.autocast("cpu", enabled=False)  # The model computes in its own dtype, and routes in fp32.
@torch.autocast("cuda", enabled=False)
def read_batch(
    decoder: "Decoder",
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    cache: Cache | None = None,
    keep: int = 0,
    return_routes: bool = False,
    sparse: bool | None = None,
    backend: str = "auto",
) -> tuple[Tensor, dict[int, Tensor]]:
    """Hidden states [B, T, E] and routes [B, T, K] by layer, of the last `keep` columns of input_ids, or of all."""
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], not empty")
    (batch, length), chunk, device = input_ids.shape, decoder.config.chunk_size, input_ids.device
    real = _real_tokens(attention_mask, batch, length)
    piece, first_kept = length, max(0, length - keep) if keep else 0
    sparse = decoder.config.sparse if sparse is None else sparse
    if cache is not None:
        if cache.sparse not in (None, sparse):
            raise ValueError(f"this cache was filled with sparse={cache.sparse}; keep that, or start a new one")
        cache.sparse = sparse
        cache.reserve(real.sum(1), decoder.config)
        cache.columns += length
        if not torch.is_grad_enabled():
            piece = max(_LEAST_PIECE, (_CPU_PIECE_ROWS if input_ids.is_cpu else _DEVICE_PIECE_ROWS) // batch)
    results = []
    for start in range(0, length, piece):
        here, states = real[:, start : start + piece], decoder.new_states()
        view = View(here.sum(1), chunk, device) if cache is None else cache.advance(here.sum(1), chunk, device)
        rows = _BatchRows(view, here)
        context = ForwardContext(view, backend, sparse)
        hidden, _ = decoder(rows.pack(input_ids[:, start : start + piece]), context, states)
        routes = {index: x.routes for index, x in enumerate(states) if return_routes and x.routes is not None}
        if start + piece > first_kept:
            parts = [rows.unpack(hidden, 0), *(rows.unpack(x, -1) for x in routes.values())]
            results.append([x[:, max(0, first_kept - start) :] for x in parts])
    if cache is not None and length > 1:
        cache.trim()
    hidden, *joined = results[0] if len(results) == 1 else [torch.cat(x, 1) for x in zip(*results, strict=True)]
    return hidden, dict(zip(routes, joined, strict=True))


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

    def pack(self, ids: Tensor) -> Tensor:
        ids = ids.flatten()
        return ids if self.are_same else ids.new_zeros(self.n_rows).index_copy_(0, self.rows, ids[self.columns])

    def unpack(self, x: Tensor, padding: int) -> Tensor:
        if not self.are_same:
            filled = x.new_full((self.shape[0] * self.shape[1], x.shape[1]), padding)
            x = filled.index_copy_(0, self.columns, x[self.rows])
        return x.unflatten(0, self.shape)
