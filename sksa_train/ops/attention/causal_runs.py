"""The twin's path for rows that attend densely and causally. They need no mask and no gathering."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.plan.gathering import exact
from sksa_train.ops.visibility import Visibility

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LEAST_ROWS = 64  # shorter runs are faster in batches of tiles


class CausalRun(NamedTuple):
    """The i-th of these rows sees keys [first_key, diagonal + i]."""

    rows: slice
    first_key: int
    diagonal: int

    def _parts(self, key: Tensor, value: Tensor, width: int) -> Iterator[tuple[slice, bool, Tensor, Tensor]]:
        """The keys under the causal mask, then any before them, which every row sees."""
        end = self.diagonal + self.rows.stop - self.rows.start
        for keys, is_causal in ((slice(self.diagonal, end), True), (slice(self.first_key, self.diagonal), False)):
            if keys.stop > keys.start:
                yield keys, is_causal, _for_flash(key[keys], width), _for_flash(value[keys], width)

    def forward(self, query: Tensor, key: Tensor, value: Tensor | None, out: Tensor, lse: Tensor, scale: float) -> None:
        """Fill in these rows of `out` and `lse`."""
        value = key if value is None else value
        width = max(key.shape[2], value.shape[2])
        q = _for_flash(query[self.rows], width)
        parts = (flash(q, k, v, 0.0, is_causal, scale=scale) for _, is_causal, k, v in self._parts(key, value, width))
        (own_out, own_lse), *earlier = parts
        for other_out, other_lse in earlier:
            own_out.lerp_(other_out, (other_lse - own_lse).sigmoid()[..., None])
            own_lse = own_lse.logaddexp(other_lse)
        out[self.rows], lse[self.rows] = own_out[0, ..., : out.shape[2]].transpose(0, 1), own_lse[0].T

    def backward(self, inputs: tuple[Tensor, ...], totals: tuple[Tensor, Tensor, Tensor], scale: float) -> None:
        """From query, key, value, out, lse and grad, add to the gradients of the first three."""
        query, key, value, out, lse, grad = inputs
        width = max(key.shape[2], value.shape[2])
        q, out, grad = (_for_flash(x[self.rows], width) for x in (query, out, grad))
        for keys, is_causal, k, v in self._parts(key, value, width):
            parts = _flash_backward(grad, q, k, v, out, lse[self.rows].T[None], 0.0, is_causal, scale=scale)
            for total, place, part in zip(totals, (self.rows, keys, keys), parts, strict=True):
                total[place].add_(part[0, ..., : total.shape[2]].transpose(0, 1))


def as_wide(x: Tensor, width: int) -> Tensor:
    """The flash operator takes one head size, and reads each head as contiguous. Zeros change no product."""
    return (exact(x) if x.shape[-1] == width else F.pad(exact(x), (0, width - x.shape[-1]))).contiguous()


def _for_flash(x: Tensor, width: int) -> Tensor:
    return as_wide(x, width).transpose(0, 1)[None]


def causal_runs(visibility: Visibility) -> list[CausalRun]:
    spans, span_bias, selection, _ = visibility
    if spans.shape[1] != 1 or span_bias is not None or len(spans) < _LEAST_ROWS:
        return []
    lo, hi = spans[:, 0].numpy().T
    is_plain = hi > lo if selection is None else (hi > lo) & (selection.candidates.counts.numpy() <= 0)
    continues = is_plain[1:] & is_plain[:-1] & (np.diff(lo) == 0) & (np.diff(hi) == 1)
    edges = np.r_[0, np.flatnonzero(~continues) + 1, len(lo)]
    long = np.flatnonzero(np.diff(edges) >= _LEAST_ROWS)
    bounds = zip(edges[long].tolist(), edges[long + 1].tolist(), strict=True)
    return [CausalRun(slice(start, stop), int(lo[start]), int(hi[start]) - 1) for start, stop in bounds]
