"""Runs one part of `gpu_check` and appends its rows to a file, first empty and then each as it ends."""

import gc
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

from benchmarks.gpu import decoding, inference, int8, mla, step, table, training, tuning
from benchmarks.gpu.table import Result, Rows
from benchmarks.gpu.workload import PUBLISHED, TINY, Scale

# By name, the files and the tests of them. Each line is a process of its own.
TESTS = {
    "attention in bf16": ("ops/test_attention", "bfloat16 and triton and False"),
    "deterministic attention in bf16": ("ops/test_attention", "bfloat16 and triton and True"),
    "rows that keep everything, and other widths": ("ops/test_attention", "triton and (everything or width)"),
    "the KL in bf16": ("ops/test_kl", "bfloat16 and triton"),
    "one wide key": ("ops/test_latent", "(triton and 16) or fixed"),
    "selection": ("ops/test_select", "triton and not float32 and not torch.float16"),
    "a decoding step": ("ops/test_step", "(triton and not float32 and not torch.float16) or graph"),
    "offsets past 2^31": ("ops/test_offsets", ""),
    "slabs of attention": ("ops/test_slabs", "attention"),
    "other slabs": ("ops/test_slabs", "not attention"),
    "whole models": ("model/test_decoder", "triton and (published or MLA)"),
    "the cache": ("model/test_cache", "triton or kernels"),
    "pages, and a step in a CUDA graph": ("serve/test_pages", "triton or graph"),
    "int8 operators": ("ops/test_int8", "triton and not torch.float16"),
    "int8 models": ("model/layers/test_int8", "triton and not torch.float16"),
    "the start-of-run check": ("ops/test_self_check", ""),
}


def _run_tests(file: str, chosen: str, *options: str) -> Result:
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", *options]
    done = subprocess.run([*command, f"tests/{file}.py", "-k", chosen], capture_output=True, text=True)
    if done.returncode:
        raise AssertionError((done.stdout + done.stderr)[-3000:])
    return {"summary": done.stdout.splitlines()[-1]}


def _test_rows(scale: Scale) -> Rows:
    """Nearly all their time goes into compiling, so they run side by side."""
    tests: dict[str, tuple[str, ...]] = dict(TESTS)
    if scale is TINY:  # one runs, and the others must import
        tests = {"offsets past 2^31": ("ops/test_offsets", "index_keys")}
        tests["imports"] = (
            *TESTS["selection"][:1],
            "",
            "--collect-only",
            *{f"tests/{x}.py" for x, _ in TESTS.values()},
        )
    pool = ThreadPoolExecutor(os.cpu_count())
    return ((f"Tests: {name}", pool.submit(_run_tests, *arguments)) for name, arguments in tests.items())


def _compile_rows(scale: Scale) -> Rows:
    """Fills the compilers' disk caches on all cores. One after another, compiling would take minutes."""
    variants = dict.fromkeys(x for work in table.indexed_workloads(scale) for x in tuning.variants_of(work))
    chosen = [x for x in variants if scale is not TINY or x.operator == "selection"]
    pool = ProcessPoolExecutor(1 if scale is TINY else min(len(chosen), os.cpu_count() or 1), get_context("spawn"))
    return ((f"Compiling {x.operator} {x.arguments}", pool.submit(tuning.compile_candidates, scale, x)) for x in chosen)


PARTS = {
    "tests": _test_rows,
    "compiling": _compile_rows,
    "tuning": tuning.tuning_rows,
    "attention": table.attention_rows,
    "indexer": table.indexer_rows,
    "mla": mla.mla_rows,
    "decoding": decoding.decoding_rows,
    "inference": inference.inference_rows,
    "training": training.training_rows,
    "step": step.step_rows,
    "int8": lambda scale: chain(tuning.int8_tuning_rows(scale), int8.int8_rows(scale)),
    "flex": table.flex_rows,
}


def run_rows(rows: Rows, log: Path) -> None:
    def record(name: str, result: Result) -> None:
        with log.open("a") as file:
            file.write(json.dumps({"name": name} | result) + "\n")

    planned = list(rows)
    for name, _ in planned:
        record(name, {"status": "not measured"})
    started = {x: name for name, x in planned if isinstance(x, Future)}
    finishing = ((started[x], x.result) for x in as_completed(started))
    for name, measure in chain(((name, x) for name, x in planned if x not in started), finishing):
        try:
            record(name, {"status": "ok"} | measure())
        except Exception:
            record(name, {"status": "failed", "reason": traceback.format_exc()[-3000:]})
        gc.collect()


if __name__ == "__main__":
    part, size, log = sys.argv[1:]
    run_rows(PARTS[part](TINY if size == "tiny" else PUBLISHED), Path(log))
