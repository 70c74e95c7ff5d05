"""Which inference runtimes can load a model's export and compute what was trained."""

from collections.abc import Iterator

from sksa_train.hf.export.config import export_obstacle, is_stock
from sksa_train.model.config import ModelConfig

TRANSFORMERS, KSA, STOCK = "transformers", "KSA's runtime (export --target ksa)", "stock engines"


def loadable_by(config: ModelConfig, int8: bool = False) -> dict[str, str | None]:
    """Per runtime, None or the reason that it cannot."""
    obstacle = export_obstacle(config)
    return {
        TRANSFORMERS: obstacle,
        KSA: obstacle or "it has no int8" * int8 or "; ".join(_ksa_obstacles(config)) or None,
        STOCK: obstacle or (None if is_stock(config) else "the model is not plain Qwen3, Llama, Qwen3-MoE or Mixtral"),
    }


def describe_runtimes(config: ModelConfig, for_ksa: bool = False, int8: bool = False) -> list[str]:
    reasons = loadable_by(config, int8)
    if for_ksa:
        reasons[TRANSFORMERS] = "not until KSA's Python files are copied in, and then with `trust_remote_code`"
    needs = {}
    if int8 and is_stock(config):
        needs[TRANSFORMERS] = ", with trust_remote_code" if config.expert_layers else ", with compressed-tensors"
        needs[STOCK] = ", if they read compressed-tensors, as vLLM does"
    return [f"{name}: " + (f"no, {x}" if x else f"yes{needs.get(name, '')}") for name, x in reasons.items()]


def _ksa_obstacles(config: ModelConfig) -> Iterator[str]:
    """What that runtime rejects, and what it would load and then compute differently."""
    if config.expert_layers:
        yield "it has no mixture of experts"
    if "dsa" in config.kinds:
        yield "it has no DSA layers"
    if not config.has_summaries:
        yield "it needs summary rows"
        return
    if not config.qk_norm or config.mlp_bias:
        yield "it needs a Qwen3 backbone, with qk_norm and without mlp_bias"
    if config.rope.type != "default":
        yield f"its format has no RoPE scaling, and rope.type is {config.rope.type}"
    if config.chunk_size != 8:
        yield f"it needs summary.chunk_size 8, not {config.chunk_size}"
    windows = {
        layer.window_chunks
        for layer in config.layer_specs
        if layer.window_chunks is not None
        and (layer.kind == "cksa" or layer.window_chunks * config.chunk_size < config.max_position_embeddings)
    }
    if 0 in windows:
        yield "it needs summary.window_chunks of at least 1"
    if len(windows) > 1:
        yield f"it would decode all but the smallest of summary.window_chunks {sorted(windows)} as Full layers"
    if "sksa" not in config.kinds:
        return
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads != kv_heads:
        yield f"its S-KSA layers need num_key_value_heads ({kv_heads}) to equal num_attention_heads ({heads})"
    if config.sksa.key_source == "chunk_attention" and heads * config.head_dim != config.hidden_size:
        yield f"its indexer needs heads x head_dim ({heads * config.head_dim}) to equal hidden_size"
    if config.sksa.sink_tokens not in (0, 8):
        yield f"it would use 8 sink tokens where sksa.sink_tokens is {config.sksa.sink_tokens}"
