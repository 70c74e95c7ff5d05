"""Stages at the published widths, which cost nothing on the meta device."""

from sksa_train.recipe.schema import Recipe
from sksa_train.train.planning.job import plan_job

HEADS, KV_HEADS, HEAD_DIM, CHUNK, WINDOW, GROUP = 32, 8, 128, 8, 128, 32
MODEL = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "summary": {"chunk_size": CHUNK, "window_chunks": WINDOW, "group_size": GROUP},
}


def published_job(layers, seq_len=131072, stage=None, model=None, **settings):
    """One stage of Qwen3-4B's widths: sparse if a layer has an indexer."""
    indexed = {"attention": "sparse", "losses": {"lm": 1, "kl": 1}} if {"sksa", "dsa"} & set(layers) else {}
    recipe = {
        "output_dir": "unused",
        "data": {"train": "absent"},
        "seq_len": seq_len,
        "batch_size": 32,
        "model": MODEL | {"layers": layers, "num_hidden_layers": len(layers)} | (model or {}),
        "stages": [{"name": "only", "steps": 1, "lr": 1e-4} | indexed | (stage or {})],
    }
    return plan_job(Recipe(**recipe | settings))
