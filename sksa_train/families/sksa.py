"""Our own type, for every model that no stock architecture computes.

It has Qwen3's keys and KSA's. Under a stock `model_type`, stock code would load its weights and compute something else.
"""

from typing import Any

from sksa_train.families.family import Family
from sksa_train.families.keys.checks import Keys, Values, stated_keys
from sksa_train.families.keys.experts import read_experts, write_experts
from sksa_train.families.keys.rope import own_rope_parameters
from sksa_train.families.keys.sparse import write_sparse_layers
from sksa_train.model.config import ModelConfig

AUTO_MAP = {"AutoConfig": "configuration_sksa.SksaConfig", "AutoModelForCausalLM": "modeling_sksa.SksaForCausalLM"}
FAMILY_KEY = "backbone_model_type"


class Sksa(Family):
    model_type, architecture = "sksa", "SksaForCausalLM"
    stated = ("qk_norm", "attention_bias", "mlp_bias")

    def read(self, file: Keys) -> Values:
        keys = stated_keys(file)
        keys["rope_parameters"] = own_rope_parameters(keys)
        return self.read_common(keys, file) | read_experts(keys) | {"family": keys.get(FAMILY_KEY)}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        file = super().write(config) | (write_experts(config) if config.expert_layers else {})
        return file | write_sparse_layers(config) | stated_keys({"auto_map": AUTO_MAP, FAMILY_KEY: config.family})
