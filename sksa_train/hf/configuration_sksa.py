"""An export's `config.json` as a `transformers` config."""

from typing import Any

from transformers import PreTrainedConfig

from sksa_train.hf.config_keys import MODEL_TYPE
from sksa_train.hf.read_config import read_config
from sksa_train.model.config import ModelConfig


class SksaConfig(PreTrainedConfig):
    """`vocab_size` counts the logits, as `generate` expects. In the file it also counts the summary's row."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ("cache", "past_key_values")

    def __init__(self, **keys: Any) -> None:
        scaling = keys.pop("rope_scaling", None)
        stated = keys.pop("rope_parameters", None) or {"rope_type": "default"}
        if "rope_theta" in keys:
            stated = stated | {"rope_theta": keys.pop("rope_theta")}
        super().__init__(**keys)
        self.use_cache = keys.get("use_cache", True)
        scaling = {"rope_type" if key == "type" else key: value for key, value in (scaling or {}).items()}
        self.rope_parameters = stated | scaling
        self._trained_theta = self.rope_parameters.get("rope_theta")  # overriding the scaling must not drop it
        self.vocab_size = keys.get("truncate_predict_nums", keys.get("vocab_size"))

    def to_dict(self) -> dict[str, Any]:
        keys = super().to_dict()
        rope = dict(keys.pop("rope_parameters"))
        trained_theta = keys.pop("_trained_theta")
        keys.setdefault("rope_theta", rope.pop("rope_theta", None) or trained_theta)
        if rope != {"rope_type": "default"}:
            keys["rope_scaling"] = rope
        if keys.get("use_summary_attention"):
            keys["vocab_size"] += 1
        return keys

    def model_config(self) -> ModelConfig:
        return read_config(self.to_dict())
