"""Measuring time and memory."""

import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def best_times(work: Mapping[str, Callable[[], object]], repeats: int = 3) -> dict[str, float]:
    """Each one's shortest time in seconds. They take turns, so that a slow spell hits them all."""
    best = dict.fromkeys(work, float("inf"))
    for _ in range(repeats):
        for name, function in work.items():
            start = _now()
            function()
            best[name] = min(best[name], _now() - start)
    return best


class _TensorMemory(TorchDispatchMode):
    live = peak = 0

    def _release(self, n_bytes: int) -> None:
        self.live -= n_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, made = (
            {x.untyped_storage() for x in tree_leaves(y) if torch.is_tensor(x)} for y in ((args, kwargs), result)
        )
        for storage in made - given:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result


def peak_tensor_bytes(function: Callable[[], Any]) -> tuple[int, Any]:
    """The most memory that the tensors made by a call hold at once, and the call's result."""
    with _TensorMemory() as memory:
        result = function()
    return memory.peak, result
