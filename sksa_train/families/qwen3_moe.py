"""Qwen3-MoE: Qwen3 with experts in some or all layers."""

from typing import Any

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values
from sksa_train.families.keys.experts import read_experts, write_experts
from sksa_train.families.keys.windows import write_qwen_windows
from sksa_train.families.naming import STACKED_EXPERTS, Naming
from sksa_train.model.config import ModelConfig


class Qwen3Moe(StockFamily):
    model_type, config_class, architecture = "qwen3_moe", "Qwen3MoeConfig", "Qwen3MoeForCausalLM"
    stated = ("attention_bias",)
    namings = (Naming(per_expert=("gate_proj", "up_proj", "down_proj")), STACKED_EXPERTS)

    def read_options(self, keys: Keys) -> Values:
        return read_experts(keys)

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return write_experts(config) | write_qwen_windows(config)
