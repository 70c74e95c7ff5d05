"""bf16 for Triton's interpreter, which keeps such numbers as uint16 and would compute on those bits."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bf16(x: Any) -> bool:
    return x.dtype.scalar == tl.bfloat16


def _widened(x: Any) -> Any:
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(x) else x


def _rounded(data: np.ndarray) -> Any:
    """To the nearest, and to even on a tie, as a GPU does."""
    return TensorHandle(torch.tensor(data, dtype=torch.float32).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


@cache
def teach_bf16() -> None:
    """Products and casts become right. Other arithmetic in bf16, which our kernels never do, raises."""
    dot, cast, binary = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def create_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        return dot(self, _widened(a), _widened(b), *rest)

    def cast_impl(self: Any, x: Any, dtype: Any) -> Any:
        return _rounded(_widened(x).data) if dtype.scalar == tl.bfloat16 else cast(self, _widened(x), dtype)

    def binary_op(self: Any, a: Any, b: Any, operation: Any) -> Any:
        if _is_bf16(a) or _is_bf16(b):
            raise TypeError("Triton's interpreter has no bf16 arithmetic; convert to fp32 first")
        return binary(self, a, b, operation)

    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = create_dot, cast_impl
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.get_bf16 = lambda self, value: _rounded(np.array([value]))
