"""The decoding kernels' PyTorch twin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Visibility


def _take(array: Tensor, at: Tensor, table: Tensor | None) -> Tensor:
    """Each row's keys `at` [rows, n], as [rows, n, ...]."""
    if table is None:
        return array.index_select(0, at.flatten()).unflatten(0, at.shape)
    return array[table.long().gather(1, at // array.shape[1]), at % array.shape[1]]


def torch_step_routes(indexer: Indexer, candidates: Candidates, top_k: int, sinks: int, table: Tensor | None) -> Tensor:
    if table is not None:
        origin, counts = candidates[:2]
        ids = torch.arange(max(1, int(counts.max())), device=counts.device)
        at = origin[:, None] + ids.minimum(counts[:, None] - 1).clamp(min=0)
        indexer = indexer._replace(key=_take(indexer.key, at, table).flatten(0, 1))
        candidates = Candidates(torch.arange(len(at), device=at.device).to(origin) * len(ids), counts)
    return select_routes(indexer, candidates, top_k, sinks, "torch")


class TorchStepAttention:
    """It lists the rows' keys and gathers them. Without routes or pages, it reads them where they lie."""

    def __init__(self, visibility: Visibility, key: Tensor, table: Tensor | None) -> None:
        spans, selection, dtype = visibility.spans.long(), visibility.selection, key.dtype
        self.table, n_keys = table, len(key) if table is None else table.shape[1] * key.shape[1]
        self.n_routes = min(selection.routes.shape[1], int(selection.candidates.counts.max())) if selection else 0
        self.last: tuple[Tensor, Tensor, Tensor] | None = None
        self.gathers = self.n_routes > 0 or table is not None
        if self.gathers:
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
        mask = by_span.flatten(1) if self.gathers else by_span.amax(1)
        # SDPA takes the mask in the query's dtype, and bf16 would round ln G by up to 1/64. Softmax ignores
        # a shift, so the largest bias is moved to a number that the dtype holds; the zeros keep the rest.
        self.shift = bias.max().to(dtype) - bias.max()
        self.mask = (mask + self.shift).to(dtype)[:, None, None] if self.gathers or mask.any() else None

    def _listing(self, visibility: Visibility) -> tuple[Tensor, Tensor]:
        """The rows' keys and their mask. Layers that share routes follow each other, so the last listing is kept."""
        assert self.mask is not None
        if not self.n_routes:
            return self.listed, self.mask
        assert visibility.selection is not None
        routes, (origin, _, size, _) = visibility.selection
        if self.last is None or self.last[0] is not routes:
            ids = routes[:, : self.n_routes, None].expand(-1, -1, size)
            chosen = (ids.clamp(min=0) + origin[:, None, None]) * size + torch.arange(size, device=ids.device)
            unused = torch.where(ids < 0, -torch.inf, self.shift).to(self.mask.dtype).reshape(len(ids), 1, 1, -1)
            self.last = routes, torch.cat([self.listed, chosen.flatten(1)], 1), torch.cat([self.mask, unused], -1)
        return self.last[1:]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, visibility: Visibility, scale: float) -> Tensor:
        batch, mask = len(query), self.mask
        if self.gathers:
            at, mask = self._listing(visibility)
            key, value = (_take(x, at, self.table) for x in (key, value))
            if self.table is not None:  # a page's unused part may hold anything, and 0 times NaN is NaN
                unseen = mask.isneginf().view(batch, -1, 1, 1)
                key, value = key.masked_fill_(unseen, 0), value.masked_fill_(unseen, 0)
        else:
            key, value = (x.view(batch, -1, *x.shape[1:])[:, self.hull] for x in (key, value))
        # The heads that share a key head are its rows.
        grouped = query.reshape(batch, key.shape[2], -1, query.shape[2])
        out = F.scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), mask, scale=scale)
        return out.reshape(batch, query.shape[1], -1)
