"""The arithmetic that a step needs. It counts the pairs and the experts that are selected, not all."""

import time
from functools import cache

import numpy as np
import torch

from sksa_train.model.attention.patterns.routed import candidate_counts, keys_seen
from sksa_train.model.config import ModelConfig
from sksa_train.model.tensors import is_expert, parameter_group, parameter_shapes
from sksa_train.ops.matmul import matmul_nt
from sksa_train.train.planning.job import StagePlan

# Dense bf16 FLOP/s of the SXM cards, from NVIDIA's data sheets.
_PEAKS = {"A100": 312e12, "H100 80GB HBM3": 989e12, "H200": 989e12}

# An indexer's other matrices read the detached backbone, so their input needs no gradient.
_INSIDE_AN_INDEXER = ("query_up_proj.weight", "key_proj.weight", "wq_b.weight")
_FOR_QUERIES = tuple(
    f".{name}.weight"
    for name in ("query_down_proj", "query_up_proj", "head_weight_proj", "wq_a", "wq_b", "weights_proj")
)


class Work:
    """FLOPs of one update on documents of given lengths, without recompute."""

    def __init__(self, stage: StagePlan) -> None:
        config, losses, sparse = stage.config, stage.spec.losses, stage.spec.attention == "sparse"
        position = np.arange(stage.seq_len)
        backward = bool(stage.trained - {"indexer"})
        width = config.num_attention_heads * config.head_dim
        per_token = np.full(stage.seq_len, _matrix_flops(stage, backward, sparse))
        if losses.distill_logits or losses.distill_attention:
            backbone = sum(_matrices(config, "backbone").values())
            per_token += 2 * backbone + 4 * width * (position + 1.0) * config.num_hidden_layers
        for layer in config.layer_specs:
            pairs = keys_seen(position, config, layer, sparse).astype(float)
            per_token += (12 if backward else 4) * width * pairs
            if losses.compress and layer.group_size > 1:  # its target: the same attention without pooling
                per_token += 4.0 * width * keys_seen(position, config, layer._replace(group_size=1), sparse)
            if own := layer.indexer:
                candidates, score = candidate_counts(position, own), 2.0 * own.heads * own.head_dim
                covered = np.minimum(candidates, own.top_k) if sparse else candidates
                per_token += score * candidates * sparse
                per_token += (3 * score + 2 * width * own.block_size) * covered * bool(losses.kl) / stage.kl_stride
        self._by_length = np.r_[0, np.cumsum(per_token)]

    def __call__(self, lengths: np.ndarray) -> float:
        return float(self._by_length[lengths].sum())


def active_size(name: str, shape: torch.Size, config: ModelConfig) -> int:
    """How many of a parameter's elements one row meets."""
    return shape[1:].numel() * config.moe.top_k if is_expert(name) else shape.numel()


def _matrices(config: ModelConfig, group: str) -> dict[str, int]:
    """Their active sizes."""
    shapes = parameter_shapes(config)
    shapes.setdefault("lm_head.weight", shapes.pop("model.embed_tokens.weight"))
    return {
        name: active_size(name, shape, config)
        for name, shape in shapes.items()
        if parameter_group(name) == group and (is_expert(name) or (name.endswith("weight") and len(shape) > 1))
    }


def _matrix_flops(stage: StagePlan, backward: bool, sparse: bool) -> float:
    """Per text token: 2 per weight going forward, and 2 for each of its two gradients."""
    config, total = stage.config, 0.0
    summary_rows = config.has_summaries / config.chunk_size
    for group in ("backbone", "summary", "pooling", "indexer"):
        trained = group in stage.trained
        for name, weights in _matrices(config, group).items():
            passes = 1 + backward + trained
            if name == "lm_head.weight":
                rows = float(backward)
            elif group == "indexer":
                passes = 2 + name.endswith(_INSIDE_AN_INDEXER) if trained else sparse
                rows = summary_rows if "chunk_q" in name else 1 / config.sksa.block_size if "key_proj" in name else 1
                if name.endswith(_FOR_QUERIES) and not sparse:
                    rows /= stage.kl_stride
            else:
                rows = summary_rows + (group == "backbone")
            total += 2 * weights * rows * passes
    return total


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a known GPU in bf16, and otherwise a large product's measured rate."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16:
        name = torch.cuda.get_device_name(device)
        if known := [peak for card, peak in _PEAKS.items() if card in name]:
            return known[0]
    size = 8192 if on_gpu else 768
    x, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        matmul_nt(x, x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best
