"""Filling the served model from an export's tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from sksa_train.hf.files.block_scales import BlockScales
from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, SUMMARY_EMBEDDING, layer_of
from sksa_train.model.config import ModelConfig
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import declared_roles, named_tensors


def decoded(
    weights: Iterable[tuple[str, Tensor]], scales: BlockScales | None, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Of a weight's numbers and its scales, whichever comes first waits for the other. They lie in one file."""
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        if not scales or not (tensor.dtype == scales.dtype or name.endswith(scales.suffix)):
            yield name, tensor
            continue
        waiting[name], weight = tensor, name.removesuffix(scales.suffix).removesuffix(scales.numbers_suffix)
        numbers, grid = weight + scales.numbers_suffix, weight + scales.suffix
        if numbers in waiting and grid in waiting:
            yield weight, scales.decode_as(waiting.pop(numbers), waiting.pop(grid), dtype)


def _as_in_model(weights: Iterable[tuple[str, Tensor]], config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if (layer_of(name) or 0) >= config.num_hidden_layers:  # a layer of multi-token prediction
            continue
        if name == EMBEDDING and config.has_summaries:
            yield SUMMARY_EMBEDDING, tensor[config.vocab_size]
        if name != HEAD or not config.tie_word_embeddings:
            yield name, tensor[: config.vocab_size] if name in (EMBEDDING, HEAD) else tensor


def load_weights(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]], config: ModelConfig, tp: TensorParallel
) -> set[str]:
    """Returns the parameters' names. vLLM looks for missing ones only in a model that is not quantised."""
    loaders: dict[str, Any] = {f"{name}.": x.load for name, x in model.named_modules() if hasattr(x, "load")}
    roles = declared_roles(model)
    parameters = {name: x for name, x in named_tensors(model) if isinstance(x, nn.Parameter) or name in roles}
    filled = set()
    for name, tensor in _as_in_model(weights, config):
        # vLLM's experts and its recurrent block have names of their own for what they hold.
        if owner := next((x for x in loaders if name.startswith(x)), None):
            filled |= set(map(id, loaders[owner](name.removeprefix(owner), tensor)))
            continue
        if name not in parameters:
            raise ValueError(f"the export has the tensor {name}, which the model of its config.json does not")
        load = getattr(parameters[name], "weight_loader", None)
        if load is None and (split_dim := roles[name].split_dim) is not None:
            tensor = tensor.chunk(tp.size, split_dim)[tp.rank]
        (load or default_weight_loader)(parameters[name], tensor)
        filled.add(id(parameters[name]))
    if missing := [name for name, parameter in parameters.items() if id(parameter) not in filled]:
        raise ValueError(f"the export lacks {len(missing)} of its model's tensors, such as {missing[0]}")
    return set(parameters)
