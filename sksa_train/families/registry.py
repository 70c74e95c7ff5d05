"""A `config.json` as a `ModelConfig`: a stock family's, KSA's format, and our exports.

What the model cannot compute is refused by name.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.family import FAMILIES, stock_keys
from sksa_train.families.keys.rope import own_rope_parameters, read_rope
from sksa_train.families.keys.sparse import (
    BACKBONE_KEYS,
    DSA_KEYS,
    FIXED_SUMMARY_KEYS,
    FORMAT_VERSION,
    KSA_TYPE,
    MODEL_TYPE,
    MOE_KEYS,
    SKSA_KEYS,
    VERSION_KEY,
    WINDOWED_KEY,
)
from sksa_train.hf.files.int8_config import is_int8
from sksa_train.model.config import MAX_EXPERTS, ConfigError, ModelConfig
from sksa_train.model.per_layer import MAX_LAYERS, expand

_SIZES = [item.name for item in fields(ModelConfig) if item.type is int and item.default is MISSING]
_NO_SUMMARY_NORMS = {"summary_independent_qk_norm": False, "summary_independent_attention_layernorm": False}
# What KSA's runtime assumes.
_SKSA_DEFAULTS = {
    "block_size": 8,
    "sink_tokens": 8,
    "key_source": "input_summary",
    "qk_source": "backbone",
    "v_source": "backbone",
    "include_summary": True,
    "teacher_pooling": "max",
}


def read_config(file: Mapping[str, Any]) -> ModelConfig:
    model_type, known = file.get("model_type"), (*FAMILIES, MODEL_TYPE, KSA_TYPE)
    if model_type not in known:
        raise UserError(f"model_type {model_type!r} is not supported; use one of {', '.join(known)}")
    if type(version := file.get(VERSION_KEY, 0)) is not int:
        raise UserError(f"{VERSION_KEY} is {version!r}; it must be a whole number, without quotes")
    if version > FORMAT_VERSION:
        raise UserError(f"{VERSION_KEY} is {version}; upgrade sksa-train to read this export")
    is_int8(file)
    stated = {key: value for key, value in file.items() if value is not None}
    try:
        _check_sizes(stated)
        if model_type == MODEL_TYPE:
            backbone = stated | {"rope_parameters": own_rope_parameters(stated)}
        else:
            backbone = stock_keys(FAMILIES["qwen3" if model_type == KSA_TYPE else model_type], file)
        values = _read_backbone(backbone, file)
        given = stated | {key: backbone[key] for key in _SIZES}
        if given.get("use_summary_attention"):
            values |= _read_summary_layers(given)
        if given.get("sksa_enabled"):
            _refuse_others(given, {"sksa_routing_mode": "summary_indexer"})
            values["sksa"] = _read_indexer(_SKSA_DEFAULTS, SKSA_KEYS, given)
            if not given.get("sksa_indexer_force_sink", True):
                values["sksa"]["sink_tokens"] = 0
            _mark_indexed(values["layers"], "sksa", "sksa_sparse_full_layers", given)
        if given.get("dsa_layers"):
            values["dsa"] = _read_indexer({}, DSA_KEYS, given)
            _mark_indexed(values["layers"], "dsa", "dsa_layers", given)
        if len(set(values["layers"])) == 1:
            values["layers"] = values["layers"][0]
        return ModelConfig.from_dict(values | {"sparse": given.get("sksa_apply_sparse_attention", True)})
    except KeyError as error:
        raise UserError(f"the key {error} is missing") from None
    except ConfigError as error:
        raise UserError(str(error)) from None
    except (TypeError, AttributeError, ArithmeticError) as error:
        raise UserError(f"a value has the wrong type or size ({error})") from None


def _check_sizes(stated: Mapping[str, Any]) -> None:
    """Before anything divides by them or allocates."""
    for key in _SIZES:
        _check_size(key, stated.get(key, 1))
    if stated.get("num_hidden_layers", 1) > MAX_LAYERS:
        raise UserError(f"num_hidden_layers is {stated['num_hidden_layers']}; at most {MAX_LAYERS} are supported")


def _check_size(key: str, size: Any) -> None:
    if type(size) is not int or size < 1:
        raise UserError(f"{key} is {size!r}; it must be a positive integer")


def _refuse_others(given: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    for key, value in supported.items():
        if given.get(key, value) != value:
            raise UserError(f"{key} is {given[key]!r}; only {value!r} is supported")


def _read_backbone(keys: Mapping[str, Any], file: Mapping[str, Any]) -> dict[str, Any]:
    """Dropout and router jitter are passed over, since they do not change the logits."""
    _refuse_others(keys, {"is_causal": True})
    if keys.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"hidden_act is {keys['hidden_act']!r}; only 'silu' is supported")
    values = {key: keys[key] for key in BACKBONE_KEYS if key in keys or key in _SIZES}
    rope, length = read_rope(keys["rope_parameters"], keys["max_position_embeddings"], file)
    _refuse_windows(keys, length)
    values |= {"rope": rope, "max_position_embeddings": length, "layers": ["dense"] * keys["num_hidden_layers"]}
    return values | _read_experts(keys)


def _refuse_windows(keys: Mapping[str, Any], length: int) -> None:
    """Unless a window spans the whole length, and so hides nothing."""
    window = keys.get("sliding_window")
    kinds = set(keys.get("layer_types") or ["sliding_attention" if window else "full_attention"]) - {"full_attention"}
    if kinds == {"sliding_attention"} and window:
        if window < length:
            raise UserError(
                f"sliding_window is {window}, less than the model's length of {length}; that is not supported"
            )
    elif kinds:
        raise UserError(f"layer_types holds {min(kinds)!r}, which is not supported")


def _read_experts(keys: Mapping[str, Any]) -> dict[str, Any]:
    experts = keys.get("num_experts", 0)
    if type(experts) is not int or not 0 <= experts <= MAX_EXPERTS:
        raise UserError(f"num_experts (or num_local_experts) is {experts!r}; at most {MAX_EXPERTS} are supported")
    if not experts:
        return {}
    given = {"decoder_sparse_step": 1, "mlp_only_layers": [], **keys}
    for key in ("num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step"):
        _check_size(key, given[key])
    if given["num_experts_per_tok"] > experts:
        raise UserError(f"num_experts_per_tok is {given['num_experts_per_tok']}, but there are {experts} experts")
    if type(given["norm_topk_prob"]) is not bool:
        raise UserError(f"norm_topk_prob is {given['norm_topk_prob']!r}; it must be true or false")
    step, dense = given["decoder_sparse_step"], set(given["mlp_only_layers"])
    layers = [int(index not in dense and (index + 1) % step == 0) for index in range(given["num_hidden_layers"])]
    moe = {field: given[key] for field, key in MOE_KEYS.items()} | {"layers": 1 if all(layers) else layers}
    return {"moe": moe} if any(layers) else {}


def _pattern(given: Mapping[str, Any], key: str, default: int) -> tuple[Any, ...]:
    try:
        return expand(given.get(key, default), given["num_hidden_layers"])
    except ValueError as error:
        raise UserError(f"{key} {error}") from None


def _read_summary_layers(given: Mapping[str, Any]) -> dict[str, Any]:
    vocab_size, chunk = given["vocab_size"] - 1, given["summary_chunk_size"]
    _refuse_others(given, FIXED_SUMMARY_KEYS | {"summary_token_begin": vocab_size, "truncate_predict_nums": vocab_size})
    _refuse_others(given, _NO_SUMMARY_NORMS)
    if set(_pattern(given, "summary_layer_freq", 1)) != {1}:
        raise UserError("summary_layer_freq has bypass layers, which are not supported")
    pooling = given.get("summary_meta_pool_mode", "none")
    correction = given.get("summary_meta_pool_mass_correction", "none")
    if pooling not in ("none", "mean", "scalar", "dimension_wise"):
        raise UserError(f"summary_meta_pool_mode {pooling!r} is not supported")
    if correction not in ("none", "log_group_size"):
        raise UserError(f"summary_meta_pool_mass_correction {correction!r} is not supported")
    windows = _pattern(given, "summary_sliding_chunk_num", given["summary_sliding_chunk_num"])
    summary = {"chunk_size": chunk, "window_chunks": windows, "mix_coeff": given.get("mix_coeff", 0.0)}
    short = [index for index, window in enumerate(windows) if window * chunk < given["max_position_embeddings"]]
    kinds = ["ksa" if index in given.get(WINDOWED_KEY, short) else "full" for index in range(len(windows))]
    if pooling != "none":
        groups = _pattern(given, "summary_meta_pool_group_size", 0)
        kinds = ["cksa" if group > 1 else kind for kind, group in zip(kinds, groups, strict=True)]
        summary |= {"group_size": groups, "pooling": pooling, "mass_correction": correction != "none"}
    return {"vocab_size": vocab_size, "layers": kinds, "summary": summary}


def _read_indexer(defaults: Mapping[str, Any], keys: Mapping[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        field: given[key] if key in given or field not in defaults else defaults[field] for field, key in keys.items()
    }


def _mark_indexed(kinds: list[str], kind: str, key: str, given: Mapping[str, Any]) -> None:
    for index in given[key]:
        if not 0 <= index < len(kinds) or kinds[index] not in ("dense", "full"):
            raise UserError(f"{key} lists layer {index}, which is not a layer that can reach all text")
        kinds[index] = kind
