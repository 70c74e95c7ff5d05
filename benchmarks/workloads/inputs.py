"""What the rows of `benchmarks.interfaces` share. Files are made once, in a scratch folder."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from benchmarks.timing import Cost, command_cost
from sksa_train.data.corpus import write_corpus

VOCABULARY = 257
_INDEXER = {"budget": 48, "heads": 3, "head_dim": 24, "query_rank": 40, "rope_dim": 8}
# Every kind of sparse layer, and experts. The widths are not those that anything was tuned on.
MODEL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 144,
    "intermediate_size": 400,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 2**19,
    "layers": ["ksa", "sksa", "cksa", "dsa"],
    "summary": {"window_chunks": 6, "group_size": 12},
    "sksa": _INDEXER | {"local_window": 24},
    "dsa": _INDEXER,
    "moe": {"experts": 6, "intermediate_size": 96, "layers": [0, 0, 1, 0]},
}


class Row(NamedTuple):
    name: str
    size: int  # the small one; 0 if nothing can grow
    unit: str
    measure: Callable[[Path, int], Cost]  # given the scratch folder and a size


@cache
def corpus(scratch: Path, document_length: int) -> Path:
    """Random bytes with no EOS, so a model that has seen them generates to the end."""
    prefix, shape = scratch / f"documents_of_{document_length}", (300_000 // document_length, document_length)
    write_corpus(prefix, np.random.default_rng(0).integers(32, 127, shape), VOCABULARY)
    return prefix


def recipe(scratch: Path, name: str, steps: int = 1, document_length: int = 30_000, **changes: object) -> Path:
    """An indexer warm-up, then `steps` sparse updates."""
    settings = {
        "output_dir": str(scratch / name),
        "tokenizer": "bytes",
        "data": {"train": str(corpus(scratch, document_length))},
        "seq_len": 360,
        "batch_size": 1,
        "checkpoint": {"every": 3},
        "log": {"every": 1},
        "model": MODEL,
        "stages": [
            {"name": "warmup", "losses": {"kl": 1}, "steps": 1, "lr": 1e-3},
            {"name": "sparse", "attention": "sparse", "losses": {"lm": 1, "kl": 1}, "steps": steps, "lr": 1e-3},
        ],
    }
    (path := scratch / f"{name}.yaml").write_text(yaml.safe_dump(settings | changes))
    return path


@cache
def trained(scratch: Path, layers: int) -> tuple[Path, Cost]:
    """A finished run, and what it cost."""
    path = recipe(scratch, f"run_of_{layers}_layers", model=MODEL | {"num_hidden_layers": layers})
    return path.with_suffix(""), command_cost("train", path)


def exported(scratch: Path, layers: int = 4) -> Path:
    return trained(scratch, layers)[0] / "export"


@cache
def quantised(scratch: Path, layers: int) -> tuple[Path, Cost]:
    """That run's int8 export, and what it cost."""
    out = scratch / f"int8_of_{layers}_layers"
    return out, command_cost("export", trained(scratch, layers)[0], out, "--quantize", "w8a8")
