"""Row-wise arithmetic that `torch.compile` fuses, once a trainer has asked for it."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_enabled = False


def set_fusion(enabled: bool) -> None:
    global _enabled
    _enabled = enabled


def fused(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    # Dynamic from the start: a new packing must not recompile.
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        return (compiled() if _enabled else function)(*args, **kwargs)

    return call
