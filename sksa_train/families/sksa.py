"""Our own type, for every model that no stock architecture computes.

It has Qwen3's keys and KSA's. Under a stock `model_type`, stock code would load its weights and compute something else.
"""

from dataclasses import asdict, fields
from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.family import COMMON_KEYS, Family
from sksa_train.families.keys.checks import Keys, Values, refuse_others, stated_keys
from sksa_train.families.keys.experts import MOE_KEYS, read_experts, write_experts
from sksa_train.families.keys.rope import own_rope_parameters
from sksa_train.families.keys.sparse import write_sparse_layers
from sksa_train.families.keys.versions import BACKBONE_OPTIONS_VERSION, VERSION_KEY
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import MoeConfig

AUTO_MAP = {"AutoConfig": "configuration_sksa.SksaConfig", "AutoModelForCausalLM": "modeling_sksa.SksaForCausalLM"}
FAMILY_KEY, OPTIONS_KEY = "backbone_model_type", "backbone_options"
_STATED = ("qk_norm", "attention_bias", "mlp_bias")
_HAVE_KEYS = (
    *COMMON_KEYS,
    *_STATED,
    "hidden_act",
    "family",
    "layers",
    "indexer_layers",
    "sparse",
    "rope",
    "summary",
    "sksa",
    "dsa",
    "moe",
)
# Every other option of `ModelConfig`, with its default. So a new option needs no change here.
_OPTIONS = {item.name: item.default for item in fields(ModelConfig) if item.name not in _HAVE_KEYS}
_MOE_OPTIONS = {item.name: item.default for item in fields(MoeConfig) if item.name not in (*MOE_KEYS, "layers")}


def backbone_options(config: ModelConfig) -> dict[str, Any]:
    """The options that Qwen3 and KSA have no key for, where they are not at their defaults."""
    values = asdict(config)
    options = {name: value for name, value in values.items() if value != _OPTIONS.get(name, value)}
    moe = {name: value for name, value in values["moe"].items() if value != _MOE_OPTIONS.get(name, value)}
    return options | ({"moe": moe} if moe and config.expert_layers else {})


class Sksa(Family):
    model_type, architecture = "sksa", "SksaForCausalLM"
    stated = _STATED

    def read(self, file: Keys) -> Values:
        keys = stated_keys(file)
        keys["rope_parameters"], options = own_rope_parameters(keys), keys.get(OPTIONS_KEY, {})
        refuse_others(keys, {"sliding_window": None, "layer_types": None})  # Windows are among the options.
        if unknown := (options.keys() - {*_OPTIONS, "moe"}) | (options.get("moe", {}).keys() - _MOE_OPTIONS.keys()):
            raise UserError(f"{OPTIONS_KEY} has {min(unknown)!r}; upgrade sksa-train to read this export")
        moe = read_experts(keys).get("moe", {}) | options.get("moe", {})
        return self.read_common(keys, file) | options | {"moe": moe, "family": keys.get(FAMILY_KEY)}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        file = super().write(config) | (write_experts(config) if config.expert_layers else {})
        options, rope = backbone_options(config), config.rope
        if options or config.hidden_act != "silu" or rope.type == "longrope" or rope.partial_rotary_factor != 1:
            file |= {OPTIONS_KEY: options, VERSION_KEY: BACKBONE_OPTIONS_VERSION}
        return file | write_sparse_layers(config) | stated_keys({"auto_map": AUTO_MAP, FAMILY_KEY: config.family})
