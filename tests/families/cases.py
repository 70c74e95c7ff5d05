"""One case for each family: the keys of a published model's `config.json`, and the changes that make it tiny."""

import json
from typing import NamedTuple

import torch
import transformers

WINDOW, SWITCH, VOCAB = 13, 48, 97  # A tiny model's sliding window, and the length at which its LongRoPE switches.
_TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


class Case(NamedTuple):
    published: dict
    tiny: dict
    sliding_layers: int = 0  # of the published model
    recurrent_layers: int = 0

    @property
    def file(self):
        return self.published | _TINY | self.tiny


def sizes(model_type, vocab, hidden, intermediate, layers, heads, kv_heads, length, **others):
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    keys += ("num_key_value_heads", "max_position_embeddings")
    values = (vocab, hidden, intermediate, layers, heads, kv_heads, length)
    return {"model_type": model_type, "torch_dtype": "bfloat16", **dict(zip(keys, values, strict=True)), **others}


def longrope(pairs):
    """The published factors were found by search. These rise as they do, and the short ones are not all 1."""
    long, short = ([top ** (pair / (pairs - 1)) for pair in range(pairs)] for top in (47.77, 2.0))
    return {"type": "longrope", "long_factor": [2 * x for x in long], "short_factor": short}


_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_QWEN3 = {"head_dim": 128, "rope_theta": 1e6, "use_sliding_window": False, "sliding_window": None}
_MISTRAL = sizes("mistral", 32000, 4096, 14336, 32, 32, 8, 32768, rms_norm_eps=1e-5, rope_theta=1e4)
_YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_shared_experts": 1}
_DEEPSEEK = sizes("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840, rope_theta=10000, **_SIGMOID)
_DEEPSEEK |= {"rope_scaling": _YARN | {"original_max_position_embeddings": 4096}, "first_k_dense_replace": 3}
_GLM = {"rope_theta": 1e6, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1, **_SIGMOID}
TINY_MLA = {"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 24, "qk_rope_head_dim": 4}
TINY_MLA |= {"qk_nope_head_dim": 8, "v_head_dim": 10, "first_k_dense_replace": 1, "moe_intermediate_size": 12}
TINY_MLA |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
_TINY_YARN = _YARN | {"factor": 8, "original_max_position_embeddings": 32}
# With many heads, no key's score is exactly 0, and so none tie.
_TINY_DSA = {"index_topk": 16, "index_n_heads": 32, "index_head_dim": 8}
_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_QWEN35 = sizes("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 262144, head_dim=256, full_attention_interval=4)
_QWEN35["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN35["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_TINY_QWEN35 = {"num_hidden_layers": 4, "head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2}
# In narrower heads, the norm behind the recurrence blows up rounding errors twenty times as much.
_TINY_QWEN35 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 24}
CASES = {
    "DeepSeek-V3": Case(_DEEPSEEK, TINY_MLA | {"rope_scaling": _TINY_YARN}),
    "GLM-4.7-Flash": Case(
        sizes("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 202752, **_GLM, routed_scaling_factor=1.8),
        TINY_MLA | {"n_group": 1, "topk_group": 1, "v_head_dim": 14},
    ),
    "DeepSeek-V3.2": Case(
        _DEEPSEEK | {"model_type": "deepseek_v32"},
        TINY_MLA | _TINY_DSA | {"rope_scaling": _TINY_YARN | {"mscale_all_dim": 0.707}},
    ),
    "GLM-5": Case(
        sizes("glm_moe_dsa", 154880, 6144, 12288, 78, 64, 64, 202752, **_GLM, indexer_rope_interleave=True),
        TINY_MLA | _TINY_DSA | {"index_topk_pattern": "FSF", "n_shared_experts": 2},
    ),
    "Qwen3.5-9B": Case(_QWEN35, _TINY_QWEN35, recurrent_layers=24),
    "Qwen3.5-35B-A3B": Case(
        _QWEN35
        | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
        _TINY_QWEN35
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 12,
        },
        recurrent_layers=30,
    ),
    "gpt-oss-20b": Case(
        sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, head_dim=64, num_local_experts=32, rope_theta=150000)
        | {"rope_scaling": _OSS_YARN | {"original_max_position_embeddings": 4096}, "sliding_window": 128},
        {"num_hidden_layers": 6, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
        | {"rope_scaling": _OSS_YARN | {"original_max_position_embeddings": 8}, "sliding_window": WINDOW},
        sliding_layers=12,
    ),
    "Qwen3-4B": Case(
        sizes("qwen3", 151936, 2560, 9728, 36, 32, 8, 40960, **_QWEN3, tie_word_embeddings=True), {"head_dim": 16}
    ),
    "Llama-3.1-8B": Case(
        sizes("llama", 128256, 4096, 14336, 32, 32, 8, 131072, rms_norm_eps=1e-5, rope_theta=5e5)
        | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "Qwen3-30B-A3B": Case(
        sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, **_QWEN3, norm_topk_prob=True, mlp_only_layers=[])
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1},
        {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "Mixtral-8x7B": Case(
        sizes("mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        {"num_local_experts": 4},
    ),
    "Qwen2.5-7B": Case(
        sizes("qwen2", 152064, 3584, 18944, 28, 28, 4, 32768, rope_theta=1e6)
        | {"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 28},
        {},
    ),
    "Phi-4-mini": Case(
        sizes("phi3", 200064, 3072, 8192, 32, 24, 8, 131072, rope_theta=1e4, partial_rotary_factor=0.75)
        | {"original_max_position_embeddings": 4096, "rope_scaling": longrope(48)}
        | {"sliding_window": 262144, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        {"original_max_position_embeddings": SWITCH, "rope_scaling": longrope(3)},
    ),
    "SmolLM3-3B": Case(
        sizes("smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, rope_theta=5e6, tie_word_embeddings=True)
        | {"no_rope_layers": [1, 1, 1, 0] * 9, "layer_types": ["full_attention"] * 36, "sliding_window": None},
        {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "layer_types": ["full_attention"] * 4},
    ),
    "Gemma-3-27B": Case(
        {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62}
        | {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
        | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
        {"num_hidden_layers": 5, "head_dim": 16, "query_pre_attn_scalar": 21, "sliding_window": WINDOW}
        | {"layer_types": ["full_attention", "sliding_attention"] * 2 + ["full_attention"]},
        sliding_layers=52,
    ),
    "Mistral-7B-v0.3": Case(_MISTRAL | {"vocab_size": 32768, "rope_theta": 1e6, "sliding_window": None}, {}),
    "Mistral-7B-v0.1": Case(_MISTRAL | {"sliding_window": 4096}, {"sliding_window": WINDOW}, sliding_layers=32),
}


def write_config(folder, file):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(file))
    return transformers.AutoConfig.from_pretrained(folder)


def save_random(folder, file, model_class=transformers.AutoModelForCausalLM, **options):
    """transformers' model, with no norm or bias at its initial value. The config stays as `file` spells it."""
    torch.manual_seed(0)
    model = model_class.from_config(write_config(folder, file), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(parameter.dim() == 1 and parameter.detach().mean().round()), 0.15)
        if name.endswith("A_log"):  # Otherwise a state would forget all within a few tokens.
            parameter.data.uniform_(-5, 0)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(0, 0.15)
    model.save_pretrained(folder, **options)
    write_config(folder, file)
    return model.eval().requires_grad_(False)
