"""Large fp32 matrix products on a CPU go through oneDNN.

PyTorch's default, MKL, leaves AVX-512 unused on AMD processors and runs at less than half speed. With
AVX2 alone the two tie, except that oneDNN streams a decoding step's weights faster.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_VECTORS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
_HAS_ONEDNN = _VECTORS == "AVX512"
# oneDNN's set-up pays off from this many multiply-adds; for a decoding step's few rows, from this many weights.
_MIN_WORK, _MIN_ROWS, _MIN_WEIGHTS = 2**23, 32, 2**19
_MIN_BATCH_WORK = 2**22


def prefers_onednn(a: Tensor, b: Tensor) -> bool:
    if not (a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        return False
    if a.dim() != 2 or not len(a):
        return False
    if len(a) >= _MIN_ROWS:
        return _HAS_ONEDNN and len(a) * b.numel() >= _MIN_WORK
    return (_HAS_ONEDNN or (_VECTORS == "AVX2" and len(a) == 1)) and b.numel() >= _MIN_WEIGHTS


def matmul_nt(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.mT for matrices or equal batches of them, without autograd."""
    if a.dim() == 3 and len(a) == 1:
        return matmul_nt(a[0], b[0])[None]
    if not prefers_onednn(a, b):
        return bmm(a, b.mT) if a.dim() == 3 else a @ b.mT
    # oneDNN has fast kernels for dense operands only.
    dense = b if b.is_contiguous() or b.mT.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, dense, None, "none", [], "")


def _bmm_on_onednn(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch hands a batch to oneDNN only if it may round to bf16, which oneDNN does only with AMX."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        return a @ b
    finally:
        setting.fp32_precision = earlier


@cache
def _onednn_batches_stay_fp32() -> bool:
    if not _HAS_ONEDNN or torch.cpu._is_amx_tile_supported():
        return False
    fine = torch.full((4, 256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")  # bf16 would make it 1
    return torch.equal(_bmm_on_onednn(fine, torch.eye(256, out=torch.empty_like(fine[0])).repeat(4, 1, 1)), fine)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for equal batches, without autograd. oneDNN generates code for each shape, so callers keep to a few."""
    is_large = a.is_cpu and a.dtype == torch.float32 and a.numel() * b.shape[-1] >= _MIN_BATCH_WORK
    return _bmm_on_onednn(a, b) if is_large and torch.backends.mkldnn.enabled and _onednn_batches_stay_fp32() else a @ b


def matmul_tn(a: Tensor, b: Tensor) -> Tensor:
    """a.mT @ b. The left operand is copied to be transposed, so the narrower one goes there."""
    if a.shape[-1] <= b.shape[-1] or not a.is_cpu:
        return matmul_nt(a.mT, b.mT)
    return matmul_nt(b.mT, a.mT).mT


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return matmul_nt(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            matmul_nt(grad, weight.mT) if ctx.needs_input_grad[0] else None,
            matmul_tn(grad, x).contiguous() if ctx.needs_input_grad[1] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on the fastest library at hand."""
    if not prefers_onednn(x, weight):
        return F.linear(x, weight, bias)
    out = _Linear.apply(x, weight) if torch.is_grad_enabled() else matmul_nt(x, weight)
    return out if bias is None else out + bias


class _ByHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return bmm(x.transpose(0, 1), weight).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad = ctx.saved_tensors, grad.transpose(0, 1)
        return (
            bmm(grad, weight.mT).transpose(0, 1) if ctx.needs_input_grad[0] else None,
            bmm(x.permute(1, 2, 0), grad) if ctx.needs_input_grad[1] else None,
        )


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    """Each head of x [rows, H, m] times its own matrix of weight [H, m, n]."""
    return _ByHead.apply(x, weight)
