"""The starting values of the weights that a stage adds.

With `start: backbone`, an indexer begins with its layer's own idea of which keys match a query.
The dimensions of a head that RoPE turns most slowly carry content, whatever the distance. Those of
each KV head are copied side by side into the unrotated part of the index key, and those of each
query head into the same place of an index head. All else stays random, and learns position.
"""

import torch
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.hf.sources import Source
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import IndexerConfig, RopeConfig, SksaConfig
from sksa_train.model.tensors import TensorSpec, initial_value

# Chosen on two layers of SmolLM2-135M. Copies outweigh the random weights beside them.
_COPY_GAIN, _RANDOM_QUERY_GAIN, _RANDOM_KEY_GAIN = 2.0, 0.3, 0.1


def copied_width(config: ModelConfig, indexer: IndexerConfig) -> int:
    """How many dimensions of each attention head fit into the indexer. They come in RoPE's pairs."""
    in_key = (indexer.head_dim - indexer.rope_dim) // config.num_key_value_heads
    return min(in_key, indexer.query_rank // config.num_attention_heads, config.head_dim // 2) // 2 * 2


def obstacle_to_copying(config: ModelConfig, indexer: IndexerConfig) -> str | None:
    """What `start: backbone` needs and these indexers lack."""
    if config.mla:
        return "a model without MLA"
    if isinstance(indexer, SksaConfig) and indexer.v_source != "independent":
        return "v_source: independent"
    if not copied_width(config, indexer):
        return (
            f"head_dim - rope_dim of at least {2 * config.num_key_value_heads} and a query_rank of "
            f"at least {2 * config.num_attention_heads}"
        )
    return None


def _slowest(count: int, head_dim: int, rope: RopeConfig | None) -> Tensor:
    """So many of a head's dimensions: those that RoPE leaves alone, and then the pairs that it turns most slowly."""
    turned = rope.width(head_dim) if rope else 0
    still = torch.arange(turned, head_dim)[:count]
    pairs = torch.arange(turned).view(2, turned // 2)
    return torch.cat([pairs[:, (turned - count + len(still)) // 2 :].flatten(), still])


def starting_value(name: str, spec: TensorSpec, config: ModelConfig, seed: int, source: Source | None) -> Tensor:
    """`source` holds the weights that the stage starts from. The result is the same in every layout."""
    value = initial_value(name, spec, config, seed)
    if spec.role.group != "indexer" or (layer := spec.layer) is None:
        return value
    indexer = config.indexers[layer]
    if indexer.start == "random":
        return value
    assert source is not None
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    width, group = copied_width(config, indexer), heads // kv_heads
    slow = _slowest(width, dim, config.layer_specs[layer].rope)

    def copy_of(projection: str, n_heads: int, dims: Tensor) -> Tensor:
        prefix = f"model.layers.{layer}.self_attn.{projection}"
        per_head = dim * (1 + (config.attention_gate and projection == "q"))  # A gate follows its head's query.
        weight, norm = torch.empty(n_heads * per_head, config.hidden_size), torch.ones(dim)
        norms = [Piece.whole(f"{prefix}_norm.weight", norm)] if config.qk_norm else []
        source.fill([Piece.whole(f"{prefix}_proj.weight", weight), *norms])
        norm += config.qk_norm and config.zero_centered_norms
        rows = (weight.unflatten(0, (n_heads, per_head))[:, :dim] * norm[:, None])[:, dims].flatten(0, 1)
        return rows * (_COPY_GAIN * value.std() / rows.std().clamp(min=1e-12))

    # DSA rotates the first dimensions of a head, S-KSA the last.
    places = torch.arange(kv_heads * width).view(kv_heads, width) + (
        0 if isinstance(indexer, SksaConfig) else indexer.rope_dim
    )
    match name.removesuffix(".weight").rpartition(".")[2]:  # the module within the indexer
        case "wq_a" | "query_down_proj":
            value[: heads * width] = copy_of("q", heads, slow)
        case "wq_b" | "query_up_proj":
            by_head = value.mul_(_RANDOM_QUERY_GAIN).view(indexer.heads, indexer.head_dim, indexer.query_rank)
            for head in range(heads):
                # Negated: a trained head's q . k is negative for nearly all keys but the sink,
                # and there the ReLU would pass no gradient. The head weights learn the sign.
                latent = torch.arange(width) + head * width
                by_head[head * indexer.heads // heads, places[head // group], latent] -= (
                    min(1, indexer.heads / heads) ** 0.5
                )
        case "wk":
            value[places.flatten()] = copy_of("k", kv_heads, slow)
        # S-KSA: nearly flat attention over "values" that are the backbone's keys gives a block's mean key.
        case "chunk_v_proj":
            value = copy_of("k", kv_heads, torch.arange(dim))
        case "head_weight_proj":
            # With the wrong sign, the quickest way to lower the KL would be to push every ReLU below 0 for good.
            value.zero_()
        case "chunk_q_norm":
            value *= _RANDOM_KEY_GAIN
        case "key_proj":
            value[places.flatten()] *= _RANDOM_KEY_GAIN
            for head in range(heads):
                value[places[head // group], head * dim + slow] += 1 / group
    return value
