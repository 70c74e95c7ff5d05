"""Llama 2 and 3, and the many models that have their architecture, such as SmolLM2."""

from typing import ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys


class Llama(StockFamily):
    model_type, config_class, architecture = "llama", "LlamaConfig", "LlamaForCausalLM"
    stated = ("attention_bias", "mlp_bias")
    fixed: ClassVar[Keys] = {"qk_norm": False}
    wrappers = ("llava",)
