"""Row-wise arithmetic that `torch.compile` fuses, once a trainer has asked for it."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_VARIANTS = 64  # per function: widths, times what needs gradients. Past the default of 8, it would run unfused
_enabled = False


def set_fusion(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    if enabled:
        from torch._inductor import config as inductor

        # Otherwise each process times its own order of summation: tp ranks and resumes would differ.
        inductor.deterministic = True
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)


def is_fusing() -> bool:
    return _enabled


def fused(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """For a function whose tensors, weight vectors aside, have rows as their first dimension."""
    # Only the number of rows is dynamic: a new packing must not recompile, and known widths make faster kernels.
    compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        by_row = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim() > 1] if _enabled else []
        if not by_row or len(by_row[0]) < 2:  # 0 and 1 rows would each be compiled for
            return function(*args, **kwargs)
        for x in by_row:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled()(*args, **kwargs)

    return call
