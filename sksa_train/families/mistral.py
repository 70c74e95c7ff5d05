"""Mistral: Llama's layers without biases, perhaps with a window in all of them. Ministral has it in some."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values, stated_keys
from sksa_train.families.keys.windows import write_layer_types, write_window
from sksa_train.model.config import ModelConfig


class Mistral(StockFamily):
    model_type, config_class, architecture = "mistral", "MistralConfig", "MistralForCausalLM"
    fixed: ClassVar[Keys] = {"qk_norm": False}
    wrappers = ("mistral3",)

    def read(self, file: Keys) -> Values:
        """transformers takes a file that has `layer_types` for a Ministral's, as the published ones need."""
        return Ministral().read(file) if "layer_types" in file else super().read(file)

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return write_window(config)


class Ministral(StockFamily):
    model_type, config_class, architecture = "ministral", "MinistralConfig", "MinistralForCausalLM"
    fixed: ClassVar[Keys] = {"qk_norm": False}

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return stated_keys(write_layer_types(config))  # Its code needs a window even if no layer has one.
