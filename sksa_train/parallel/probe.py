"""Trying each collective that training uses on each group: is it right, and how fast is it?"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sksa_train.errors import UserError
from sksa_train.parallel.mesh import Mesh, from_all_ranks

_ELEMENTS = {"cuda": 2**25, "cpu": 2**18}
_REPEATS = 3


def probe_collectives(mesh: Mesh) -> dict[str, dict[str, float]]:
    """By group of more than one rank and by collective, the bytes per second that the slowest rank sends."""
    groups = {"tp": mesh.tp, "cp": mesh.cp, "dp x cp": mesh.replicas}
    if mesh.ep.size() > 1:
        groups |= {"ep": mesh.ep, "expert replicas": mesh.expert_replicas}
    return {label: _probe(label, group, mesh.device) for label, group in groups.items() if group.size() > 1}


def _probe(label: str, group: Any, device: torch.device) -> dict[str, float]:
    n, me = group.size(), group.rank()
    ranks = torch.arange(n, dtype=torch.float32, device=device)[:, None]
    # Row j of rank i holds i + 2j, so a part that is lost or misplaced shows.
    own = (me + 2 * ranks).repeat(1, _ELEMENTS[device.type] // n)
    summed = ranks.sum() + 2 * n * ranks
    cases: dict[str, tuple[Callable[[Tensor], Any], Tensor, int]] = {
        "all-reduce": (lambda out: dist.all_reduce(out, group=group), summed, 2),
        "all-gather": (lambda out: dist.all_gather_into_tensor(out, own[:1], group), ranks, 1),
        "reduce-scatter": (lambda out: dist.reduce_scatter_tensor(out, own, group=group), summed[me, None], 1),
        "all-to-all": (lambda out: dist.all_to_all_single(out, own, group=group), ranks + 2 * me, 1),
    }
    rates = {}
    for name, (collective, expected, passes) in cases.items():
        best, right = float("inf"), True
        for _ in range(_REPEATS):
            out = own[: len(expected)].clone()
            out[0, 0].item()  # waits for the device
            start = time.perf_counter()
            collective(out)
            out[0, 0].item()
            best, right = min(best, time.perf_counter() - start), right and bool((out == expected).all())
        times, verdicts = zip(*from_all_ranks((best, right)), strict=True)
        if wrong := [rank for rank, verdict in enumerate(verdicts) if not verdict]:
            raise UserError(f"{name} over {label} gave wrong values on rank(s) {wrong}; check those nodes and links")
        rates[name] = passes * own[0].nbytes * (n - 1) / max(times)
    return rates
