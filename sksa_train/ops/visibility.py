"""Which keys each query row sees. Layer kinds, packing and sharding differ only in this."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

# Values [keys, Hkv, dv]; or a width, where each key's first entries are its value, as in MLA's absorbed form.
Value = Tensor | int


class Candidates(NamedTuple):
    """Row i may choose among blocks [origin[i], origin[i] + counts[i]) of the key array.

    Block g is keys [g * block_size, (g + 1) * block_size), and `block_size` is a power of two.
    """

    origin: Tensor  # [N] int32, the first block of the row's document
    counts: Tensor  # [N] int32
    block_size: int = 1
    # [2, N] on the host: an origin and a count whose range holds the row's. Buffers on a GPU are sized by it.
    bounds: np.ndarray | None = None

    def take(self, rows: Tensor | slice, on_host: np.ndarray | slice | None = None) -> "Candidates":
        """`on_host` names the same rows, and keeps the bounds."""
        bounds = None if self.bounds is None or on_host is None else self.bounds[:, on_host]
        return Candidates(self.origin[rows], self.counts[rows], self.block_size, bounds)


class Selection(NamedTuple):
    """The blocks that each row chose, counted from its origin.

    Ids outside [0, count) are ignored, which covers the -1 padding. A row lists no id twice.
    """

    routes: Tensor  # [N, K] int32
    candidates: Candidates


class Visibility(NamedTuple):
    """A few contiguous spans of keys plus selected blocks. A row's parts must not overlap."""

    spans: Tensor  # [N, R, 2] int32, half-open; R may be 0
    span_bias: Tensor | None = None  # [R] fp32, added to the scaled logits
    selection: Selection | None = None
    # A bound on a row's span plus, if it has candidates, all its routes' keys. Buffers on a GPU are sized by it.
    most_keys: int | None = None

    def take(self, rows: slice) -> "Visibility":
        chosen = self.selection and Selection(self.selection.routes[rows], self.selection.candidates.take(rows, rows))
        return self._replace(spans=self.spans[rows], selection=chosen)


class Indexer(NamedTuple):
    """Index score I[t, b] = sum over heads j of weight[t, j] * ReLU(query[t, j] . key[b])."""

    query: Tensor  # [N, J, e]
    key: Tensor  # [blocks, e]
    weight: Tensor  # [N, J]


class Teacher(NamedTuple):
    """The attention that an indexer imitates: exp(scale * query . key - lse)."""

    query: Tensor  # [N, H, d]
    key: Tensor  # [blocks * block_size, Hkv, d]
    lse: Tensor | None  # [N, H] fp32; None normalises over the very keys that the loss covers
    scale: float
    pooling: str = "max"  # over a block's keys, after the head mean: "max" or "sum"
    sink_logits: Tensor | None = None  # [H]; `lse` counts them, so they are only for whoever works that out
