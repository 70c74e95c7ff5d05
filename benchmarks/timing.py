"""Measuring time and memory."""

import json
import subprocess
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A process's peak memory starts from its parent's, so a small one starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print([time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024])
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int = 0  # resident; known for commands only


def command_cost(*arguments: object) -> Cost:
    """Of one `sksa-train` process, start-up included."""
    command = [sys.executable, "-m", "sksa_train", *map(str, arguments)]
    result = subprocess.run([sys.executable, "-c", _LAUNCHER, *command], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return Cost(*json.loads(result.stdout))


def call_cost(function: Callable[[], object]) -> Cost:
    """The best of three calls, or of those that start within a second."""
    costs: list[Cost] = []
    while len(costs) < 3 and sum(cost.seconds for cost in costs) < 1:
        start, cpu_start = _now(), time.process_time()
        function()
        costs.append(Cost(_now() - start, time.process_time() - cpu_start))
    return min(costs)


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


def kernel_times(function: Callable[[], object]) -> dict[str, float]:
    """Seconds in each Triton kernel during one call, waiting for the device around each launch."""
    from sksa_train.ops.runtime.launch import Launch, watching

    times: dict[str, float] = defaultdict(float)

    @contextmanager
    def timed(launch: Launch) -> Iterator[None]:
        name, given = launch.kernel.__name__, dict(zip(launch.kernel.arg_names, launch.args, strict=False))
        if name == "query_tile_kernel":
            name += " (forward)" if given["Grad"] is None else " (dQ)" if given["DK"] is None else " (backward)"
        start = _now()
        yield
        times[name] += _now() - start

    with watching(timed):
        total = best_times({"all": function}, 1)["all"]
    return times | {"PyTorch and the host": total - sum(times.values())}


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
