"""One training step of our model, and of the dense `transformers` model of the same widths.

The GPU check uses this, so it imports nothing that needs the trainer's packages.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sksa_train.convert.derive import indexer_layers, indexer_settings
from sksa_train.model.config import DsaConfig, ModelConfig, RopeConfig, SksaConfig, SummaryConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.decoder import CausalLM, Decoder
from sksa_train.model.layers.int8 import Int8Factory
from sksa_train.model.sequence.view import View
from sksa_train.model.tensors import initial_value, tensor_specs
from sksa_train.ops.int8.function import quantize_rows
from sksa_train.ops.lm_loss import IGNORE
from sksa_train.ops.runtime.probes import drifting_indexer
from sksa_train.ops.visibility import Indexer

# SmolLM2-135M's widths, 8 layers deep.
SMALL = ModelConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=8,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
    max_position_embeddings=131072,
    qk_norm=False,
    tie_word_embeddings=True,
    rms_norm_eps=1e-5,
    rope=RopeConfig(theta=1e5),
    layers="[cksa]*3+[sksa]",
    summary=SummaryConfig(window_chunks=32, group_size=32),
    sksa=SksaConfig(budget=256, local_window=256, head_dim=64, query_rank=128, rope_dim=32),
)
PUBLISHED_1_9B = ModelConfig(
    vocab_size=151936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=128,
    max_position_embeddings=131072,
    layers="[cksa]*3+[sksa]",
    summary=SummaryConfig(window_chunks=128, group_size=128),
)
QWEN3_4B = ModelConfig(
    vocab_size=151936,
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    tie_word_embeddings=True,
)
_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "max_position_embeddings", "tie_word_embeddings", "rms_norm_eps"),
)


def new_model(config: ModelConfig, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> CausalLM:
    with torch.device(device):
        model = CausalLM(config, dtype=dtype)
    for name, spec in tensor_specs(config).items():
        model.get_parameter(name).data.copy_(initial_value(name, spec, config, seed=0))
    return model


def in_int8(model: CausalLM) -> CausalLM:
    """Rounded as it is, without smoothing."""
    weights = dict(model.named_parameters())
    with model.lm_head.weight.device:
        rounded = CausalLM(model.config, Int8Factory(), model.lm_head.weight.dtype)
    for name, parameter in rounded.named_parameters():
        if parameter.dtype == torch.int8:
            weights[name], weights[f"{name}_scale"] = quantize_rows(weights[name])
        parameter.data.copy_(weights[name])
    return rounded


def new_dense_model(
    config: ModelConfig, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> torch.nn.Module:
    import transformers  # it takes seconds, and most users of this file do without it

    shared = {name: getattr(config, name) for name in _SHARED_KEYS}
    rope = {"rope_type": "default", "rope_theta": config.rope.theta}
    settings = transformers.AutoConfig.for_model("qwen3" if config.qk_norm else "llama", rope_parameters=rope, **shared)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype, attn_implementation="sdpa")


def our_step(
    model: CausalLM, tokens: np.ndarray, recompute: bool, warm_up: bool = False, lr: float = 1e-5
) -> Callable[[], torch.Tensor]:
    """Forward, backward and AdamW on one document: a sparse step, or the indexers' warm-up on all rows."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer." in name or not warm_up)
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, fused=True)
    decoder, labels = model.model, np.r_[tokens[1:], IGNORE]

    def step() -> torch.Tensor:
        view = View([len(tokens)], model.config.chunk_size, model.lm_head.weight.device)
        context = ForwardContext(view, sparse=not warm_up, recompute=recompute, kl=True)
        hidden, sums = decoder(view.pick(tokens, 0), context, decoder.new_states())
        total = torch.stack([x["kl"] for x in sums if x]).mean()
        if not warm_up:
            total = total + model.lm_head(hidden, view.pick(labels, IGNORE)).weighted
        (loss := total / len(tokens)).backward()
        adam.step()
        adam.zero_grad()
        return loss.detach()

    return step


def dense_step(model: torch.nn.Module, tokens: np.ndarray, recompute: bool) -> Callable[[], torch.Tensor]:
    """The same for one document, as `transformers` computes it."""
    if recompute:
        model.gradient_checkpointing_enable()
    adam = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    input_ids = torch.from_numpy(tokens)[None].to(model.device)

    def step() -> torch.Tensor:
        loss = model(input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        adam.step()
        adam.zero_grad()
        return loss.detach()

    return step


def as_converted(dense: ModelConfig, length: int, budget: int) -> ModelConfig:
    """With the indexers that `convert` would give it."""
    dsa = DsaConfig(budget=budget, **indexer_settings(dense, "dsa", length))
    return replace(dense, layers="dsa", indexer_layers=tuple(indexer_layers(dense)), dsa=dsa)


def use_drifting_routes(decoder: Decoder, length: int) -> None:
    """Random indexers choose unlike trained ones. So after their work, the generator's outputs are used."""
    config, like = decoder.config, decoder.norm.weight
    wanted = drifting_indexer(length, length, config.dsa.heads, config.dsa.head_dim, like.device, like.dtype)

    def replaced(_: object, inputs: tuple[Any, ...], own: Indexer) -> Indexer:
        view = inputs[1].view
        rows = view.tensor(view.position, torch.int64)
        return Indexer(*(y[rows[: len(x)]] for x, y in zip(own, wanted, strict=True)))

    for index in config.indexers:
        decoder.layers[index].self_attn.indexer.register_forward_hook(replaced)
