"""The part that goes through the trainer, and so needs its packages."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks import conversion
from benchmarks.gpu.table import Result, Rows
from benchmarks.gpu.workload import Scale
from benchmarks.routes import MODEL

_CONVERSION = conversion.Size(layers=8, tokens=1024, steps=3)  # the twins' run is on the CPU
_BRIEFLY = [f"stages.{x}.{y}" for x in ("pretrain", "warmup", "sparse") for y in ("steps=4", "warmup=0", "decay=0")]


def demo(scale: Scale) -> Result:
    on_gpu = scale.device.type == "cuda"
    ranks = min(2, torch.cuda.device_count()) if on_gpu else 1
    changes = ["dtype=bfloat16", "compile=true"] if on_gpu else [*_BRIEFLY, "seq_len=256", "eval.samples=1"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sksa_train", "launch", "--ranks", str(ranks), "train", "demo"]
        changes += [f"output_dir={json.dumps(folder)}", f"parallel.cp={ranks}", "wandb.mode=disabled"]
        done = subprocess.run([*command, *changes], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise AssertionError(done.stdout[-3000:])
        first, *_, last = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    if not last["held_out_loss_sparse"] < first["lm_loss"]:
        raise AssertionError(f"the model learned nothing: {first}, then {last}")
    return {"ranks": ranks, "first": first, "last": last}


def _conversion(method: str, scale: Scale) -> Result:
    from huggingface_hub import try_to_load_from_cache

    if scale.device.type != "cuda" or not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str):
        reason = f"it needs a GPU and a downloaded {MODEL}; `python -m benchmarks.conversion` needs neither"
        return {"status": "skipped", "reason": reason}
    with tempfile.TemporaryDirectory() as folder:
        pairs = conversion.convert(method, Path(folder), _CONVERSION)
    return {"error": conversion.worst_gap(pairs), "losses": pairs}


def training_rows(scale: Scale) -> Rows:
    """Most of their time is starting and compiling, so they run side by side."""
    jobs = {"Training demo": partial(demo, scale)}
    jobs |= {f"SmolLM2-135M to {method}": partial(_conversion, method, scale) for method in conversion.METHODS}
    pool = ProcessPoolExecutor(len(jobs) if scale.device.type == "cuda" else 1, get_context("spawn"), _tune_apart)
    return ((name, pool.submit(job)) for name, job in jobs.items())


def _tune_apart() -> None:
    """Times taken on a shared GPU must not reach the results."""
    os.environ["SKSA_TUNING_DIR"] = tempfile.gettempdir()
