"""The rows of the H100 table. Each is checked against the reference, then timed beside its baseline."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.baselines import DENSE_BACKENDS, dense_attention, flex, padded
from benchmarks.gpu.checks import check_attention, check_kl, check_selection
from benchmarks.gpu.workload import Heads, Scale, Workload
from benchmarks.timing import best_times
from sksa_train.model.visible import dense_visibility, sparse_visibility
from sksa_train.ops.attention.function import attend
from sksa_train.ops.attention.launcher import TritonAttention
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.plan.twin import union_factor
from sksa_train.ops.visibility import Teacher

Result = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Result]]]
_fastest_dense: dict[tuple[object, ...], tuple[str, dict[str, str]]] = {}


def warm_times(work: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    for function in work.values():
        function()
    return best_times(work, repeats)


def compared(ours: float, baseline: str, theirs: float, target: float | None) -> Result:
    return {
        "ms": ours * 1e3,
        "baseline": baseline,
        "baseline_ms": theirs * 1e3,
        "ratio": theirs / ours,
        "target": target,
    }


def _both_ways(attention: Callable[..., Tensor], inputs: tuple[Tensor, ...], grad: Tensor) -> None:
    out = attention(*inputs)
    if out.requires_grad:
        torch.autograd.grad(out, inputs, grad)


def _against_dense(work: Workload, ours: Callable[[], object], backward: bool, target: float | None) -> Result:
    """`ours` has been run before. A dense backend that refuses these inputs is named and left out."""
    inputs = work.inputs if backward else tuple(x.detach() for x in work.inputs)
    runs = {
        name: partial(_both_ways, partial(dense_attention, work, backend), inputs, work.grad)
        for name, backend in DENSE_BACKENDS.items()
    }
    if (case := (work.heads, work.pack, backward)) not in _fastest_dense:
        seconds, refused = {}, {}
        for name, run in runs.items():
            try:
                seconds |= warm_times({name: run}, 1)
            except RuntimeError as error:
                refused[name] = str(error)[:200]
        if not seconds:
            raise RuntimeError(f"no dense backend runs: {refused}")
        _fastest_dense[case] = min(seconds, key=seconds.__getitem__), refused
    best, refused = _fastest_dense[case]
    times = best_times({"ours": ours, "dense": runs[best]}, work.scale.repeats)
    baseline = f"dense {best}" if backward else f"dense {best} forward"
    return compared(times["ours"], baseline, times["dense"], target) | {"refused": refused}


def _union_factors(work: Workload) -> Result:
    """Pairs computed over pairs chosen: by query tiles (forward, dQ), and by key tiles (dK, dV)."""
    if not (selection := work.visibility.selection):
        return {}
    query, key, _ = work.inputs
    planned, size = TritonAttention(work.visibility, query, key), selection.candidates.block_size
    tile = planned.tile_shape(planned.settings["forward"])[0]
    by_keys = planned.key_plan[2][-1] * (planned.settings["dkv"].columns // size) / (selection.routes >= 0).sum()
    return {"union_factor": union_factor(selection, tile, len(key) // size), "key_union_factor": float(by_keys)}


def _attention_against_dense(work: Workload) -> Result:
    error = check_attention(work, work.attend)
    target = 0.7 if work.routes == "random" else 2.0 if work.heads.query == work.heads.kv else 2.5
    ours = partial(_both_ways, work.attend, work.inputs, work.grad)
    return _against_dense(work, ours, True, target) | _union_factors(work) | {"error": error}


def _attention_against_flex(work: Workload) -> Result:
    theirs, n_keys = flex(work)
    backward = work.scale.device.type != "cpu"
    errors = {"error": check_attention(work, work.attend), "baseline_error": check_attention(work, theirs, backward)}
    query, *others = work.inputs
    inputs = (query, *(padded(x.detach(), n_keys).requires_grad_() for x in others))
    runs = {"ours": (work.attend, work.inputs), "flex": (theirs, inputs)}
    times = best_times({name: partial(_both_ways, *x, work.grad) for name, x in runs.items()}, repeats=1)
    target = 2.0 if work.layer == "S-KSA" else 1.5
    return compared(times["ours"], "FlexAttention", times["flex"], target) | _union_factors(work) | errors


def compile_flex(scale: Scale, heads: Heads, layer: str) -> Result:
    work = Workload(scale, heads, layer)
    _both_ways(flex(work)[0], work.inputs, work.grad)
    return {}


def teacher_of(work: Workload, sparse: bool) -> Teacher:
    query, key, value = (x.detach() for x in work.inputs)
    visibility = work.visibility if sparse else dense_visibility(work.view)
    lse = attend(query, key, value, visibility, work.softmax_scale, "triton").lse
    return Teacher(query, key, lse, work.softmax_scale)


def _kl(work: Workload, sparse: bool) -> Result:
    teacher, routes = teacher_of(work, sparse), work.visibility.selection.routes if sparse else None
    error = check_kl(work, teacher, routes)
    ours = partial(indexer_kl, teacher, work.indexer, work.candidates, routes, "triton")
    return _against_dense(work, ours, False, None if sparse else 1 / 1.6) | {"error": error}


def _selection(work: Workload) -> Result:
    def select_and_plan() -> None:
        planned = TritonAttention(sparse_visibility(work.view, work.scale.sksa, work.select()), *work.inputs[:2])
        for _ in planned.query_plans(planned.settings["forward"]):
            pass

    select_and_plan()
    error = check_selection(work, work.select())
    return _against_dense(work, select_and_plan, False, 4.0) | _union_factors(work) | {"error": error}


def _rows(title: str, measure: Callable[[Workload], Result], works: list[Workload]) -> Rows:
    # A fresh workload for each row, so that its tensors go when the row ends.
    return ((f"{title}: {work}", lambda work=work: measure(replace(work))) for work in works)


def _workloads(scale: Scale, *layers: str) -> list[Workload]:
    """The plainest variants come first, in case time runs out."""
    by_shape = [Workload(scale, heads, layer).variants() for layer in layers for heads in scale.heads]
    return [work for variant in zip(*by_shape, strict=True) for work in variant]


def attention_rows(scale: Scale) -> Rows:
    return _rows("Attention against dense", _attention_against_dense, _workloads(scale, "S-KSA"))


def sparse_flex_rows(scale: Scale) -> Rows:
    return _rows("Attention against Flex", _attention_against_flex, _workloads(scale, "S-KSA"))


def windowed_flex_rows(scale: Scale) -> Rows:
    return _rows("Attention against Flex", _attention_against_flex, _workloads(scale, "C-KSA", "KSA"))


def indexer_rows(scale: Scale) -> Rows:
    works = _workloads(scale, "S-KSA")
    realistic = [work for work in works if work.routes == "realistic"]
    yield from _rows("Warm-up KL", partial(_kl, sparse=False), realistic)
    yield from _rows("Selection and plan", _selection, works)
    yield from _rows("Sparse KL", partial(_kl, sparse=True), realistic[: len(scale.heads)])
