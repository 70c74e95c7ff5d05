"""Timing the kernels' candidate settings on this GPU, once, and agreeing on the winners.

Triton's autotuner does not serve here. A tile's size decides the plan that is built before the launch, one
candidate is another pair of kernels, ranks must agree, and inference must never wait.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from triton import OutOfResources, TritonError

from sksa_train.ops.runtime.settings import Settings, architecture, assuming, noting_problems, trying
from sksa_train.ops.runtime.tuning_cache import cache_file, store, tuned_on

SECONDS = 60.0
_WORTHWHILE = 0.98  # of the best time so far; a smaller gain may be noise
_REPEATS = 3
Tuned = dict[str, list[int]]


class Trial(NamedTuple):
    prepare: Callable[[torch.device], Callable[[], object]]  # makes inputs there, and returns the call to time
    check: Callable[[], object]  # runs the same kernels, and raises if they disagree with their twins


def tune(
    trials: Sequence[Trial],
    device: torch.device,
    seconds: float = SECONDS,
    from_all_ranks: Callable[[Any], list[Any]] = lambda own: [own],
    rank: int = 0,
    report: Callable[[str], None] = print,
) -> Tuned:
    """Time whatever no rank's cache holds, the first trials first. Returns the settings of their settled problems.

    Ranks with the same kind of GPU share the work, and all end with the same settings, in memory and on disk.
    """
    device = torch.empty(0, device=device).device  # with its index, as tensors name it
    kind, tuned = cache_file(device).name, tuned_on(device)
    before = dict(tuned)

    def adopt(own: Tuned) -> list[int]:
        """The lowest rank's word holds. Returns the ranks of this kind."""
        peers = {other: found for other, (its, found) in enumerate(from_all_ranks((kind, own))) if its == kind}
        for found in reversed(peers.values()):
            tuned.update(found)
        return list(peers)

    peers, waiting = adopt(before), []
    problems: dict[str, list[Settings]] = {}
    for trial in trials:
        asked = {key: x for key, x in _problems_of(trial, device).items() if key not in problems and len(x) > 1}
        problems |= asked
        if missing := {key: x for key, x in asked.items() if tuned.get(key) not in [list(y) for y in x]}:
            waiting.append((trial, missing))
    if waiting:
        report(f"tuning the kernels for this GPU, once, in about a minute; the result goes to {cache_file(device)}")
    adopt(_fastest(waiting[peers.index(rank) :: len(peers)], device, seconds))
    if tuned != before:
        try:
            store(device, tuned)
        except OSError as error:
            report(f"the tuned settings were not saved ({error}); set SKSA_TUNING_DIR to a folder that can hold them")
    return {key: tuned[key] for key in problems if key in tuned}


def _problems_of(trial: Trial, device: torch.device) -> dict[str, list[Settings]]:
    """Those of the timed call, found on the meta device, where nothing is compiled or allocated."""
    with assuming(architecture(device)):
        run = trial.prepare(torch.device("meta"))
        with noting_problems() as problems:
            run()
    return problems


def _fastest(work: list[tuple[Trial, dict[str, list[Settings]]]], device: torch.device, seconds: float) -> Tuned:
    """Every problem's second candidate is tried before any third, since compiling may use the time up."""
    best = {key: listed[0] for _, problems in work for key, listed in problems.items()}
    runs = [trial.prepare(device) for trial, _ in work]
    times = [_seconds(run, device) for run in runs]  # the run needs the defaults compiled in any case
    deadline = time.monotonic() + seconds
    queue = sorted(
        (place, number, key, candidate)
        for number, (_, problems) in enumerate(work)
        for key, listed in problems.items()
        for place, candidate in enumerate(listed[1:])
    )
    unsettled = set()
    for _, number, key, candidate in queue:
        if time.monotonic() >= deadline:
            unsettled |= {key} if best[key] == work[number][1][key][0] else set()
            continue
        try:
            with trying(best | {key: candidate}):
                if (taken := _seconds(runs[number], device)) < _WORTHWHILE * times[number]:
                    work[number][0].check()
                    best[key], times[number] = candidate, taken
        except OutOfResources:
            pass  # it does not fit this GPU
        except torch.AcceleratorError:
            raise  # after which the device can run nothing
        except (TritonError, RuntimeError, AssertionError) as error:
            warnings.warn(f"tuning left out {candidate} for {key}: {error}", stacklevel=1)
    # A default that still has untried rivals is left out, so that the next run goes on with them.
    return {key: list(settings) for key, settings in best.items() if key not in unsettled}


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """The shortest of a few calls, of which the first also compiles."""
    times = []
    for _ in range(1 + _REPEATS if device.type == "cuda" else 1):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
