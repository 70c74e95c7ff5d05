"""Qwen3, whose options are `ModelConfig`'s defaults."""

from typing import Any

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.windows import write_qwen_windows
from sksa_train.model.config import ModelConfig


class Qwen3(StockFamily):
    model_type, config_class, architecture = "qwen3", "Qwen3Config", "Qwen3ForCausalLM"
    stated = ("attention_bias",)

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return write_qwen_windows(config)
