"""The rows of the H100 table. Each is checked against the reference, then timed beside its baseline."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.baselines import DENSE_BACKENDS, dense_attention, flex, padded
from benchmarks.gpu.checks import check_attention, check_kl, check_selection, worst_error
from benchmarks.gpu.workload import SHORT_DOCUMENTS, Scale, Workload
from benchmarks.products import key_union_factor
from benchmarks.timing import best_times, kernel_times
from sksa_train.model.attention.indexer_loss import kl_rows
from sksa_train.model.attention.patterns.pattern import dense_visibility
from sksa_train.model.attention.patterns.routed import sparse_visibility
from sksa_train.model.context import ForwardContext, RowSample
from sksa_train.ops.attention.function import attend, attend_causally, log_sum_exp
from sksa_train.ops.attention.launcher import TritonAttention
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.plan.twin import union_factor
from sksa_train.ops.visibility import Indexer, Teacher, Visibility

Result = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Result] | Future[Result]]]  # futures run side by side
_WARM_UP_STRIDE = 16  # what `kl_rows: auto` gives at the published length
FLEX_LAYERS = ("S-KSA", "C-KSA", "KSA")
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
    details = {"refused": refused, "kernel_ms": {name: x * 1e3 for name, x in kernel_times(ours).items()}}
    return compared(times["ours"], baseline, times["dense"], target) | details


def _query_plans(work: Workload, visibility: Visibility) -> tuple[int, Iterator[object]]:
    """The forward's tokens per tile, and its plans, each made as it is asked for."""
    query, key, value = work.inputs
    planned = TritonAttention(visibility, query, key)
    settings = planned.settings("forward", key, value)
    return planned.tile_shape(settings)[0], planned.query_plans(settings)


def _union_factors(work: Workload) -> Result:
    """Pairs computed over pairs chosen: by tiles of queries, and by the deterministic backward's tiles of keys."""
    selection = work.visibility.selection
    if not (selection and selection.candidates.counts.any()):
        return {}
    by_queries = union_factor(selection, _query_plans(work, work.visibility)[0], len(work.indexer.key))
    return {"union_factor": by_queries, "key_union_factor": key_union_factor(selection)}


def _attention_against_dense(work: Workload, deterministic: bool = False) -> Result:
    attention = partial(work.attend, deterministic=deterministic)
    error, target = check_attention(work, attention), None
    if work.pack == SHORT_DOCUMENTS:
        target = 0.9
    elif (work.routes, work.pack, deterministic) == ("drifting", "one document", False):
        target = 4.0 if work.layer == "DSA" else 2.0 if work.heads.query == work.heads.kv else 3.0

    def ours() -> None:
        if work.pack == SHORT_DOCUMENTS:  # where sparsity saves little, selecting must not cost much either
            work.select()
        _both_ways(attention, work.inputs, work.grad)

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


def teacher_of(work: Workload, sparse: bool) -> Teacher:
    query, key, value = (x.detach() for x in work.inputs)
    visibility = work.visibility if sparse else dense_visibility(work.view)
    lse = attend(query, key, value, visibility, work.softmax_scale, "triton").lse
    return Teacher(query, key, lse, work.softmax_scale)


def _kl(work: Workload, sparse: bool) -> Result:
    teacher, routes = teacher_of(work, sparse), work.select() if sparse else None
    error = check_kl(work, teacher, routes)
    ours = partial(indexer_kl, teacher, work.indexer, work.candidates, routes, "triton")
    return _against_dense(work, ours, False, None) | {"error": error}


def _warm_up(work: Workload) -> Result:
    """What a layer does: the vendor's forward, then the KL and its gradients on sampled rows."""
    whole, scale = teacher_of(work, sparse=False), work.softmax_scale
    rows = kl_rows(ForwardContext(work.view, kl_sample=RowSample(_WARM_UP_STRIDE, (0,))))
    at, (index_query, index_key, weight) = rows.on_device, work.indexer

    @torch.no_grad()
    def layer() -> Tensor:
        attend_causally(*work.inputs, scale)
        query, spans = whole.query[at], dense_visibility(work.view).spans[at]
        teacher = whole._replace(query=query, lse=log_sum_exp(query, whole.key, Visibility(spans), scale, "triton"))
        indexer = Indexer(index_query[at], index_key, weight[at])
        return indexer_kl(teacher, indexer, work.candidates.take(*rows), None, "triton").loss

    counts = torch.zeros_like(work.candidates.counts).index_copy_(0, at, work.candidates.counts[at])
    among_all = indexer_kl(whole, work.indexer, work.candidates._replace(counts=counts), None, "triton").loss
    error = max(check_kl(work, whole, None), worst_error(work.scale, {"sampled loss": (layer(), among_all)}))
    return _against_dense(work, layer, False, 1 / 1.25) | {"error": error}


def _selection(work: Workload) -> Result:
    def select_and_plan() -> None:
        for _ in _query_plans(work, sparse_visibility(work.view, work.indexer_config, work.select()))[1]:
            pass

    select_and_plan()
    error = check_selection(work, work.select())
    return _against_dense(work, select_and_plan, False, 4.0) | _union_factors(work) | {"error": error}


def _rows(title: str, measure: Callable[[Workload], Result], works: list[Workload]) -> Rows:
    # A fresh workload for each row, so that its tensors go when the row ends.
    return ((f"{title}: {work}", lambda work=work: measure(replace(work))) for work in works)


def indexed_workloads(scale: Scale, **changes: str) -> list[Workload]:
    """S-KSA at each shape of heads, and DSA at the last."""
    shapes = [*((heads, "S-KSA") for heads in scale.heads), (scale.heads[-1], "DSA")]
    return [Workload(scale, heads, layer, **changes) for heads, layer in shapes]


def attention_rows(scale: Scale) -> Rows:
    """The rows with a target come first, in case time runs out."""
    title, plain = "Attention against dense", indexed_workloads(scale)
    yield from _rows(title, _attention_against_dense, plain + indexed_workloads(scale, pack=SHORT_DOCUMENTS))
    yield from _rows("Deterministic attention", partial(_attention_against_dense, deterministic=True), plain)
    others = indexed_workloads(scale, pack="mixed pack") + indexed_workloads(scale, routes="random")
    yield from _rows(title, _attention_against_dense, others)


def indexer_rows(scale: Scale) -> Rows:
    works = indexed_workloads(scale)
    yield from _rows("A layer's warm-up", _warm_up, works)
    yield from _rows("Selection and plan", _selection, works)
    yield from _rows("Sparse KL", partial(_kl, sparse=True), works)
    yield from _rows("Warm-up KL on all rows", partial(_kl, sparse=False), works)


def flex_rows(scale: Scale) -> Rows:
    works = [Workload(scale, heads, layer) for layer in FLEX_LAYERS for heads in scale.heads]
    return _rows("Attention against Flex", _attention_against_flex, works)
