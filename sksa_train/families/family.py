"""The stock architectures, and what transformers makes of their `config.json`.

Its config classes supply the defaults, the older spellings and the checks. The result is in the keys of our own format.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sksa_train.errors import UserError

# They do not shape the model, and transformers would refuse some values or build a table of that size.
_UNREAD = ("model_type", "dtype", "torch_dtype", "num_labels")


@dataclass(frozen=True)
class Family:
    name: str  # as transformers' classes begin
    fixed: Mapping[str, Any]  # what its code does with no key to say so
    renamed: Mapping[str, str] = field(default_factory=dict)  # our key, and its config's


FAMILIES = {
    "qwen3": Family("Qwen3", {"qk_norm": True}),
    "llama": Family("Llama", {"qk_norm": False}),
    "qwen3_moe": Family("Qwen3Moe", {"qk_norm": True}),
    "mixtral": Family(
        "Mixtral",
        {"qk_norm": False, "norm_topk_prob": True},
        {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    ),
}


def stock_config(family: Family, file: Mapping[str, Any]) -> Any:
    """An object of transformers' own class, so no code of the model's runs."""
    import transformers  # a second or two, which runs and our own exports need not spend

    keys = copy.deepcopy({key: value for key, value in file.items() if key not in _UNREAD})
    try:
        config = getattr(transformers, f"{family.name}Config").from_dict(keys)
        config.standardize_rope_params()  # again, as the model does
    except Exception as error:  # its checks share no narrower class
        raise UserError(f"transformers refuses it: {' '.join(str(error).split())}") from None
    return config


def stock_keys(family: Family, file: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the family's class declares, since its code ignores another family's options."""
    config = stock_config(family, file)
    if getattr(config, "is_heterogeneous", False):
        raise UserError("per_layer_config is not supported")
    keys = {item.name: getattr(config, item.name) for item in fields(config)}
    keys["head_dim"] = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys["is_causal"] = getattr(config, "is_causal", True)
    return keys | {ours: keys[theirs] for ours, theirs in family.renamed.items()} | dict(family.fixed)
