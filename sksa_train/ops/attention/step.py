"""Attention for a decoding step, where each sequence has one query and no tile has keys to share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.visibility import Visibility


class StepAttention:
    """Row i reads the i-th equal share of the keys. One plan serves all layers with the same spans.

    Routes must be ascending, then -1. Without any, the keys are read where they lie.
    """

    def __init__(self, visibility: Visibility, n_keys: int, dtype: torch.dtype) -> None:
        spans, selection = visibility.spans.long(), visibility.selection
        self.n_routes = min(selection.routes.shape[1], int(selection.candidates.counts.max())) if selection else 0
        if self.n_routes:
            width = int((spans[..., 1] - spans[..., 0]).max()) if spans.shape[1] else 0
            at = spans[..., :1] + torch.arange(width, device=spans.device)
            self.listed, seen = at.flatten(1).clamp(max=n_keys - 1), at < spans[..., 1:]
        else:
            spans = spans - torch.arange(0, n_keys, n_keys // len(spans), device=spans.device)[:, None, None]
            bounds = spans.cpu().flatten(0, 1).numpy()
            bounds = bounds[bounds[:, 0] < bounds[:, 1]]
            self.hull = slice(int(bounds.min()), int(bounds.max()))
            at = torch.arange(self.hull.start, self.hull.stop, device=spans.device)
            seen = (at >= spans[..., :1]) & (at < spans[..., 1:])
        bias = spans.new_zeros(1, dtype=torch.float32) if visibility.span_bias is None else visibility.span_bias
        by_span = torch.where(seen, bias[:, None], -torch.inf)
        mask = by_span.flatten(1) if self.n_routes else by_span.amax(1)
        # SDPA takes the mask in the query's dtype, and bf16 would round ln G by up to 1/64. Softmax ignores
        # a shift, so the largest bias is moved to a number that the dtype holds; the zeros keep the rest.
        self.shift = bias.max().to(dtype) - bias.max()
        # Without a mask a GPU takes the flash kernel, which splits one query's keys among its cores.
        self.mask = (mask + self.shift).to(dtype)[:, None, None] if self.n_routes or mask.any() else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float) -> Tensor:
        batch, mask = len(query), self.mask
        if self.n_routes:
            assert visibility.selection is not None and mask is not None
            routes, (origin, _, size, _) = visibility.selection
            routes = routes[:, : self.n_routes, None].expand(-1, -1, size)
            chosen = (routes.clamp(min=0) + origin[:, None, None]) * size + torch.arange(size, device=routes.device)
            at = torch.cat([self.listed, chosen.flatten(1)], 1)
            key, value = (x.index_select(0, at.flatten()).unflatten(0, at.shape) for x in (key, value))
            unused = torch.where(routes < 0, -torch.inf, self.shift).to(mask.dtype)
            mask = torch.cat([mask, unused.reshape(batch, 1, 1, -1)], -1)
        else:
            key, value = (x.view(batch, -1, *x.shape[1:])[:, self.hull] for x in (key, value))
        # The heads that share a key head are its rows.
        grouped = query.reshape(batch, key.shape[2], -1, query.shape[2])
        out = F.scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), mask, scale=scale)
        return out.reshape(batch, query.shape[1], -1)
