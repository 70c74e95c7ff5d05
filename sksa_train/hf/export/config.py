"""A `ModelConfig` as an export's `config.json`."""

from typing import Any

from sksa_train.families.family import FAMILIES
from sksa_train.families.keys.sparse import (
    BACKBONE_KEYS,
    DSA_KEYS,
    FIXED_SUMMARY_KEYS,
    FORMAT_VERSION,
    KSA_TYPE,
    MODEL_TYPE,
    MOE_KEYS,
    PLAIN_VERSION,
    SKSA_KEYS,
    VERSION_KEY,
    WINDOWED_KEY,
)
from sksa_train.hf.files.int8_config import QUANTIZATION_KEY, write_quantization
from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, named_shapes, namings
from sksa_train.hf.remote_code.shipping import AUTO_MAP
from sksa_train.hf.sources import stored_shapes
from sksa_train.model.config import ModelConfig, RopeConfig

_ROPE_OPTIONS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "attention_factor"),
}


def export_obstacle(config: ModelConfig) -> str | None:
    """Why the format cannot hold this model, with the fix."""
    if config.summary.mix_coeff:
        return (
            f"model.summary.mix_coeff is {config.summary.mix_coeff:g}, so summary rows still have projections of "
            "their own; add a stage with `anneal_steps` to bring it to 0"
        )
    if "sksa" in config.kinds and config.chunk_size != 8:
        return f"model.summary.chunk_size is {config.chunk_size}, and the S-KSA format needs 8"
    if "sksa" in config.kinds and config.sksa.sink_tokens and config.sksa.budget < 8:
        return f"model.sksa.budget is {config.sksa.budget}, and with sinks the S-KSA format needs at least 8"
    return None


def model_type(config: ModelConfig) -> str:
    """The stock architecture that computes this model, or else our own."""
    if config.kinds != {"dense"}:
        return MODEL_TYPE
    if config.qk_norm:  # Qwen3 has no MLP biases
        return MODEL_TYPE if config.mlp_bias else "qwen3_moe" if config.expert_layers else "qwen3"
    if not config.expert_layers:
        return "llama"
    only_experts = len(config.expert_layers) == config.num_hidden_layers
    return "mixtral" if only_experts and config.moe.renormalize and not config.attention_bias else MODEL_TYPE


def is_stock(config: ModelConfig) -> bool:
    return model_type(config) != MODEL_TYPE


def write_config(config: ModelConfig) -> dict[str, Any]:
    file = {key: getattr(config, key) for key in BACKBONE_KEYS} | _rope_keys(config.rope)
    file |= {"hidden_act": "silu", "attention_dropout": 0.0, "use_cache": True, VERSION_KEY: PLAIN_VERSION}
    if config.expert_layers:
        file |= _expert_keys(config) | {VERSION_KEY: FORMAT_VERSION}
    if (stock := model_type(config)) != MODEL_TYPE:
        del file["qk_norm"]
        return file | {"model_type": stock, "architectures": [f"{FAMILIES[stock].name}ForCausalLM"]}
    # A type of our own: stock Qwen3 code would load these weights and compute something else.
    file |= {"model_type": MODEL_TYPE, "architectures": ["SksaForCausalLM"], "auto_map": AUTO_MAP}
    file |= {"use_summary_attention": config.has_summaries, "sksa_enabled": "sksa" in config.kinds}
    if config.has_summaries:
        file |= _summary_keys(config)
    if config.indexers:
        file["sksa_apply_sparse_attention"] = config.sparse
    if "sksa" in config.kinds:
        file |= {key: getattr(config.sksa, field) for field, key in SKSA_KEYS.items()} | {
            "sksa_sparse_full_layers": _layers_of(config, "sksa"),
            "sksa_routing_mode": "summary_indexer",
            "sksa_indexer_force_sink": config.sksa.sink_tokens > 0,
            "sksa_indexer_query_block_size": 512,
            "sksa_indexer_scorer_backend": "auto",
        }
    if "dsa" in config.kinds:
        file |= {key: getattr(config.dsa, field) for field, key in DSA_KEYS.items()}
        file["dsa_layers"] = _layers_of(config, "dsa")
    return file


def write_int8_config(config: ModelConfig) -> dict[str, Any]:
    """`ignore` names each projection that has no scale, as the files do. A tied head is one, though not stored."""
    shapes = named_shapes(stored_shapes(config, int8=True), namings(model_type(config))[0])
    matrices = {name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    kept = {name for name in matrices - {EMBEDDING} | {HEAD} if f"{name}_scale" not in shapes}
    quantization = write_quantization(name.removesuffix(".weight") for name in kept)
    file = write_config(config) | {VERSION_KEY: FORMAT_VERSION, QUANTIZATION_KEY: quantization}
    if config.expert_layers and is_stock(config):
        file["auto_map"] = {
            "AutoModelForCausalLM": f"stock_int8_sksa.Int8{FAMILIES[model_type(config)].name}ForCausalLM"
        }
    return file


def write_ksa_config(config: ModelConfig) -> dict[str, Any]:
    """The keys of KSA's runtime, for a model that it can run.

    That runtime reads neither `model_type` nor `architectures`. By them transformers and vLLM would pick stock Qwen3.
    """
    file = {
        key: value
        for key, value in write_config(config).items()
        if key not in ("qk_norm", "mlp_bias", VERSION_KEY, WINDOWED_KEY)
    }
    if "sksa" in config.kinds:
        file |= {"sksa_indexer_teacher_query_block_size": 32, "sksa_indexer_distill_attention": False}
        if config.sksa.qk_source == "backbone":
            file[SKSA_KEYS["include_summary"]] = True  # it demands this even where there is no chunk attention
    return file | {
        "model_type": KSA_TYPE,
        "architectures": ["KsaForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_for_ksa.Qwen3Config",
            "AutoModel": "modeling_qwen3.Qwen3Model",
            "AutoModelForCausalLM": "modeling_qwen3.Qwen3ForCausalLM",
        },
        "transformers_version": "5.0.0",
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_window_layers": config.num_hidden_layers,
    }


def _expert_keys(config: ModelConfig) -> dict[str, Any]:
    moe = config.moe
    if model_type(config) == "mixtral":
        sizes = {"num_local_experts": moe.experts, "intermediate_size": moe.intermediate_size}
        return sizes | {"num_experts_per_tok": moe.top_k, "sliding_window": None}
    dense = [index for index in range(config.num_hidden_layers) if index not in config.expert_layers]
    keys = {key: getattr(moe, field) for field, key in MOE_KEYS.items()}
    return keys | {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def _layers_of(config: ModelConfig, kind: str) -> list[int]:
    return [index for index, layer in enumerate(config.layer_specs) if layer.kind == kind]


def _rope_keys(rope: RopeConfig) -> dict[str, Any]:
    """In transformers 4's form, which 5 reads too."""
    if rope.type == "default":
        return {"rope_theta": rope.theta}
    options = {key: value for key in _ROPE_OPTIONS[rope.type] if (value := getattr(rope, key)) is not None}
    return {"rope_theta": rope.theta, "rope_scaling": {"rope_type": rope.type} | options}


def _summary_keys(config: ModelConfig) -> dict[str, Any]:
    layers, summary, pools = config.layer_specs, config.summary, "cksa" in config.kinds
    everything = -(-config.max_position_embeddings // summary.chunk_size)
    return FIXED_SUMMARY_KEYS | {
        "vocab_size": config.vocab_size + 1,
        "truncate_predict_nums": config.vocab_size,
        "mix_coeff": summary.mix_coeff,
        "summary_token_begin": config.vocab_size,
        "summary_chunk_size": summary.chunk_size,
        "summary_partial_chunk_policy": "defer",
        "summary_layer_freq": [1] * len(layers),
        "summary_sliding_chunk_num": [everything if x.window_chunks is None else x.window_chunks for x in layers],
        WINDOWED_KEY: [index for index, layer in enumerate(layers) if layer.window_chunks is not None],
        "summary_independent_qk_norm": False,
        "summary_independent_attention_layernorm": False,
        "summary_meta_pool_mode": summary.pooling if pools else "none",
        "summary_meta_pool_group_size": [layer.group_size if layer.kind == "cksa" else 0 for layer in layers],
        "summary_meta_pool_mass_correction": "log_group_size" if pools and summary.mass_correction else "none",
        "summary_meta_pool_block_size": 512,
    }
