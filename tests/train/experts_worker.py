"""The jobs of test_experts.py, run by each of four ranks: `experts_worker ROOT OVERRIDE...`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from sksa_train.parallel.rank_zero import on_rank_zero
from sksa_train.train.startup import start
from tests.train.faults import SMALL, as_if_large, bad_gradient, copy_run
from tests.train.jobs import EVERY_KIND, train_here

SMALL_MOE = [
    SMALL,
    "model.moe={experts: 4, intermediate_size: 8}",
    "batch_size=4",
    "stages.lm.losses={lm: 1, balance: 0.5}",
]
SMALL_MOE += ["optimizer={betas: [0, 0.9], eps: 1.0e-2, clip: 0.5}", "stop_after=4", "data.held_out=null"]
VARIANTS = {
    "every kind": [
        EVERY_KIND,
        "model.moe={experts: 8, top_k: 3, intermediate_size: 12, renormalize: false, layers: [1, 1, 0]}",
        "stages.sparse.losses={lm: 1, kl: 0.5, balance: 2}",
        "stop_after=5",
    ],
    "small": [*SMALL_MOE, "model.sksa.start=backbone", "stop_after=5"],  # the last step has frozen experts
    # Routers start at zero, so every row first picks experts 0 and 1. Three chunks leave one of four ranks no rows.
    "idle": [*SMALL_MOE, "seq_len=24", "batch_size=1", "stop_after=2"],
    # Every row takes every expert: under tp, bf16 rounds otherwise, and a row that changed experts would change much.
    "bf16": [*SMALL_MOE, "model.moe.top_k=4", "dtype=bfloat16", "stop_after=3", "checkpoint.every=9"],
}
LAYOUTS = {
    "cp2-tp2-ep2": ("every kind", "parallel.cp=2 parallel.tp=2 parallel.ep=2 micro_batch_size=4"),
    "dp2-cp2-ep2-zero1": ("small", "parallel.cp=2 parallel.ep=2 parallel.zero=1 micro_batch_size=2"),
    "dp4-ep2": ("small", "parallel.ep=2 recompute=false"),
    "dp2-tp2-zero3": ("small", "parallel.tp=2 parallel.zero=3"),
    "cp4-ep4": ("idle", "parallel.cp=4 parallel.ep=4"),
}
# ZeRO-1 is another optimiser class in bf16.
BF16_LAYOUTS = {
    "bf16-tp2-zero1": "parallel.tp=2 parallel.zero=1 micro_batch_size=2",
    "bf16-dp4-zero1": "parallel.zero=1",
    "bf16-dp4": "",
}


def train(root, name, variant, corpus, *overrides):
    real = start.starting_value
    zero_routers = patch.object(start, "starting_value", lambda key, *rest: real(key, *rest) * (".gate." not in key))
    recipe, *settings = VARIANTS[variant]
    with zero_routers if variant == "idle" else nullcontext():
        train_here(recipe, f"output_dir={root / name}", *corpus, *settings, *overrides)


def main(root, corpus):
    for name, (variant, layout) in LAYOUTS.items():
        with as_if_large() if name in ("dp4-ep2", "dp2-tp2-zero3") else nullcontext():
            train(root, name, variant, corpus, *layout.split())
    on_rank_zero(lambda: copy_run(root / "dp4-ep2", root / "resumed", 2))
    train(root, "resumed", "small", corpus, "parallel.ep=4", "stop_after=3")
    train(root, "resumed", "small", corpus, "parallel.tp=2")
    for name, layout in BF16_LAYOUTS.items():
        with bad_gradient({2}, rank=3, part="experts.down_proj"):
            train(root, name, "bf16", corpus, "parallel.ep=2", *layout.split())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
