"""MFU's count against PyTorch's own count of matrix products, and pairs counted key by key."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sksa_train.train.sizing.dry_run import MicroBatch
from sksa_train.train.sizing.flops import Work
from sksa_train.train.sizing.silent_mesh import silent_mesh
from tests.parallel.published import published_job

LENGTHS = [1536, 448, 64]
C, W, G, B, L, BUDGET, J, E, WIDTH = 8, 16, 4, 4, 64, 256, 4, 64, 128
MODEL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "summary": {"window_chunks": W, "group_size": G},
    "sksa": {"budget": BUDGET, "local_window": L, "heads": J, "head_dim": E, "query_rank": 64},
    "dsa": {"budget": BUDGET, "heads": J, "head_dim": E, "query_rank": 64},
}
MOE = {"experts": 64, "top_k": 4, "intermediate_size": 32, "layers": [1, 0]}
DISTILL = {"train": ["summary"], "losses": {"lm": 1, "distill_logits": 1, "distill_attention": 1}}
STAGES = {
    "dense": (["dense"] * 2, {}),
    "distill": (["ksa", "full"], DISTILL | {"model": {"summary": {"mix_coeff": 1}}}),
    "compress": (["cksa"] * 6, {"train": ["pooling"], "losses": {"lm": 1, "compress": 1}}),
    "warm-up": (["cksa", "sksa", "dsa"], {"attention": "dense", "losses": {"kl": 1}, "kl_rows": "all"}),
    "sampled warm-up": (["cksa", "sksa", "dsa"], {"attention": "dense", "losses": {"kl": 1}, "kl_rows": 1024}),
    "sparse": (["cksa", "sksa", "dsa"], {}),
    "experts": (["full", "ksa"], {"model": {"moe": MOE}}),
    "frozen experts": (["full", "ksa"], DISTILL | {"model": {"moe": MOE}}),
}


def windowed_keys(t, pooled):
    far = [chunk for chunk in range(t // C) if chunk < t // C - W]
    whole_groups = len(far) // G if pooled else 0
    return (t + 1 - len(far) * C) + (len(far) - whole_groups * G) + whole_groups


def kernel_flops(kind, t, spec):
    """One query's. A pair costs two products of the heads' width going forward, and four going back."""
    losses, sparse = spec.losses, spec.attention == "sparse"
    keys, flops = windowed_keys(t, kind == "cksa") if "ksa" in kind and kind != "sksa" else t + 1, 0
    if kind in ("sksa", "dsa"):
        size, window = (B, L) if kind == "sksa" else (1, 0)
        blocks = len(range(size - 1, t - window + 1, size))  # by their last tokens
        chosen = min(blocks, BUDGET // size) if sparse else blocks
        keys -= (blocks - chosen) * size
        # Selection scores all blocks. The KL scores the chosen ones, both ways, beside the teacher's QK.
        share = spec.kl_rows / sum(LENGTHS) if isinstance(spec.kl_rows, int) else 1
        flops += 2 * J * E * blocks * sparse + share * chosen * (6 * J * E + 2 * WIDTH * size)
    without_gradient = (t + 1 if losses.distill_logits else 0) + (windowed_keys(t, False) if losses.compress else 0)
    return flops + 2 * WIDTH * (keys * (6 if losses.lm else 2) + 2 * without_gradient)


@pytest.mark.parametrize("name", STAGES)
def test_flops_agree_with_an_independent_count(name):
    layers, settings = STAGES[name]
    job = published_job(layers, sum(LENGTHS), settings, MODEL, recompute=False)
    stage = job.stages[0]
    with silent_mesh(1, 1) as (mesh, _), FlopCounterMode(display=False) as products:  # kernels do not run on meta
        MicroBatch(job.recipe, stage, mesh, torch.bfloat16, LENGTHS).train(measure_lm=False)
    kernels = sum(kernel_flops(kind, t, stage.spec) for kind in layers for length in LENGTHS for t in range(length))
    if stage.config.expert_layers:  # one layer's grouped products, which do not run either
        tokens, rows = sum(LENGTHS), sum(LENGTHS) * (1 + 1 / C)
        passes = 3 * rows if "backbone" in stage.trained else 2 * rows + tokens  # or no weight gradient, but a teacher
        kernels += passes * MOE["top_k"] * 3 * 2 * MODEL["hidden_size"] * MOE["intermediate_size"]
    assert 0.1 < kernels / products.get_total_flops() < 10  # so that a mistake in either part shows
    assert Work(stage)(np.array(LENGTHS)) == pytest.approx(products.get_total_flops() + kernels, rel=0.02)
