"""Phi-3, Phi-3.5 and Phi-4: fused projections, perhaps a window in all layers, partial RoPE and LongRoPE."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys
from sksa_train.families.keys.windows import write_window
from sksa_train.families.naming import Naming
from sksa_train.model.config import ModelConfig


class Phi3(StockFamily):
    model_type, config_class, architecture = "phi3", "Phi3Config", "Phi3ForCausalLM"
    fixed: ClassVar[Keys] = {"qk_norm": False}
    namings = (Naming(fused={"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}),)
    rotates_partly = True
    published_code = ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")

    def write_rope(self, config: ModelConfig) -> dict[str, Any]:
        """Its files have LongRoPE's original length at the top, and in `rope_scaling` only what does not follow."""
        keys, length = super().write_rope(config), config.max_position_embeddings
        if config.rope.type != "longrope":
            return keys | {"original_max_position_embeddings": length}
        scaling = keys["rope_scaling"]
        scaling["type"] = scaling.pop("rope_type")
        keys["original_max_position_embeddings"] = original = scaling.pop("original_max_position_embeddings")
        if scaling["factor"] == length / original:
            del scaling["factor"]
        return keys

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        return write_window(config)
