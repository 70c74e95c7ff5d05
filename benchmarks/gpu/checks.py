"""Full-size results against the tests' fp64 reference, on a sample of rows. Each returns its largest error."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.gpu.workload import Scale, Workload
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.self_check import TOLERANCE, relative_error
from sksa_train.ops.visibility import Candidates, Teacher
from tests.ops import reference

_SAMPLE = 32


def _sampled_rows(work: Workload) -> Tensor:
    return torch.linspace(0, work.scale.tokens - 1, _SAMPLE).long().to(work.scale.device)


def _exact(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().double().requires_grad_() for x in tensors]


def worst_error(scale: Scale, pairs: dict[str, tuple[Tensor, Tensor]]) -> float:
    errors = {name: relative_error(*pair) for name, pair in pairs.items()}
    if not all(error <= TOLERANCE[scale.dtype] for error in errors.values()):
        raise AssertionError(f"wrong results; errors as a share of the reference's norm: {errors}")
    return max(errors.values())


def _among(candidates: Candidates, routes: Tensor | None, n_blocks: int) -> Tensor:
    """[rows, blocks]: the rows' routes, or else their candidates."""
    own = torch.arange(n_blocks, device=candidates.origin.device) - candidates.origin[:, None]
    eligible = (own >= 0) & (own < candidates.counts[:, None])
    return eligible if routes is None else eligible & torch.stack(list(map(torch.isin, own, routes)))


def check_attention(work: Workload, attention: Callable[..., Tensor], backward: bool = True) -> float:
    """Only the sampled rows get a gradient, so the reference needs no others for dK and dV."""
    rows, (query, key, value), (spans, span_bias, selection, _) = _sampled_rows(work), work.inputs, work.visibility
    keys = torch.arange(len(key), device=key.device)
    inside = (keys >= spans[rows][..., :1]) & (keys < spans[rows][..., 1:])
    mask, bias = inside.any(1), 0 if span_bias is None else (inside * span_bias[:, None]).sum(1)
    if selection:
        size = selection.candidates.block_size
        chosen = _among(selection.candidates.take(rows), selection.routes[rows], len(key) // size)
        mask |= chosen.repeat_interleave(size, 1)
    exact = _exact(query[rows], key, value)
    out, expected = attention(query, key, value), reference.attention(*exact, mask, work.softmax_scale, bias)
    weight = mask.sum(1).sqrt()[:, None, None]  # or the rows that see few keys would drown the others
    pairs = {"out": (out[rows] * weight, expected * weight)}
    if backward:
        grad = (work.grad[rows] * weight).to(out.dtype)
        dq, dk, dv = torch.autograd.grad(out, work.inputs, torch.zeros_like(out).index_copy_(0, rows, grad))
        wanted = torch.autograd.grad(expected, exact, grad.double())
        pairs |= {"dQ": (dq[rows], wanted[0]), "dK": (dk, wanted[1]), "dV": (dv, wanted[2])}
    return worst_error(work.scale, pairs)


def check_selection(work: Workload, routes: Tensor) -> float:
    """Scores that differ by a rounding may swap, so compare the chosen scores and not the ids."""
    rows, own, (query, key, weight) = _sampled_rows(work), work.indexer_config, work.indexer
    scores = reference.index_scores(query[rows].double(), key.double(), weight[rows].double())
    origins, counts = (x.tolist() for x in work.candidates.take(rows)[:2])
    worst = 0.0
    for row, chosen, origin, count in zip(scores.cpu(), routes[rows].tolist(), origins, counts, strict=True):
        row, n = row[origin : origin + count], min(count, own.top_k)
        best = reference.top_ids(row.tolist(), own.top_k, own.sink_blocks)
        if chosen != [*sorted(set(chosen[:n]) - {-1}), *best[n:]]:
            raise AssertionError(f"a row of {count} candidates is not {n} ascending ids and then -1: {chosen}")
        worst = max(worst, relative_error(row[chosen[:n]].sort().values, row[best[:n]].sort().values))
    if not worst <= TOLERANCE[torch.float32]:
        raise AssertionError(f"wrong routes: their scores are off by {worst:.2g} of the best ones' norm")
    return worst


def check_kl(work: Workload, teacher: Teacher, routes: Tensor | None) -> float:
    """The query's and weight's gradients from a full run; the loss and the key's from the sampled rows alone."""
    rows, indexer, candidates = _sampled_rows(work), work.indexer, work.candidates
    counts = torch.zeros_like(candidates.counts).index_copy_(0, rows, candidates.counts[rows])
    _, (d_query, _, d_weight) = indexer_kl(teacher, indexer, candidates, routes, "triton")
    loss, (_, d_key, _) = indexer_kl(teacher, indexer, candidates._replace(counts=counts), routes, "triton")

    query, key = teacher.query[rows].detach().double().unflatten(1, (work.heads.kv, -1)), teacher.key.detach().double()
    logits = torch.einsum("thgd,shd->thgs", query, key).flatten(1, 2) * teacher.scale
    target = (logits - teacher.lse[rows][..., None]).exp().sum(1).unflatten(1, (-1, candidates.block_size)).amax(2)
    mask = _among(candidates.take(rows), None if routes is None else routes[rows], len(indexer.key))
    exact = _exact(indexer.query[rows], indexer.key, indexer.weight[rows])
    expected = reference.row_kl(target, reference.index_scores(*exact), mask).sum()
    found = {"loss": loss, "dQ": d_query[rows], "dK": d_key, "dW": d_weight[rows]}
    wanted = (expected, *torch.autograd.grad(expected, exact))
    return worst_error(work.scale, {name: (x, y) for (name, x), y in zip(found.items(), wanted, strict=True)})
