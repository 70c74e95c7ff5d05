"""A `config.json` as a `ModelConfig`: stock Qwen3, Llama, Qwen3-MoE and Mixtral, KSA's format, and our exports.

What the model cannot compute is refused by name.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from sksa_train.errors import UserError
from sksa_train.hf.config_keys import (
    BACKBONE_KEYS,
    DSA_KEYS,
    FIXED_SUMMARY_KEYS,
    FORMAT_VERSION,
    MODEL_TYPE,
    MOE_KEYS,
    SKSA_KEYS,
    VERSION_KEY,
    WINDOWED_KEY,
)
from sksa_train.hf.int8_config import is_int8
from sksa_train.model.config import MAX_EXPERTS, ConfigError, ModelConfig, RopeConfig
from sksa_train.model.patterns import MAX_LAYERS, expand

# What transformers assumes for a key that the file leaves out.
_STOCK_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen3": {"qk_norm": True, "head_dim": 128, "num_key_value_heads": 32, "max_position_embeddings": 32768},
    "llama": {"qk_norm": False, "max_position_embeddings": 2048},
    "qwen3_moe": {
        "qk_norm": True,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "mixtral": {
        "qk_norm": False,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    MODEL_TYPE: {},
}
_DEFAULT_EXPERTS = {"qwen3_moe": 128, "mixtral": 8, MODEL_TYPE: 0}
_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "use_sliding_window": False,
    "router_jitter_noise": 0,
    "is_causal": True,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "summary_independent_qk_norm": False,
    "summary_independent_attention_layernorm": False,
}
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
    model_type = file.get("model_type")
    if not isinstance(model_type, str) or model_type not in _STOCK_DEFAULTS:
        raise UserError(f"model_type {model_type!r} is not supported; use one of {', '.join(_STOCK_DEFAULTS)}")
    if file.get(VERSION_KEY, 0) > FORMAT_VERSION:
        raise UserError(f"{VERSION_KEY} is {file[VERSION_KEY]}; upgrade sksa-train to read this export")
    is_int8(file)
    if file.get("auto_map") and model_type != MODEL_TYPE and not {"use_summary_attention", VERSION_KEY} & set(file):
        raise UserError(f"auto_map names code of the model's own; remove it if that computes a stock {model_type}")
    if file.get("rms_norm_eps", 0) is None:
        raise UserError("rms_norm_eps is null; give it the model's value")
    given = {key: value for key, value in {**_STOCK_DEFAULTS[model_type], **file}.items() if value is not None}
    given.setdefault("rope_theta", file.get("rope_theta", 10000.0))  # a null stays, since it has no meaning
    try:
        _check_sizes(given)
        _refuse_others(given, _ONLY_VALUE)
        if other := set(given.get("layer_types", ())) - {"full_attention"}:
            raise UserError(f"layer_types holds {other.pop()!r}, which is not supported")
        given.setdefault("num_key_value_heads", given["num_attention_heads"])
        given.setdefault("head_dim", given["hidden_size"] // given["num_attention_heads"])
        required = ("vocab_size", "intermediate_size", "num_hidden_layers")
        values = {key: given[key] for key in BACKBONE_KEYS if key in given or key in required}
        values |= {"rope": _read_rope(given), "layers": ["dense"] * given["num_hidden_layers"]}
        if model_type in _DEFAULT_EXPERTS:
            values |= _read_experts(given, model_type)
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
    except (TypeError, AttributeError) as error:
        raise UserError(f"a value has the wrong type ({error})") from None


def _check_sizes(given: Mapping[str, Any]) -> None:
    """Before anything divides by them or allocates."""
    for item in fields(ModelConfig):
        if item.type is int:
            _check_size(item.name, given.get(item.name, 1))
    if given["num_hidden_layers"] > MAX_LAYERS:
        raise UserError(f"num_hidden_layers is {given['num_hidden_layers']}; at most {MAX_LAYERS} are supported")


def _check_size(key: str, size: Any) -> None:
    if type(size) is not int or size < 1:
        raise UserError(f"{key} is {size!r}; it must be a positive integer")


def _refuse_others(given: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    for key, value in supported.items():
        if given.get(key, value) != value:
            raise UserError(f"{key} is {given[key]!r}; only {value!r} is supported")


def _read_rope(given: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    stated = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if given.get("rope_parameters", stated) != stated:
        raise UserError("rope_scaling and rope_parameters differ; put all RoPE settings in rope_parameters")
    rope = {key: value for key, value in stated.items() if value is not None}
    rope.pop("rope_theta", None)
    rope["theta"] = stated.get("rope_theta", given["rope_theta"])
    if rope["theta"] is None:
        raise UserError("rope_theta is null; give it the model's value")
    rope["type"] = rope.pop("rope_type", rope.get("type", "default"))
    if rope["type"] not in ("default", "linear", "llama3", "yarn"):
        raise UserError(f"rope_type {rope['type']!r} is not supported; use default, linear, llama3 or yarn")
    _refuse_others(rope, {"partial_rotary_factor": 1})
    rope.pop("partial_rotary_factor", None)
    if unknown := set(rope) - {item.name for item in fields(RopeConfig)}:
        raise UserError(f"the RoPE option {min(unknown)!r} is not supported")
    if rope["type"] in ("llama3", "yarn"):
        key, longest = "original_max_position_embeddings", given["max_position_embeddings"]
        rope[key] = given.get(key, rope.get(key, longest))
        rope.setdefault("factor", longest / rope[key])
    return rope


def _read_experts(given: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """transformers takes either name for the number of experts, in both families."""
    stated = {key: given[key] for key in ("num_experts", "num_local_experts") if key in given}
    key, experts = next(iter(stated.items()), ("num_experts", _DEFAULT_EXPERTS[model_type]))
    if any(other != experts for other in stated.values()):
        raise UserError("num_experts and num_local_experts differ; keep one")
    if type(experts) is not int or not 0 <= experts <= MAX_EXPERTS:
        raise UserError(f"{key} is {experts!r}; at most {MAX_EXPERTS} are supported, as an integer")
    given = {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": [], **given, "num_experts": experts}
    if model_type == "mixtral":  # which has none of these options
        given |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        given["moe_intermediate_size"] = given["intermediate_size"]
        if given.get("sliding_window", longest := given["max_position_embeddings"]) < longest:
            raise UserError(f"sliding_window is {given['sliding_window']}; only null is supported")
    if not experts:
        return {}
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
