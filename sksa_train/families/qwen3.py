"""Qwen3, whose options are `ModelConfig`'s defaults."""

from sksa_train.families.family import StockFamily


class Qwen3(StockFamily):
    model_type, config_class, architecture = "qwen3", "Qwen3Config", "Qwen3ForCausalLM"
    stated = ("attention_bias",)
