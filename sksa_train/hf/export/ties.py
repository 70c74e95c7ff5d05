"""Making transformers' model choose as ours did, among experts or keys that score the same up to rounding.

A deep model makes thousands of choices, and one that rounding turns would fail a true export. A choice that is no
tie stays transformers' own.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TIE = 1e-4  # of the largest score


def break_ties_like(model: Any, experts: Mapping[int, Tensor], routes: Mapping[int, Tensor]) -> None:
    """Per layer, `experts` are [rows, top_k], and `routes` are [1, rows, K] with -1 for none."""
    for index, layer in enumerate(model.model.layers):
        if index in experts and (router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None)):
            if hasattr(router, "e_score_correction_bias"):
                router.forward = partial(_with_raised_bias, router, router.forward, experts[index].long())
            else:
                router.register_forward_hook(partial(_swap_tied, experts[index].long()))
        if index in routes and (indexer := getattr(layer.self_attn, "indexer", None)):
            indexer.forward = partial(_Preferring(routes[index].long()).run, indexer.forward)


def _swap_tied(wanted: Tensor, router: Any, inputs: Any, out: tuple[Tensor, Tensor, Tensor]) -> Any:
    logits, weights, chosen = out
    if wanted.shape != chosen.shape:
        return out
    scores, order = logits.gather(1, wanted).sort(descending=True)
    tied = (logits.gather(1, chosen) - scores).abs().amax(1, keepdim=True) <= _TIE * logits.abs().max()
    return logits, weights, torch.where(tied, wanted.gather(1, order), chosen)


def _with_raised_bias(router: Any, forward: Callable[..., Any], wanted: Tensor, hidden: Tensor) -> Any:
    """A bias for each row settles the ties between groups too. Sigmoids are at most 1."""
    bias, n_rows = router.e_score_correction_bias, hidden.shape[:-1].numel()
    router.e_score_correction_bias = bias + bias.new_zeros(n_rows, len(bias)).scatter_(1, wanted[:n_rows], _TIE)
    try:
        return forward(hidden)
    finally:
        router.e_score_correction_bias = bias


class _Preferring(TorchFunctionMode):
    """An indexer's scores are only to be had where it takes their top-k."""

    def __init__(self, wanted: Tensor) -> None:
        super().__init__()
        self.wanted = wanted

    def run(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with self:
            return forward(*args, **options)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk):
            scores, wanted = args[0], self.wanted[:, : args[0].shape[1]]
            largest = scores.nan_to_num(0, 0, 0).abs().amax().clamp(min=torch.finfo(scores.dtype).tiny / _TIE)
            args = (scores.scatter_add(2, wanted.clamp(min=0), (wanted >= 0) * (_TIE * largest)), *args[1:])
        return function(*args, **kwargs or {})
