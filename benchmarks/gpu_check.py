"""Everything that needs a GPU, in under 8 minutes and with no network: tests, tuning and the speed table.

Each part runs in a process of its own, so a crash or a hang loses only the rows that it had not reached.

    python -m benchmarks.gpu_check [--parts attention indexer] [--seconds 900]
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.table import Table

from sksa_train.ops.runtime.launch import TUNED_FOLDER

ROOT = Path(__file__).parents[1]
# Shares of the time. What a part leaves goes to those after it.
SHARES = {
    "tests": 55,
    "compiling": 55,
    "tuning": 60,
    "attention": 50,
    "indexer": 40,
    "int8": 35,
    "step": 120,
    "windowed_flex": 30,
    "sparse_flex": 55,
}
_COLUMNS = ("ms", "baseline", "baseline_ms", "ratio", "target", "union_factor", "key_union_factor", "error")
Row = dict[str, Any]


def run_part(name: str, command: list[str], log: Path, seconds: float, environment: dict[str, str]) -> list[Row]:
    """The rows that the command logged, each in its last state, and one more if it did not end well."""
    log.touch()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            code = process.wait(seconds)
            output.seek(0)
            ending = {"status": "failed", "reason": f"exit code {code}\n{output.read()[-3000:]}"} if code else None
        except subprocess.TimeoutExpired:
            ending = {"status": "not measured", "reason": f"stopped after {seconds:.0f} s"}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its test and compiler processes
            process.wait()
    whole_lines = log.read_text().split("\n")[:-1]
    rows = {row["name"]: row for row in map(json.loads, whole_lines)}
    return [*rows.values(), *([{"name": f"The rest of part {name}"} | ending] if ending else [])]


def show(rows: list[Row]) -> None:
    table = Table("work", "status", *(name.replace("_", " ") for name in _COLUMNS), box=None)
    for row in rows:
        cells = (row.get(name) for name in _COLUMNS)
        texts = (
            "" if x is None else x if isinstance(x, str) else f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in cells
        )
        table.add_row(row["name"], row["status"], *texts)
    Console(width=200).print(table)
    for row in rows:
        if "reason" in row:
            print(f"\n{row['name']}: {row['reason']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--seconds", type=float, default=465, help="for all parts together")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results", help="a folder")
    parser.add_argument("--tiny", action="store_true", help="try this script on a CPU; its times mean nothing")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Install its CUDA build, or try this script on the CPU with --tiny")

    # Settings that won in the interpreter must never reach a real run.
    tuned = arguments.output.resolve() / "tuned" if arguments.tiny else TUNED_FOLDER
    environment = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(arguments.tiny))}
    environment |= (
        {"CUDA_VISIBLE_DEVICES": ""} if arguments.tiny else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    )
    device = "interpreter" if arguments.tiny else torch.cuda.get_device_name()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{re.sub('[^a-z0-9]+', '-', device.lower())}.json"
    # Parts that are not run again keep their rows, with the versions that they ran on.
    results = json.loads(path.read_bytes()) if path.exists() else {"device": device, "parts": {}}
    versions = {"torch": torch.__version__, "triton": triton.__version__}

    deadline, rows = time.monotonic() + arguments.seconds, []
    waiting = [name for name in SHARES if name in arguments.parts]
    with tempfile.TemporaryDirectory() as scratch:
        for index, name in enumerate(waiting):
            start, log = time.monotonic(), Path(scratch) / name
            seconds = max(0, deadline - start) * SHARES[name] / sum(SHARES[later] for later in waiting[index:])
            print(f"{name}: up to {seconds:.0f} s", flush=True)
            size = "tiny" if arguments.tiny else "published"
            command = [sys.executable, "-m", "benchmarks.gpu.parts", name, size, str(log), str(tuned)]
            found = run_part(name, command, log, seconds, environment)
            results["parts"][name] = versions | {"seconds": round(time.monotonic() - start), "rows": found}
            path.write_text(json.dumps(results, indent=1) + "\n")
            rows += found
    show(rows)
    print(f"\nResults are in {path}, and the best settings in {tuned}.")
    return int(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
