"""Before a run trusts the Triton kernels, check them at its model's shapes."""

from collections.abc import Iterable
from importlib.metadata import version

import torch

from sksa_train.errors import UserError
from sksa_train.model.config import ModelConfig
from sksa_train.ops.runtime.self_check import HeadShape, IndexShape, KernelMismatch, SelfCheck


def check_kernels(
    configs: Iterable[ModelConfig], device: torch.device, dtype: torch.dtype, tp: int = 1, cp: int = 1
) -> None:
    """Compares the variants that these models launch with their twins, and raises `UserError` on a mismatch."""
    check = SelfCheck(device, dtype)
    # Dictionaries as ordered sets: layers and stages mostly ask for the same variants.
    attention: dict[tuple[HeadShape, int, bool, IndexShape | None, bool], None] = {}
    indexers: dict[tuple[HeadShape, IndexShape], None] = {}
    products: dict[tuple[int, int], None] = {}
    for config in configs:
        if config.expert_layers:
            # A Mixtral-sized check would take seconds on the CPU, so widths are capped, keeping their alignment.
            hidden, width = (min(n, 1024 + n % 8) for n in (config.hidden_size, config.moe.intermediate_size // tp))
            products[hidden, 2 * width] = products[width, hidden] = None
        whole = HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        own = HeadShape(whole.heads // tp, whole.kv_heads // tp, whole.dim)
        attention[own, 1, False, None, cp > 1] = None
        for _, window, group_size, indexer, _ in config.layer_specs:
            if window is not None:
                pooled = group_size > 1
                attention[own, 2 + pooled, pooled and config.summary.mass_correction, None, False] = None
            if indexer:
                sizes = (indexer.heads, indexer.head_dim, indexer.block_size, indexer.top_k, indexer.sink_blocks)
                index = IndexShape(*sizes, indexer.teacher_pooling)
                attention[own, int(indexer.local_window > 0), False, index, cp > 1] = indexers[whole, index] = None
    try:
        for variant in attention:
            check.attention(*variant)
        for whole, index in indexers:
            check.selection(index)
            check.kl(whole, index, sparse=False)
            check.kl(whole, index, sparse=True)
        for sizes_in_and_out in products:
            check.grouped_products(*sizes_in_and_out)
    except KernelMismatch as error:
        raise UserError(
            f"{error}. Training would be silently wrong. This is torch {torch.__version__} with triton "
            f"{version('triton')}: install the versions in tested-versions.txt, delete sksa_train/ops/tuned/ if it "
            "exists, and run `make gpu-check` on this GPU"
        ) from None
