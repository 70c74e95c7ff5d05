"""The names that settings have in a `config.json`. Reading and writing share them."""

MODEL_TYPE = "sksa"
KSA_TYPE = "ksa"  # of an export for KSA's runtime
VERSION_KEY = "sksa_format_version"
# An export states the lowest version that can hold it, so older releases read all that they can compute.
FORMAT_VERSION = 2
PLAIN_VERSION = 1  # no experts, and no int8
# KSA tells a Full layer by a window that spans the length, so raising the length would change its kind.
WINDOWED_KEY = "summary_windowed_layers"

BACKBONE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "qk_norm",
    "attention_bias",
    "mlp_bias",
    "tie_word_embeddings",
    "rms_norm_eps",
    "initializer_range",
)
# Qwen3-MoE's, which our own type uses too.
MOE_KEYS = {
    "experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "intermediate_size": "moe_intermediate_size",
    "renormalize": "norm_topk_prob",
}
# As each family's files name the MoE block, and an expert's gate, up and down projections.
PUBLISHED_EXPERTS = {
    "qwen3_moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2")),
}
# KSA's format has these options; the model has one value of each.
FIXED_SUMMARY_KEYS = {
    "summary_token_num": 1,
    "summary_chunk_position_ids_type": "origin",
    "summary_token_position_ids_type": "last_chunk_slice_right",
    "summary_independent_parameters": True,
    "summary_meta_pool_position": "group_last",
}
SKSA_KEYS = {
    "budget": "sksa_indexer_token_budget",
    "block_size": "sksa_indexer_block_size",
    "local_window": "sksa_local_window_tokens",
    "sink_tokens": "sksa_indexer_summary_sink_tokens",
    "heads": "sksa_indexer_heads",
    "head_dim": "sksa_indexer_head_dim",
    "query_rank": "sksa_indexer_query_rank",
    "rope_dim": "sksa_indexer_rope_dim",
    "key_source": "sksa_indexer_summary_key_source",
    "qk_source": "sksa_indexer_chunk_attention_qk_source",
    "v_source": "sksa_indexer_chunk_attention_v_source",
    "include_summary": "sksa_indexer_chunk_attention_include_summary",
    "teacher_pooling": "sksa_indexer_teacher_pooling",
}
DSA_KEYS = {
    "budget": "index_topk",
    "local_window": "index_local_window",
    "sink_tokens": "index_sink_tokens",
    "heads": "index_n_heads",
    "head_dim": "index_head_dim",
    "query_rank": "index_query_rank",
    "rope_dim": "index_rope_dim",
    "rope_interleaved": "index_rope_interleaved",
}
