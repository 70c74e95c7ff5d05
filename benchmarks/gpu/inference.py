"""Prefill and decoding of three long sequences at Qwen3-4B's widths, as `convert` shapes it, against `transformers`.

The weights are random, so the indexers' outputs are replaced by the generator's, after they have done their work.
"""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.table import Result, Rows, compared
from benchmarks.gpu.workload import Scale
from benchmarks.models import QWEN3_4B, as_converted, new_dense_model, use_drifting_routes
from benchmarks.timing import best_times
from sksa_train.model.cache import Cache
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM
from sksa_train.ops.runtime.fusion import set_fusion

_SEQUENCES, _STEPS = 3, 8
_LAYERS = 9  # of 36, which are all alike: the whole model's dense prefill would take half a minute
Times = dict[str, float]


def _config(scale: Scale) -> ModelConfig:
    dense = replace(QWEN3_4B, num_hidden_layers=_LAYERS, max_position_embeddings=2 * scale.tokens)
    if scale.device.type != "cuda":
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": scale.dim}
        dense = replace(dense, vocab_size=64, hidden_size=16, intermediate_size=16, num_hidden_layers=2, **heads)
    return as_converted(dense, scale.tokens, scale.dsa.budget)


def _timed(scale: Scale, call: Callable[[Tensor, Any], Any], new_cache: Callable[[], Any]) -> Times:
    """`call` continues a cache and returns the logits. A short prompt comes first, so that nothing compiles later."""
    ids = torch.randint(_config(scale).vocab_size, (_SEQUENCES, scale.tokens), device=scale.device)
    times: Times = {}
    for prompt in (ids[:, : scale.tokens // 8], ids):
        held = new_cache()
        times = best_times({"prefill": partial(call, prompt, held)}, 1)
        times |= best_times({"decoding": partial(call, prompt[:, :1], held)}, _STEPS if prompt.is_cuda else 1)
        if not call(prompt[:, :1], held).isfinite().all():
            raise AssertionError("the logits are not finite")
    return times


@torch.no_grad()
def _dense_times(scale: Scale) -> Times:
    import transformers

    model = new_dense_model(_config(scale), scale.device, scale.dtype).eval()
    return _timed(
        scale, lambda ids, held: model(ids, past_key_values=held, logits_to_keep=1).logits, transformers.DynamicCache
    )


@torch.no_grad()
def _our_times(scale: Scale) -> Times:
    config, length = _config(scale), scale.tokens + 2 * _STEPS
    with scale.device:
        model = CausalLM(config, dtype=scale.dtype)
    for name, parameter in model.named_parameters():
        parameter.normal_(float(name.endswith("norm.weight")), 0.02)
    use_drifting_routes(model.model, length)
    run = partial(model, backend="triton", logits_to_keep=1)
    return _timed(scale, lambda ids, held: run(ids, cache=held).logits, partial(Cache, length))


@cache
def _both(scale: Scale) -> tuple[Times, Times]:
    set_fusion(False)  # as in an export
    dense = _dense_times(scale)
    gc.collect()
    return _our_times(scale), dense


def _row(scale: Scale, work: str) -> Result:
    ours, dense = _both(scale)
    return compared(ours[work], "dense transformers", dense[work], 3.0)


def inference_rows(scale: Scale) -> Rows:
    for work in ("prefill", "decoding"):
        yield f"Three sequences, DSA with shared routes: {work}", partial(_row, scale, work)
