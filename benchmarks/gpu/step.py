"""A whole training step of the 1.9B model against the dense `transformers` model's, both with recompute."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.table import Result, Rows, compared
from benchmarks.gpu.workload import Scale, Workload
from benchmarks.models import PUBLISHED_1_9B, new_dense_model, our_step
from benchmarks.timing import best_times
from sksa_train.model.config import ModelConfig, SummaryConfig
from sksa_train.model.decoder import CausalLM, Head
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.ops.runtime.fusion import expect_rows, set_fusion


def _config(scale: Scale) -> ModelConfig:
    if scale.device.type == "cuda":
        return PUBLISHED_1_9B
    heads, kv_heads, group_size = scale.heads[0]
    return replace(
        PUBLISHED_1_9B,
        vocab_size=64,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=4,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=scale.dim,
        summary=SummaryConfig(window_chunks=scale.window_chunks, group_size=group_size),
        sksa=scale.sksa,
    )


def _dense_step(model: torch.nn.Module, tokens: np.ndarray) -> Callable[[], Tensor]:
    """With our loss: the stock one holds all logits, some 120 GB at 128K tokens."""
    model.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    input_ids = torch.from_numpy(tokens).to(model.device)
    head = Head(model.lm_head.weight, len(model.lm_head.weight), TensorParallel())

    def step() -> Tensor:
        hidden = model.model(input_ids[None], use_cache=False).last_hidden_state[0]
        loss = head(hidden[:-1], input_ids[1:]).weighted / len(tokens)
        loss.backward()
        adam.step()
        adam.zero_grad()
        return loss.detach()

    return step


def _timed(scale: Scale, step: Callable[[], Tensor]) -> tuple[float, float | None]:
    """Seconds, and the peak memory in GiB."""
    on_gpu, losses = scale.device.type == "cuda", []
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = best_times({"step": lambda: losses.append(step())}, repeats=1)["step"]
    if not losses[0].isfinite():
        raise AssertionError(f"the loss is {float(losses[0])}")
    return seconds, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None


def _tokens(scale: Scale) -> np.ndarray:
    return np.random.default_rng(0).integers(_config(scale).vocab_size, size=scale.tokens)


@cache
def _dense_time(scale: Scale) -> tuple[float, float | None]:
    model = new_dense_model(_config(scale), scale.device, scale.dtype if scale.device.type == "cuda" else torch.float32)
    _dense_step(model, _tokens(scale)[: scale.tokens // 8])()  # a full one takes too long to run twice
    return _timed(scale, _dense_step(model, _tokens(scale)))


def _step(scale: Scale, routes: str) -> Result:
    on_gpu = scale.device.type == "cuda"
    set_fusion(on_gpu)
    expect_rows(scale.tokens)
    theirs, their_memory = _dense_time(scale)
    with scale.device:
        model = CausalLM(_config(scale), dtype=scale.dtype if on_gpu else torch.float32)
    for name, parameter in model.named_parameters():  # drawn on the device, which saves a quarter of a minute
        parameter.data.normal_(float(name.endswith("norm.weight")), 0.02)

    # No indexer can be trained in this time, so its outputs are shifted to the generator's. All its work is still done.
    wanted = Workload(scale, scale.heads[0], routes=routes).indexer

    def shifted(_: object, __: object, own: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return type(own)(*(x - x.detach() + y.to(x.dtype) for x, y in zip(own, wanted, strict=True)))

    for index in model.config.indexers:
        model.model.layers[index].self_attn.sksa_indexer.register_forward_hook(shifted)
    step = our_step(model, _tokens(scale), recompute=True)
    step()
    ours, memory = _timed(scale, step)
    target = 3.0 if routes == "drifting" else None
    return compared(ours, "dense transformers", theirs, target) | {"gib": memory, "baseline_gib": their_memory}


def step_rows(scale: Scale) -> Rows:
    return ((f"Whole step: {x} routes, one document", partial(_step, scale, x)) for x in ("drifting", "random"))
