"""The format of Kuaishou's KSA runtime: a Qwen3 backbone with summary rows, and what that runtime can run."""

from collections.abc import Iterator
from typing import Any

from sksa_train.families.family import Family
from sksa_train.families.keys.checks import Keys, Values
from sksa_train.families.keys.sparse import SKSA_KEYS, WINDOWED_KEY
from sksa_train.families.keys.versions import VERSION_KEY
from sksa_train.families.qwen3 import Qwen3
from sksa_train.families.sksa import FAMILY_KEY, Sksa, backbone_options
from sksa_train.model.attention.patterns.summarised import Summarised
from sksa_train.model.config import ModelConfig

_ONLY_OURS = ("qk_norm", "mlp_bias", VERSION_KEY, WINDOWED_KEY, FAMILY_KEY)


class Ksa(Family):
    # The runtime reads neither. Under Qwen3's names, transformers and vLLM would pick stock Qwen3.
    model_type, architecture = "ksa", "KsaForCausalLM"

    def read(self, file: Keys) -> Values:
        return Qwen3().read(file)

    def write(self, config: ModelConfig) -> dict[str, Any]:
        """For a model that has no `ksa_obstacles`."""
        file = {key: value for key, value in Sksa().write(config).items() if key not in _ONLY_OURS}
        if "sksa" in config.kinds:
            file |= {"sksa_indexer_teacher_query_block_size": 32, "sksa_indexer_distill_attention": False}
            if config.sksa.qk_source == "backbone":
                file[SKSA_KEYS["include_summary"]] = True  # It demands this even where there is no chunk attention.
        return file | {
            "model_type": self.model_type,
            "architectures": [self.architecture],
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


def ksa_obstacles(config: ModelConfig) -> Iterator[str]:
    """What the runtime rejects, and what it would load and then compute differently."""
    if config.expert_layers:
        yield "it has no mixture of experts"
    if "dsa" in config.kinds:
        yield "it has no DSA layers"
    if config.indexers != config.routed_layers:
        yield "it has no shared routes"
    if not config.has_summaries:
        yield "it needs summary rows"
        return
    if not config.qk_norm or config.mlp_bias:
        yield "it needs a Qwen3 backbone, with qk_norm and without mlp_bias"
    lacking = [*backbone_options(config), *["hidden_act"] * (config.hidden_act != "silu")]
    if lacking := lacking + ["rope.partial_rotary_factor"] * (config.rope.partial_rotary_factor != 1):
        yield f"it needs a Qwen3 backbone, which has no {', '.join(lacking)}"
    if config.rope.type != "default":
        yield f"its format has no RoPE scaling, and rope.type is {config.rope.type}"
    if config.chunk_size != 8:
        yield f"it needs summary.chunk_size 8, not {config.chunk_size}"
    windows = {
        x.window_chunks
        for x in (layer.pattern for layer in config.layer_specs)
        if isinstance(x, Summarised) and (x.pools or x.window_chunks * x.chunk_size < config.max_position_embeddings)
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
