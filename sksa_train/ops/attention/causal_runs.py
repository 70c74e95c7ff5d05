"""The twin's path for rows that attend densely and causally. They need no mask and no gathering."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.ops.plan.gathering import exact
from sksa_train.ops.visibility import Visibility

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LEAST_ROWS = 64  # shorter runs are faster in batches of tiles


class CausalRun(NamedTuple):
    """The i-th of these rows sees keys [first_key, diagonal + i]."""

    rows: slice
    first_key: int
    diagonal: int

    def _parts(self, key: Tensor, value: Tensor) -> Iterator[tuple[slice, bool, Tensor, Tensor]]:
        """The keys under the causal mask, then any before them, which every row sees."""
        end = self.diagonal + self.rows.stop - self.rows.start
        for keys, is_causal in ((slice(self.diagonal, end), True), (slice(self.first_key, self.diagonal), False)):
            if keys.stop > keys.start:
                yield keys, is_causal, _heads_first(key[keys]), _heads_first(value[keys])

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        q = _heads_first(query[self.rows])
        (out, lse), *earlier = (flash(q, k, v, 0.0, causal, scale=scale) for _, causal, k, v in self._parts(key, value))
        for other_out, other_lse in earlier:
            out, lse = out.lerp_(other_out, (other_lse - lse).sigmoid()[..., None]), lse.logaddexp(other_lse)
        return out[0].transpose(0, 1), lse[0].T

    def backward(self, inputs: tuple[Tensor, ...], totals: tuple[Tensor, Tensor, Tensor], scale: float) -> None:
        """From query, key, value, out, lse and grad, add to the gradients of the first three."""
        query, key, value, *by_row = inputs
        q, out, lse, grad = (_heads_first(x[self.rows]) for x in (query, *by_row))
        for keys, causal, k, v in self._parts(key, value):
            parts = flash_backward(grad, q, k, v, out, lse, 0.0, causal, scale=scale)
            for total, place, part in zip(totals, (self.rows, keys, keys), parts, strict=True):
                total[place] += part[0].transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    """The flash operator reads the last dimension as if it were contiguous."""
    return exact(x).contiguous().transpose(0, 1)[None]


def causal_runs(visibility: Visibility) -> list[CausalRun]:
    spans, span_bias, selection = visibility
    if spans.shape[1] != 1 or span_bias is not None or len(spans) < _LEAST_ROWS:
        return []
    lo, hi = spans[:, 0].numpy().T
    is_plain = hi > lo if selection is None else (hi > lo) & (selection.candidates.counts.numpy() <= 0)
    continues = is_plain[1:] & is_plain[:-1] & (np.diff(lo) == 0) & (np.diff(hi) == 1)
    edges = np.r_[0, np.flatnonzero(~continues) + 1, len(lo)]
    long = np.flatnonzero(np.diff(edges) >= _LEAST_ROWS)
    bounds = zip(edges[long].tolist(), edges[long + 1].tolist(), strict=True)
    return [CausalRun(slice(start, stop), int(lo[start]), int(hi[start]) - 1) for start, stop in bounds]
