"""gpt-oss: a sink logit in every head, windows in every other layer, and experts with biases and a clamped gate."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values, check_size, stated_keys
from sksa_train.families.keys.experts import read_experts
from sksa_train.families.keys.windows import write_layer_types
from sksa_train.families.naming import Naming
from sksa_train.model.config import ModelConfig


class GptOss(StockFamily):
    model_type, config_class, architecture = "gpt_oss", "GptOssConfig", "GptOssForCausalLM"
    stated = ("attention_bias",)
    fixed: ClassVar[Keys] = {"qk_norm": False, "sink_logits": True}
    namings = (Naming({"mlp.gate": "mlp.router"}, interleaved=True, transposed=True),)
    has_int8_form = False

    def read_options(self, keys: Keys) -> Values:
        check_size("num_local_experts", keys["num_local_experts"])
        as_qwen = {"num_experts": keys["num_local_experts"], "moe_intermediate_size": keys["intermediate_size"]}
        own = {"bias": True, "swiglu_limit": keys["swiglu_limit"], "swiglu_alpha": keys["swiglu_alpha"]}
        return {"moe": read_experts({**keys, **as_qwen, "norm_topk_prob": True})["moe"] | own}

    def write_rope(self, config: ModelConfig) -> dict[str, Any]:
        """Left out, the scaling would be YaRN."""
        return {"rope_scaling": {"rope_type": "default"}} | super().write_rope(config)

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        moe = config.moe
        keys = {"num_local_experts": moe.experts, "intermediate_size": moe.intermediate_size}
        gate = {"swiglu_limit": moe.swiglu_limit, "swiglu_alpha": moe.swiglu_alpha}
        # Its code needs a window even if no layer has one.
        return keys | stated_keys(gate | write_layer_types(config)) | {"num_experts_per_tok": moe.top_k}
