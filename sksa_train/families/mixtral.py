"""Mixtral: experts in every layer, whose chosen weights always add up to 1."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values, check_size
from sksa_train.families.keys.experts import read_experts
from sksa_train.families.keys.windows import write_window
from sksa_train.families.naming import STACKED_EXPERTS, Naming
from sksa_train.model.config import ModelConfig


class Mixtral(StockFamily):
    model_type, config_class, architecture = "mixtral", "MixtralConfig", "MixtralForCausalLM"
    fixed: ClassVar[Keys] = {"qk_norm": False}
    namings = (Naming({"mlp": "block_sparse_moe"}, per_expert=("w1", "w3", "w2")), STACKED_EXPERTS)

    def read_options(self, keys: Keys) -> Values:
        check_size("num_local_experts", keys["num_local_experts"])
        as_qwen = {"num_experts": keys["num_local_experts"], "moe_intermediate_size": keys["intermediate_size"]}
        return read_experts({**keys, **as_qwen, "norm_topk_prob": True})

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        moe = config.moe
        sizes = {"num_local_experts": moe.experts, "intermediate_size": moe.intermediate_size}
        return sizes | {"num_experts_per_tok": moe.top_k} | write_window(config)
