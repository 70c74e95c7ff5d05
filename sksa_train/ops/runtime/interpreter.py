"""Changes to Triton's interpreter: bf16, which it keeps as uint16 and would compute on as such, and speed."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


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


@cache
def skip_idle_work() -> None:
    """It would patch the whole language anew at every call of a device function, which takes nearly half its time."""
    patch, launch, patched = interpreter._patch_lang, GridExecutor.__call__, set[str]()

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(self: Any, *arguments: Any, **options: Any) -> Any:
        patched.clear()  # A launch ends by undoing its patches.
        return launch(self, *arguments, **options)

    interpreter._patch_lang, GridExecutor.__call__ = patch_once, launch_afresh
    # It tests every sum of integers for overflow, but looks at the result only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
