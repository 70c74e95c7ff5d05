"""Running a model with only one layer's weights in memory at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sksa_train.checkpoint.pieces import Piece
from sksa_train.hf.sources import Source, empty_model
from sksa_train.model.decoder import CausalLM

Weights = dict[str, Tensor]
Experts = dict[int, Tensor]  # per MoE layer, [rows, top_k]


def fastest_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _cast(name: str, weight: Tensor, device: torch.device, compute: torch.dtype) -> Tensor:
    is_int8 = not weight.is_floating_point() or name.endswith("_scale")
    # A copy is aligned, and a product's last bit can depend on that. int8 rounding would amplify it.
    return weight.to(device, weight.dtype if is_int8 else compute, copy=True)


def load_layers_on_demand(
    model: Any, read: Callable[[str, Weights], Weights], device: torch.device, compute: torch.dtype
) -> None:
    """`read` gets a module's name and its resting weights, and returns those to run it with."""
    names = {module: name for name, module in model.named_modules()}
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        resting = module.state_dict()

        def load(module: nn.Module, _: Any, resting: Weights = resting) -> None:
            weights = {key: _cast(key, x, device, compute) for key, x in read(names[module], resting).items()}
            module.load_state_dict(weights, assign=True)

        def unload(module: nn.Module, *_: Any, resting: Weights = resting) -> None:
            module.load_state_dict(resting, assign=True)

        module.register_forward_pre_hook(load)
        module.register_forward_hook(unload)


def model_on_demand(
    source: Source, dtype: torch.dtype, device: torch.device, compute: torch.dtype = torch.float32
) -> CausalLM:
    """It has the weights as `dtype` holds them."""
    model, stored = (empty_model(source.config, source.int8, x) for x in (compute, dtype))

    def read(module: str, like: Weights) -> Weights:
        if module == "lm_head" and source.config.tie_word_embeddings:
            module = "model.embed_tokens"
        weights = {key: torch.empty_like(stored.get_parameter(f"{module}.{key}"), device="cpu") for key in like}
        source.fill(Piece.whole(f"{module}.{key}", x) for key, x in weights.items())
        return weights

    if source.config.has_summaries:
        (row,) = read("model", {"summary_embedding": model.model.summary_embedding}).values()
        model.model.summary_embedding = nn.Parameter(row.to(device, compute))
    load_layers_on_demand(model, read, device, compute)
    return model


def watch_experts(model: Any) -> Experts:
    """Filled by the next forward."""
    experts: Experts = {}
    for index in model.model.config.expert_layers:
        model.model.layers[index].register_forward_hook(
            lambda layer, inputs, out, index=index: experts.update({index: inputs[2].experts})
        )
    return experts
