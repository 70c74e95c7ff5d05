"""Timing things side by side."""

import time
from collections.abc import Callable, Mapping

import torch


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
