"""Rows sorted into groups, and a matrix product with one weight per group.

Every sum has a fixed order. Nothing waits for the device, except `grouped_mm` where PyTorch has no kernel for it.
"""

from itertools import pairwise, starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sksa_train.ops.matmul import matmul_nt, matmul_tn, prefers_onednn

_STRIDE_BYTES = 16  # what `grouped_mm` needs rows to be a multiple of


class Dispatch:
    """Sorts slots by group. Row r has a slot in each of `groups[r]`, where `n_groups` stands for none.

    If some do, `n_slots` must say how many do not.
    """

    def __init__(self, groups: Tensor, n_groups: int, n_slots: int | None = None) -> None:
        ascending, slots = groups.flatten().sort(stable=True)
        self.slots = slots[:n_slots]  # as indices into the flattened `groups`
        self.rows = self.slots // groups.shape[1]
        self.ends = torch.searchsorted(ascending, torch.arange(1, n_groups + 1, device=groups.device), out_int32=True)
        self._by_row, self._row_starts = self.slots.argsort(), F.pad((groups < n_groups).sum(1).cumsum(0), (1, 0))[:-1]

    def members(self) -> Tensor:
        """[slots, groups]: whether a slot is in a group."""
        slot = torch.arange(len(self.slots), device=self.ends.device)[:, None]
        return (slot >= F.pad(self.ends, (1, -1))) & (slot < self.ends)

    def expand(self, x: Tensor) -> Tensor:
        """[rows, width] -> [slots, width]"""
        return LinearMap.apply(x, self._expand, self._add_up)

    def add_up(self, x: Tensor) -> Tensor:
        """[slots, width] -> [rows, width]"""
        return LinearMap.apply(x, self._add_up, self._expand)

    def _expand(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.rows)

    def _add_up(self, x: Tensor) -> Tensor:
        # Unlike `index_add`, a bag is summed in fp32 and without atomics.
        return F.embedding_bag(self._by_row, x.detach().contiguous(), self._row_starts, mode="sum")


class LinearMap(torch.autograd.Function):
    """A linear function whose gradient is its given transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Rows `ends[g - 1]` to `ends[g]` of x [slots, in] times `weight[g]` [out..., in] -> [slots, out].

    Hand it the parameter itself: a view, saved for backward, would keep alive what ZeRO-3 releases.
    """
    _, n_out, n_in = weight.flatten(1, -2).shape
    extra_out, extra_in = (-n % (_STRIDE_BYTES // x.element_size()) for n in (n_out, n_in))
    if not (extra_out or extra_in):
        return _GroupedLinear.apply(x.contiguous(), weight, ends)
    padded = F.pad(weight.flatten(1, -2), (0, extra_in, 0, extra_out))
    return _GroupedLinear.apply(F.pad(x, (0, extra_in)), padded, ends)[:, :n_out]


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, ends)
        return _products(x, weight.flatten(1, -2).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight, ends), grad = ctx.saved_tensors, grad.contiguous()
        return (
            _products(grad, weight.flatten(1, -2), ends) if ctx.needs_input_grad[0] else None,
            _products(grad.mT, x, ends).view_as(weight) if ctx.needs_input_grad[1] else None,
            None,
        )


def _products(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """a[group's rows] @ b[group]; or, if b is a matrix, a[:, group's rows] @ b[group's rows] per group."""
    by_rows = b.dim() == 3
    shape = (len(a), b.shape[-1]) if by_rows else (len(ends), len(a), b.shape[-1])
    if a.is_meta or not a.numel():  # `grouped_mm` takes the one only in bf16
        return a.new_zeros(shape)
    mean_group = (a[: len(a) // len(ends)], b[0]) if by_rows else (a, b[: len(b) // len(ends)].mT)
    if a.dtype != torch.float64 and not prefers_onednn(*mean_group):
        return F.grouped_mm(a, b, offs=ends)
    # On a CPU `grouped_mm` is one MKL call per group. For large groups, one oneDNN call each is twice as fast.
    out = a.new_empty(shape)
    for group, rows in enumerate(starmap(slice, pairwise([0, *ends.tolist()]))):
        if by_rows:
            out[rows] = matmul_nt(a[rows], b[group].mT)
        else:
            out[group] = matmul_tn(a[:, rows].mT, b[rows])
    return out
