"""The arithmetic that a step needs. It counts the pairs and the experts that are selected, not all."""

import time
from functools import cache

import numpy as np
import torch

from sksa_train.model.attention.patterns.routed import candidate_counts
from sksa_train.model.config import ModelConfig
from sksa_train.model.tensors import TensorSpec, tensor_specs
from sksa_train.ops.matmul import matmul_nt
from sksa_train.train.losses.registry import weighted_losses
from sksa_train.train.planning.job import StagePlan

# Dense bf16 FLOP/s of the SXM cards, from NVIDIA's data sheets.
H100_PEAK = 989e12
_PEAKS = {"A100": 312e12, "H100 80GB HBM3": H100_PEAK, "H200": H100_PEAK}


class Work:
    """FLOPs of one update on documents of given lengths, without recompute."""

    def __init__(self, stage: StagePlan) -> None:
        config, losses, sparse = stage.config, weighted_losses(stage.spec.losses), stage.spec.attention == "sparse"
        position, backward = np.arange(stage.seq_len), bool(stage.trained - {"indexer"})
        has_teacher = any(loss.needs_teacher for loss in losses)
        per_token = np.full(stage.seq_len, _matrix_flops(stage, backward, sparse, has_teacher))
        for layer in config.layer_specs:
            # A pair of a query and a key costs two products going forward, and four going back.
            per_pair = _pair_flops(config, is_routed=sparse and layer.routed is not None)
            per_token += per_pair * (3 if backward else 1) * layer.pattern.keys_read(position, sparse)
            if has_teacher:
                per_token += _pair_flops(config, False) * layer.pattern.in_dense_model.keys_read(position, sparse)
            if layer.kind == "recurrent" and (sizes := config.deltanet):
                # A token reads each state twice and writes it once.
                per_token += (
                    6.0 * sizes.value_heads * sizes.key_dim * sizes.value_dim * (1 + 2 * backward + has_teacher)
                )
            if layer.indexer and sparse:
                per_token += (
                    2.0 * layer.indexer.heads * layer.indexer.head_dim * candidate_counts(position, layer.indexer)
                )
        for loss in losses:
            per_token += loss.flops(stage, position)
        self._by_length = np.r_[0, np.cumsum(per_token)]

    def __call__(self, lengths: np.ndarray) -> float:
        return float(self._by_length[lengths].sum())


def _pair_flops(config: ModelConfig, is_routed: bool) -> float:
    """MLA attends to routes in its absorbed form, which is wider."""
    if not (mla := config.mla):
        return 4.0 * config.num_attention_heads * config.head_dim
    widths = 2 * mla.kv_rank + mla.rope_dim if is_routed else config.head_dim + mla.value_dim
    return 2.0 * config.num_attention_heads * widths


def active_size(spec: TensorSpec, config: ModelConfig) -> int:
    """How many of a tensor's elements one row meets."""
    return spec.shape[1:].numel() * config.moe.top_k if spec.role.per_expert else spec.shape.numel()


def _matrix_flops(stage: StagePlan, backward: bool, sparse: bool, has_teacher: bool) -> float:
    """Per text token: 2 per weight going forward, and 2 for each of its two gradients."""
    config = stage.config
    summary_rows = config.has_summaries / config.chunk_size
    rows = {"all": 1 + summary_rows, "text": 1, "summaries": summary_rows, "blocks": 1 / config.sksa.block_size}
    rows["queries"] = 1 if sparse else 1 / stage.kl_stride
    head_passes = backward * (2 + ("backbone" in stage.trained)) + has_teacher
    total = 2.0 * config.vocab_size * config.hidden_size * head_passes
    for spec in tensor_specs(config).values():
        if (role := spec.role).use != "matrix":
            continue
        if role.group != "indexer":
            passes = 1 + backward + stage.trains(role)
        else:  # An indexer reads the backbone detached, so a matrix that does so needs no gradient for its input.
            passes = 2 + (not role.reads_input) if stage.trains(role) else sparse
        as_teacher = has_teacher and role.group == "backbone"
        total += 2 * active_size(spec, config) * (rows[role.rows] * passes + as_teacher)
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
