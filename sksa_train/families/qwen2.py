"""Qwen2 and Qwen2.5: biases on queries, keys and values, and no norms on them."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys
from sksa_train.families.keys.windows import write_qwen_windows
from sksa_train.model.config import ModelConfig


class Qwen2(StockFamily):
    model_type, config_class, architecture = "qwen2", "Qwen2Config", "Qwen2ForCausalLM"
    fixed: ClassVar[Keys] = {"qk_norm": False, "attention_bias": True, "attention_output_bias": False}

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return write_qwen_windows(config)
