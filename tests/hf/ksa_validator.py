"""The rules that KSA's validator applies to an S-KSA `config.json`, written from its format alone."""


def _is_positive_int(value):
    return type(value) is int and value > 0


def broken_rules(file):
    def indexer(key, default=None):
        return file.get(f"sksa_indexer_{key}", default)

    depth, layers = file["num_hidden_layers"], file["sksa_sparse_full_layers"]
    groups, windows, frequency = patterns = [
        file[f"summary_{key}"] for key in ("meta_pool_group_size", "sliding_chunk_num", "layer_freq")
    ]
    block, budget, local = indexer("block_size", 8), indexer("token_budget"), file["sksa_local_window_tokens"]
    source = indexer("summary_key_source", "input_summary")
    qk, v = (indexer(f"chunk_attention_{name}_source", "backbone") for name in ("qk", "v"))
    layout = [file[f"summary_{key}"] for key in ("token_num", "chunk_size", "chunk_position_ids_type")]
    sizes = ("token_budget", "query_rank", "heads", "head_dim", "query_block_size")
    rules = [
        file["sksa_enabled"] is True and file["sksa_routing_mode"] == "summary_indexer" and layers,
        file["mix_coeff"] == 0 and layout == [1, 8, "origin"],
        all(len(pattern) == depth for pattern in patterns),
        all(_is_positive_int(indexer(key)) for key in sizes),
        type(indexer("rope_dim")) is int and indexer("rope_dim") in range(0, indexer("head_dim") + 1, 2),
        indexer("scorer_backend", "torch") in ("torch", "fused", "auto"),
        source in ("input_summary", "chunk_attention") and {qk, v} <= {"backbone", "independent"},
        (v == "backbone" or qk == "independent") and (qk == "backbone" or source == "chunk_attention"),
        type(block) is int and block in (2, 4, 8) and budget % block == 0,
        local > 0 and (block == 8 or (qk == "independent" and local >= 8)),
        not indexer("force_sink", True) or budget >= 8,
        all(
            0 <= n < depth and frequency[n] and groups[n] <= 1 and 8 * windows[n] >= file["max_position_embeddings"]
            for n in layers
        ),
    ]
    return [number for number, holds in enumerate(rules, 1) if not holds]
