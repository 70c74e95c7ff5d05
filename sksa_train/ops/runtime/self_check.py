"""Compare the Triton kernels, as compiled for this GPU, with their PyTorch twins on a small input."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sksa_train.ops.attention.function import attend, log_sum_exp
from sksa_train.ops.experts.grouped import grouped_linear
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.backend import moved
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Value, Visibility

# Of a result's norm: a few roundings of the dtype.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_ROWS = 140  # a whole tile and a part of one
_SPAN = 320  # keys; enough for steps without a mask


class KernelMismatch(RuntimeError):
    pass


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int = 0  # if it is not `dim`
    value_in_key: bool = False  # as in MLA's absorbed form

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the query, the key, and a value that lies apart from it."""
        return (self.dim, self.dim, self.value_dim or self.dim)[: 3 - self.value_in_key]

    def with_value(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Value]:
        return inputs[0], inputs[1], self.value_dim if self.value_in_key else inputs[2]


class IndexShape(NamedTuple):
    heads: int
    dim: int
    block_size: int
    top_k: int
    sinks: int
    pooling: str


class OwnKeys:
    """An exchange with nobody, so that heads run in the groups of context parallelism."""

    def start_fetch(self, held: Tensor) -> Callable[[], Tensor]:
        return lambda: held

    def start_return(self, grad: Tensor) -> Callable[[], Tensor]:
        return lambda: grad


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().to(expected.device, torch.float64), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


class SelfCheck:
    """Each method raises `KernelMismatch`. None draws from the global random stream."""

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool = False) -> None:
        self.device, self.dtype, self.deterministic = device, dtype, deterministic
        self.generator = torch.Generator().manual_seed(0)

    def attention(
        self, shape: HeadShape, n_spans: int, biased: bool, index: IndexShape | None, in_groups: bool = False
    ) -> None:
        selection, row = None, torch.arange(_ROWS)[:, None]
        lo = torch.arange(n_spans) * _SPAN + row // 4
        if index:
            # As in a model, a row's window starts where its candidates end, and later rows choose from under it.
            indexer, candidates = self._indexer(index)
            candidates = candidates._replace(counts=(candidates.counts.min() + row[:, 0] // 5).int())
            selection = Selection(select_routes(indexer, candidates, index.top_k, index.sinks, "torch"), candidates)
            lo = torch.arange(n_spans) * _SPAN + ((candidates.origin + candidates.counts) * index.block_size)[:, None]
        spans = torch.stack([lo, lo + _SPAN - _ROWS // 4], -1).int()
        visibility = Visibility(spans, torch.arange(n_spans) * 0.5 if biased else None, selection)
        query, grad = (self._normal(_ROWS, shape.heads, width) for width in (shape.dim, shape.value_dim or shape.dim))
        stored = [self._normal(int(spans.max()) + 3, shape.kv_heads, width) for width in shape.widths[1:]]

        def run(backend: str, visibility: Visibility, grad: Tensor, *given: Tensor) -> dict[str, Tensor]:
            inputs, exchange = [x.detach().requires_grad_() for x in given], OwnKeys() if in_groups else None
            with torch.enable_grad():
                q, k, v = shape.with_value(inputs)
                out, lse = attend(q, k, v, visibility, shape.dim**-0.5, backend, self.deterministic, exchange)
                gradients = torch.autograd.grad(out, inputs, grad)
            return {"output": out, "softmax sum": lse.exp()} | dict(zip(("dQ", "dK", "dV"), gradients, strict=False))

        name = f"attention ({shape}, {n_spans} spans, {index or 'no selection'})"
        self._compare(name, run, (visibility,), (grad, query, *stored))

    def log_sum_exp(self, shape: HeadShape) -> None:
        """The teacher's own pass over all keys, for sampled rows."""
        spans = torch.stack([torch.zeros(_ROWS), _SPAN - torch.arange(_ROWS).flip(0)], 1).int()[:, None]
        query, key = self._normal(_ROWS, shape.heads, shape.dim), self._normal(_SPAN, shape.kv_heads, shape.dim)

        def run(backend: str, spans: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
            lse = log_sum_exp(q, k, Visibility(spans), shape.dim**-0.5, backend, self.deterministic)
            return {"softmax sum": lse.exp()}

        self._compare(f"the log-sum-exp ({shape})", run, (spans,), (query, key))

    def selection(self, index: IndexShape) -> None:
        (query, key, weight), candidates = self._indexer(index, 9)  # enough for the top-k kernel's scans to loop

        def run(backend: str, candidates: Candidates, weight: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
            return {
                "routes": select_routes(
                    Indexer(q, k, weight), candidates, index.top_k, index.sinks, backend, self.deterministic
                )
            }

        self._compare(f"selection ({index})", run, (candidates, weight), (query, key))

    def kl(self, shape: HeadShape, index: IndexShape, sparse: bool) -> None:
        indexer, candidates = self._indexer(index)
        routes = select_routes(indexer, candidates, index.top_k, index.sinks, "torch") if sparse else None
        n_keys = len(indexer.key) * index.block_size
        query, key = self._normal(_ROWS, shape.heads, shape.dim), self._normal(n_keys, shape.kv_heads, shape.dim)
        lse = self._normal(_ROWS, shape.heads) + math.log(n_keys)

        def run(
            backend: str, candidates: Candidates, routes: Tensor | None, lse: Tensor, weight: Tensor, *inputs: Tensor
        ) -> dict[str, Any]:
            teacher = Teacher(inputs[0], inputs[1], lse, shape.dim**-0.5, index.pooling)
            result = indexer_kl(
                teacher, Indexer(inputs[2], inputs[3], weight), candidates, routes, backend, self.deterministic
            )
            return dict(zip(("loss", "dQ", "dK", "dW"), (result.loss, *result.gradients), strict=True))

        name = f"{'sparse' if sparse else 'dense'} KL ({shape}, {index})"
        self._compare(name, run, (candidates, routes, lse, indexer.weight), (query, key, *indexer[:2]))

    def grouped_products(self, n_in: int, n_out: int) -> None:
        """PyTorch's own kernel, against its CPU form: with idle groups, and sizes that no tile divides."""
        ends = torch.tensor([0, 1, 1, _ROWS - 5, _ROWS, _ROWS], dtype=torch.int32)
        x, grad, weight = self._normal(_ROWS, n_in), self._normal(_ROWS, n_out), self._normal(len(ends), n_out, n_in)

        def run(backend: str, ends: Tensor, grad: Tensor, *inputs: Tensor) -> dict[str, Tensor]:
            x, weight = (y.detach().requires_grad_() for y in inputs)
            torch.full_like(weight, torch.nan)  # freed at once, so that a gradient left unwritten shows
            with torch.enable_grad():
                out = grouped_linear(x, weight, ends)
                return dict(
                    zip(("output", "dX", "dW"), (out, *torch.autograd.grad(out, (x, weight), grad)), strict=True)
                )

        self._compare(f"the experts' products ({n_in} to {n_out})", run, (ends,), (grad, x, weight))

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self.generator).to(self.dtype).float()

    def _indexer(self, index: IndexShape, blocks_per_route: float = 1.25) -> tuple[Indexer, Candidates]:
        """Small integers and a power of two make every score exact, so that both sides choose alike."""
        n_blocks = int(index.top_k * blocks_per_route) + 40
        query, key = (self._normal(*size, index.dim).round() for size in ((_ROWS, index.heads), (n_blocks,)))
        scale = 2.0 ** -math.ceil(math.log2(index.heads * index.dim) / 2)
        weight = (self._normal(_ROWS, index.heads).round() + 0.5) * scale
        row = torch.arange(_ROWS, dtype=torch.int32)
        origin = row // 100 * 3
        return Indexer(query, key, weight), Candidates(origin, n_blocks - origin - row % 32, index.block_size)

    def _compare(
        self, name: str, run: Callable[..., dict[str, Any]], fixed: tuple[Any, ...], rounded: tuple[Tensor, ...]
    ) -> None:
        """`rounded` are the inputs that the kernels get in the run's dtype, and the twins in fp32."""
        found = run("triton", *moved(fixed, self.device), *(x.to(self.device, self.dtype) for x in rounded))
        for part, expected in run("torch", *fixed, *rounded).items():
            error = relative_error(found[part], expected)
            allowed = TOLERANCE[self.dtype] if expected.is_floating_point() else 0
            if not error <= allowed:
                raise KernelMismatch(
                    f"the kernels of {name} disagree with their PyTorch twin on {self.device} in {self.dtype}: "
                    f"the error in the {part} is {error:.2g} of its norm, and at most {allowed:g} is allowed"
                )
