"""Runs one part of `gpu_check` and appends its rows to a file, first empty and then each as it ends."""

import gc
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.gpu import int8, sweep, table
from benchmarks.gpu.table import Result, Rows
from benchmarks.gpu.workload import PUBLISHED, TINY, Scale
from sksa_train.ops.runtime import launch

_TESTS = {
    "offsets past 2^31": ["tests/ops/test_offsets.py"],  # one at a time: each takes much of the memory
    "bf16": ["-n4", "-k", "bfloat16 and triton", *(f"tests/ops/test_{x}.py" for x in ("attention", "kl", "select"))],
    "whole models": ["-n4", "-k", "triton or kernels", "tests/hf/test_conformance.py", "tests/model/test_cache.py"],
    "int8": ["-n4", "-k", "triton and not torch.float16", *(f"tests/{x}/test_int8.py" for x in ("ops", "model"))],
    "slabs": ["-n4", "tests/ops/test_slabs.py"],
    "start-of-run check": ["-n2", "tests/train/test_kernel_check.py"],
}


def _finish(tests: subprocess.Popen[str]) -> Result:
    output = tests.communicate()[0]
    if tests.returncode:
        raise AssertionError(output[-3000:])
    return {"summary": next(line for line in output.splitlines() if " passed" in line)}


def _test_rows(scale: Scale) -> Rows:
    """Nearly all their time goes into compiling, so they run side by side."""
    selections = _TESTS
    if scale is TINY:
        selections = {"offsets past 2^31": ["tests/ops/test_offsets.py", "-k", "index_keys"]}
    for name, arguments in selections.items():
        command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", *arguments]
        tests = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        yield f"Tests: {name}", partial(_finish, tests)


def _compile_rows(scale: Scale) -> Rows:
    """Fills the compilers' disk caches on all cores. One after another, compiling would take minutes."""
    jobs = {
        f"FlexAttention for {layer} {heads.query}/{heads.kv}": partial(table.compile_flex, scale, heads, layer)
        for layer in ("S-KSA", "C-KSA", "KSA")
        for heads in scale.heads
    }
    jobs |= {name: partial(sweep.compile_candidates, scale, name) for name in sweep.CANDIDATES}
    names = ["FlexAttention for KSA 2/1", "span_forward"] if scale is TINY else list(jobs)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process would start a pool of its own
    pool = ProcessPoolExecutor(1 if scale is TINY else min(len(names), os.cpu_count() or 1), get_context("spawn"))
    return ((f"Compiling {name}", pool.submit(jobs[name]).result) for name in names)


def _step_rows(scale: Scale) -> Rows:
    from benchmarks.gpu.step import step_rows  # transformers takes seconds to import

    return step_rows(scale)


PARTS = {
    "tests": _test_rows,
    "compiling": _compile_rows,
    "tuning": lambda scale: sweep.sweep_rows(scale, launch.TUNED_FOLDER),
    "attention": table.attention_rows,
    "indexer": table.indexer_rows,
    "int8": int8.int8_rows,
    "step": _step_rows,
    "sparse_flex": table.sparse_flex_rows,
    "windowed_flex": table.windowed_flex_rows,
}


def run_rows(rows: Rows, log: Path) -> None:
    def record(name: str, result: Result) -> None:
        with log.open("a") as file:
            file.write(json.dumps({"name": name} | result) + "\n")

    planned = list(rows)
    for name, _ in planned:
        record(name, {"status": "not measured"})
    for name, measure in planned:
        try:
            record(name, {"status": "ok"} | measure())
        except Exception:
            record(name, {"status": "failed", "reason": traceback.format_exc()[-3000:]})
        launch.tuned_settings.cache_clear()
        gc.collect()


if __name__ == "__main__":
    part, size, log, tuned_folder = sys.argv[1:]
    launch.TUNED_FOLDER = Path(tuned_folder)
    run_rows(PARTS[part](TINY if size == "tiny" else PUBLISHED), Path(log))
