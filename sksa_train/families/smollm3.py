"""SmolLM3: Llama's layers, of which every fourth has no RoPE."""

from typing import Any, ClassVar

from sksa_train.errors import UserError
from sksa_train.families.family import StockFamily
from sksa_train.families.keys.checks import Keys, Values
from sksa_train.families.keys.windows import write_layer_types
from sksa_train.model.config import ModelConfig
from sksa_train.model.per_layer import shortest


class SmolLM3(StockFamily):
    model_type, config_class, architecture = "smollm3", "SmolLM3Config", "SmolLM3ForCausalLM"
    stated = ("attention_bias", "mlp_bias")
    fixed: ClassVar[Keys] = {"qk_norm": False}

    def read_options(self, keys: Keys) -> Values:
        rotates, depth = keys["no_rope_layers"], keys["num_hidden_layers"]  # Despite the name, 1 is a layer with RoPE.
        if len(rotates) < depth:
            raise UserError(f"no_rope_layers has {len(rotates)} entries for {depth} layers")
        return {"rope_layers": shortest([int(bool(x)) for x in rotates[:depth]])}

    def write_options(self, config: ModelConfig) -> dict[str, Any]:
        keys = write_layer_types(config) | {"no_rope_layers": list(config.per_layer["rope_layers"])}
        return keys | {"use_sliding_window": keys["sliding_window"] is not None}
