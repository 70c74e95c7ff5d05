"""A `config.json`'s rotary settings, and the length that they give the model."""

import math
import warnings
from dataclasses import fields
from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.keys.checks import Keys, Values, stated_keys, transformers_config
from sksa_train.families.keys.versions import VERSION_KEY
from sksa_train.model.sections import MAX_POSITIONS, RopeConfig

_TYPES = ("default", "dynamic", "linear", "llama3", "yarn", "longrope")
_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings")
_ROPE_OPTIONS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": ("factor", "original_max_position_embeddings", "short_factor", "long_factor", "attention_factor"),
}


def own_rope_parameters(file: Keys) -> dict[str, Any]:
    """Our format states RoPE as Qwen3's does, so a scaling that is added by hand means the same in both."""
    stated = {key: file[key] for key in _KEYS if key in file}
    if stated.keys() == {"rope_theta"}:
        return {"rope_type": "default"} | stated
    return _as_qwen3(stated | {"head_dim": file["head_dim"]}, file["max_position_embeddings"]).rope_parameters


def _as_qwen3(keys: Keys, length: int) -> Any:
    return transformers_config("Qwen3Config", {**keys, "max_position_embeddings": length})


def read_rope(parameters: Keys, length: int, file: Keys, is_stretched: bool = False) -> Values:
    """`parameters` are transformers' reading of `file`. Returns the model's `rope` and its length.

    `is_stretched` says that `length` is already that of the scaled RoPE, as an export's is.
    """
    kind, theta = parameters["rope_type"], parameters["rope_theta"]
    if theta is None:
        raise UserError("rope_theta is null; give it the model's value")
    if (stated := (file.get("rope_parameters") or {}).get("rope_theta", theta)) != theta:
        raise UserError(
            f"rope_scaling makes transformers forget rope_parameters, and use a rope_theta of {theta:g} for {stated}; "
            "put all RoPE settings in rope_parameters"
        )
    if kind not in _TYPES:
        raise UserError(f"rope_type {kind!r} is not supported; use one of {', '.join(_TYPES)}")
    plain = {"theta": theta, "partial_rotary_factor": parameters.get("partial_rotary_factor") or 1.0}
    if kind == "dynamic":
        warnings.warn(f"dynamic RoPE stretches only past {length} tokens, which is the length here", stacklevel=1)
    if kind in ("default", "dynamic"):
        return {"rope": plain, "max_position_embeddings": length}
    rope = {x.name: value for x in fields(RopeConfig) if (value := parameters.get(x.name)) is not None}
    rope |= plain | {"type": kind}
    if kind == "longrope":
        rope.setdefault("factor", max(1, length / rope["original_max_position_embeddings"]))
    if kind == "yarn":
        rope.setdefault("factor", length / rope["original_max_position_embeddings"])
        if parameters.get("mscale") and parameters.get("mscale_all_dim"):
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            _, rope["attention_factor"] = ROPE_INIT_FUNCTIONS[kind](_as_qwen3({"rope_parameters": parameters}, length))
    length = _reach(RopeConfig.from_dict(rope), length, is_stretched or VERSION_KEY in file)
    return {"rope": rope, "max_position_embeddings": length}


def _reach(rope: RopeConfig, length: int, is_stretched: bool) -> int:
    """transformers sets no limit, and whoever adds a scaling by hand leaves `max_position_embeddings` as it was."""
    original = rope.original_max_position_embeddings or 0
    if rope.type == "linear":  # It names no original length.
        original = 0 if is_stretched else length
    if rope.type == "llama3" and length > original:  # Llama 3.2 has a factor of 32, and 16 times the length.
        return length
    return max(length, min(int(original * rope.factor), MAX_POSITIONS))


def yarn_slope(factor: float) -> float:
    """YaRN multiplies queries and keys by 1 + mscale times this."""
    return 0.1 * math.log(max(1, factor))


def write_rope(rope: RopeConfig) -> dict[str, Any]:
    """The keys have transformers 4's form, which 5 reads too."""
    keys: dict[str, Any] = {"rope_theta": rope.theta}
    if rope.partial_rotary_factor != 1:
        keys["partial_rotary_factor"] = rope.partial_rotary_factor
    if rope.type != "default":
        options = stated_keys({key: getattr(rope, key) for key in _ROPE_OPTIONS[rope.type]})
        lists = {key: list(value) for key, value in options.items() if isinstance(value, tuple)}
        keys["rope_scaling"] = {"rope_type": rope.type} | options | lists
    return keys
