"""Inputs to time the kernels on: a model's own head shapes, and routes that overlap as a trained model's do."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sksa_train.ops.attention.function import attend
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.self_check import HeadShape, IndexShape, OwnKeys
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Visibility

# Fitted to the union factors of SmolLM2-135M's attention, which docs/performance.md gives.
_QUERY_MEMORY, _KEY_MEMORY, _QUERY_NOISE = 300, 32, 0.25
_KEPT = 32  # a probe's last row keeps one block in so many
_MOST_KEYS, _WINDOW, _CHUNK = 2**17, 1024, 8


def _normal(*size: int, seed: int, device: torch.device | str) -> Tensor:
    generator = None if torch.device(device).type == "meta" else torch.Generator(device).manual_seed(seed)
    return torch.randn(size, generator=generator, device=device)


def _drift(z: Tensor, memory: float) -> Tensor:
    """d[t] = rho d[t - 1] + sqrt(1 - rho^2) z[t], with rho = 1 - 1 / memory, in place, as a scan of log2(n) steps."""
    rho, reach = max(0, 1 - 1 / memory), 1
    z[1:] *= (1 - rho**2) ** 0.5
    while reach < len(z):
        z[reach:] += rho**reach * z[:-reach]
        reach *= 2
    return z


def drifting_indexer(
    n_rows: int,
    n_blocks: int,
    heads: int,
    dim: int,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    block_size: int = 1,
) -> Indexer:
    """Queries and keys change slowly along the sequence, so neighbours choose alike and are chosen together."""
    query = _drift(_normal(n_rows, heads, dim, seed=0, device=device), _QUERY_MEMORY)
    query += _QUERY_NOISE * _normal(n_rows, heads, dim, seed=1, device=device)
    key = _drift(_normal(n_blocks, dim, seed=2, device=device), _KEY_MEMORY / block_size)
    return Indexer(query.to(dtype), key.to(dtype), torch.full((n_rows, heads), (heads * dim) ** -0.5, device=device))


class Probes:
    """Each method takes the arguments of `SelfCheck`'s, and returns a call that launches the same kernels.

    The rows are the last `n_rows` of a sequence whose length follows from the budget, and not from any run.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, n_rows: int) -> None:
        self.device, self.dtype, self.n_rows = device, dtype, n_rows

    def attention(
        self, shape: HeadShape, n_spans: int, biased: bool, index: IndexShape | None, in_groups: bool = False
    ) -> Callable[[], object]:
        n_keys, selection = self._length(index), None
        end = self._positions(n_keys) + 1
        if index:
            indexer, candidates = self._indexer(index)
            selection = Selection(select_routes(indexer, candidates, index.top_k, index.sinks, "triton"), candidates)
            spans = [(candidates.counts * index.block_size, end)]
        else:  # all text; or a window of it, and ever fewer summaries, which here are the earliest keys
            start = (end - _WINDOW).clamp(min=0) * (n_spans > 1)
            spans = [(start, end), (start // _CHUNK**2 * (n_spans > 2), start // _CHUNK), (0 * end, start // _CHUNK**2)]
        most_keys = (index.top_k + 1) * index.block_size if index else None
        bias = torch.zeros(n_spans, device=self.device) if biased else None
        visibility = Visibility(
            torch.stack([torch.stack(x, 1) for x in spans[:n_spans]], 1), bias, selection, most_keys
        )
        inputs = [x.requires_grad_() for x in self._heads(shape, n_keys)]

        @torch.enable_grad()
        def run() -> object:
            exchange = OwnKeys() if in_groups else None
            out = attend(*shape.with_value(inputs), visibility, 0.1, "triton", False, exchange).out
            return torch.autograd.grad(out, inputs, out)

        return run

    def selection(self, index: IndexShape) -> Callable[[], object]:
        return partial(select_routes, *self._indexer(index), index.top_k, index.sinks, "triton")

    def kl(self, shape: HeadShape, index: IndexShape, sparse: bool) -> Callable[[], object]:
        indexer, candidates = self._indexer(index)
        routes = select_routes(indexer, candidates, index.top_k, index.sinks, "triton") if sparse else None
        query, key, *_ = self._heads(shape, self._length(index))
        teacher = Teacher(query, key, torch.full(query.shape[:2], 10.0, device=self.device), 0.1, index.pooling)
        return partial(indexer_kl, teacher, indexer, candidates, routes, "triton")

    def _length(self, index: IndexShape | None) -> int:
        if index is None:
            return 2 * self.n_rows
        return max(self.n_rows, min(_MOST_KEYS, _KEPT * index.top_k * index.block_size))

    def _positions(self, n_keys: int) -> Tensor:
        return torch.arange(n_keys - self.n_rows, n_keys, dtype=torch.int32, device=self.device)

    def _heads(self, shape: HeadShape, n_keys: int) -> list[Tensor]:
        sizes = [(self.n_rows, shape.heads), (n_keys, shape.kv_heads), (n_keys, shape.kv_heads)]
        shapes = enumerate(zip(sizes, shape.widths, strict=False))
        return [_normal(*x, width, seed=n, device=self.device).to(self.dtype) for n, (x, width) in shapes]

    def _indexer(self, index: IndexShape) -> tuple[Indexer, Candidates]:
        n_keys, size = self._length(index), index.block_size
        indexer = drifting_indexer(self.n_rows, n_keys // size, index.heads, index.dim, self.device, self.dtype, size)
        counts = self._positions(n_keys) // size
        return indexer, Candidates(torch.zeros_like(counts), counts, size)
