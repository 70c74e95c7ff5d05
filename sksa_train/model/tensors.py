"""Parameters by name: their shapes, which part of the model they belong to, and how they start."""

import hashlib
from typing import Literal

import torch
from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM

ParameterGroup = Literal["backbone", "summary", "pooling", "indexer"]


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    """Of the whole model. A tied head is listed once, as the embedding."""
    with torch.device("meta"):
        return {name: parameter.shape for name, parameter in CausalLM(config).named_parameters()}


def parameter_group(name: str) -> ParameterGroup:
    if "indexer." in name:
        return "indexer"
    if "meta_pool_" in name:
        return "pooling"
    return "summary" if "summary_embedding" in name or "_proj_summary." in name else "backbone"


def is_expert(name: str) -> bool:
    return ".experts." in name


def is_norm_or_bias(name: str) -> bool:
    return name.endswith(("norm.weight", "bias"))


def initial_value(name: str, shape: torch.Size, config: ModelConfig, seed: int) -> Tensor:
    """A function of the seed and the name alone, so that every layout starts from the same weights."""
    value, group = torch.empty(shape, dtype=torch.float32, device="cpu"), parameter_group(name)
    if name.endswith("norm.weight"):
        return value.fill_(1)
    if name.endswith("bias") or group == "pooling":  # pooling starts as a mean
        return value.zero_()
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    if group == "backbone" or len(shape) == 1:
        return value.normal_(0, config.initializer_range, generator=generator)
    return torch.nn.init.xavier_uniform_(value, generator=generator)
