"""The parts that go through the trainer, and so need its packages."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks import conversion
from benchmarks.gpu.table import Result, Rows
from benchmarks.gpu.workload import Scale

_BRIEFLY = [f"stages.{x}.{y}" for x in ("pretrain", "warmup", "sparse") for y in ("steps=4", "warmup=0", "decay=0")]


def _demo(scale: Scale) -> Result:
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


def demo_rows(scale: Scale) -> Rows:
    yield "Training demo", partial(_demo, scale)


def _conversion(method: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        pairs = conversion.convert(method, Path(folder), conversion.ON_A_GPU)
    return {"error": conversion.worst_gap(pairs), "losses": pairs}


def conversion_rows(scale: Scale) -> Rows:
    return ((f"SmolLM2-135M to {method}", partial(_conversion, method)) for method in conversion.METHODS)
