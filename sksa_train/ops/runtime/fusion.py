"""Row-wise arithmetic that `torch.compile` fuses, once a trainer has asked for it.

Only the number of rows is dynamic: a new packing must not recompile, and known widths make faster kernels. The order
of a sum depends on the stage alone, or tensor-parallel ranks would select other routes and a resume other bits.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_VARIANTS = 64  # per function: widths, times what needs gradients. Past the default of 8, it would run unfused
_OPTIONS: dict[str, Any] = {
    # Otherwise each process times its own order of summation. Dynamo clears the global flag after every compile.
    "deterministic": True,
    # Otherwise a norm's backward is compiled for at least so many rows, which the hint has and a call may not.
    "triton.mix_order_reduction_non_strict_mode": True,
}
# The CPU's code generator makes such demands too, and splits no sum by the hint.
_UNHINTED_DEVICES = ("cpu",)
_enabled = False
_expected_rows = 2**14


def set_fusion(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    if enabled:
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)


def is_fusing() -> bool:
    return _enabled


def expect_rows(tokens: int) -> None:
    """Tune kernels for about so many tokens at once. Left alone, Inductor tunes for the first call's."""
    global _expected_rows
    _expected_rows = max(2, tokens + tokens // 2)  # with room for summary rows and uneven shards


def _size_hint(x: Tensor) -> int | None:
    """Never below the real rows, since it decides whether offsets have 32 bits. Experts see a row several times."""
    if x.device.type in _UNHINTED_DEVICES:
        return None
    hint = _expected_rows
    while hint < len(x):
        hint *= 8
    return hint


def fused[**Args, Result](function: Callable[Args, Result]) -> Callable[Args, Result]:
    """For a function whose tensors, weight vectors aside, have the same rows as their first dimension."""

    @cache
    def compiled(hint: int | None) -> Callable[..., Result]:
        # Dynamo keeps its graphs on the code object and would serve them for any hint, so each gets a copy.
        code = function.__code__.replace()
        copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return torch.compile(copy, dynamic=False, options=_OPTIONS)

    @wraps(function)
    def call(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        by_row = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim() > 1] if _enabled else []
        if not by_row or len(by_row[0]) < 2:  # 0 and 1 rows would each be compiled for
            return function(*args, **kwargs)
        hint = _size_hint(by_row[0])
        for x in by_row:
            torch._dynamo.mark_dynamic(x, 0, hint_override=hint)
        return compiled(hint)(*args, **kwargs)

    return call
