"""Gemma 3: sliding layers with a RoPE of their own, norms around both blocks that multiply by 1 + w, and its scales."""

from typing import Any, ClassVar

from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values, check_size, refuse_others, stated_keys
from sksa_train.families.keys.rope import read_rope, write_rope
from sksa_train.families.keys.windows import FULL, SLIDING, write_layer_types
from sksa_train.families.naming import Naming
from sksa_train.model.config import ModelConfig

# Gemma's `post_attention_layernorm` is on attention's output, and everyone else's is on the MLP's input.
_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_ABSENT = ("attn_logit_softcapping", "final_logit_softcapping")


class Gemma3(StockFamily):
    model_type, config_class, architecture = "gemma3_text", "Gemma3TextConfig", "Gemma3ForCausalLM"
    stated = ("attention_bias",)
    fixed: ClassVar[Keys] = {"zero_centered_norms": True, "output_norms": True, "scale_embeddings": True}
    activation_key = "hidden_activation"
    namings = (Naming(renamed=_NORMS),)
    wrappers = ("gemma3",)

    def read_rope(self, keys: Keys, file: Keys) -> Values:
        """Its published files scale RoPE linearly, and state the length after that."""
        by_kind, length = keys["rope_parameters"], keys["max_position_embeddings"]
        full, sliding = (read_rope(by_kind[kind], length, file, is_stretched=True) for kind in (FULL, SLIDING))
        return full | {"sliding_rope": sliding["rope"]}

    def write_rope(self, config: ModelConfig) -> dict[str, Any]:
        full, sliding = write_rope(config.rope), write_rope(config.sliding_rope or config.rope)
        if "rope_scaling" not in sliding:
            return full | {"rope_local_base_freq": sliding["rope_theta"]}
        # Only transformers 5's form can scale the sliding layers' RoPE.
        flat = (
            x.get("rope_scaling", {"rope_type": "default"}) | {"rope_theta": x["rope_theta"]} for x in (full, sliding)
        )
        return {"rope_parameters": dict(zip((FULL, SLIDING), flat, strict=True))}

    def read_options(self, keys: Keys) -> Values:
        refuse_others(stated_keys(keys), dict.fromkeys(_ABSENT) | {"use_bidirectional_attention": False})
        check_size("query_pre_attn_scalar", keys["query_pre_attn_scalar"])
        return {"softmax_scale": keys["query_pre_attn_scalar"] ** -0.5}

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        keys = stated_keys(write_layer_types(config))  # Its code needs a window even if no layer has one.
        period = [*keys["layer_types"], FULL].index(FULL) + 1  # Older readers know only this.
        return keys | {"sliding_window_pattern": period, "query_pre_attn_scalar": round(config.attention_scale**-2)}
