"""Everything that needs a GPU, in under 8 minutes and with no network: tests, tuning and the speed table.

It runs from a bare checkout with torch, triton, transformers, safetensors, einops, numpy and pytest, and writes
only under --output. Each part is a process of its own, so a crash or a hang loses only the rows not yet reached.

    python -m benchmarks.gpu_check [--output DIR] [--parts attention indexer] [--seconds 900]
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
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# The most valuable first, with their shares of the time. What a part leaves goes to those after it.
SHARES = {
    "tests": 55,
    "compiling": 35,
    "tuning": 25,
    "attention": 45,
    "indexer": 35,
    "mla": 25,
    "decoding": 15,
    "inference": 45,
    "training": 135,
    "step": 105,
    "int8": 30,
    "flex": 200,  # only on request: compiling FlexAttention takes minutes
}
_TRAINERS_PACKAGES = ("deepspeed", "megatron", "pydantic", "matplotlib", "pyarrow", "typer", "xxhash")
# Where the libraries would write, if not told otherwise.
_CACHES = (
    *("TMPDIR", "TRITON_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "CUDA_CACHE_PATH", "HF_MODULES_CACHE", "MPLCONFIGDIR"),
    "HYPOTHESIS_STORAGE_DIRECTORY",
)
_COLUMNS = ("ms", "baseline", "baseline_ms", "ratio", "tflops", "target", "union_factor", "key_union_factor", "error")
Row = dict[str, Any]


def run_part(name: str, command: list[str], log: Path, seconds: float, environment: dict[str, str]) -> list[Row]:
    """The rows that the command logged, each in its last state, and one more if it did not end well."""
    log.touch()
    with tempfile.TemporaryFile("w+", errors="replace", dir=log.parent) as output:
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


def _table(header: list[str], rows: list[list[Any]]) -> str:
    def text(x: Any) -> str:
        return "" if x is None else x if isinstance(x, str) else f"{x:.0f}" if x >= 100 else f"{x:.3g}"

    cells = [header, ["---"] * len(header), *([text(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def report(rows: list[Row]) -> str:
    """In Markdown: the results, the time per kernel, and why rows have no result."""
    header = ["work", "status", *(name.replace("_", " ") for name in _COLUMNS)]
    results = _table(header, [[row["name"], row["status"], *map(row.get, _COLUMNS)] for row in rows])
    by_kernel = [
        [row["name"], kernel, ms, f"{ms / sum(times.values()):.0%}"]
        for row in rows
        if (times := row.get("kernel_ms"))
        for kernel, ms in sorted(times.items(), key=lambda item: -item[1])
    ]
    reasons = (f"{row['name']}:\n```\n{row['reason']}\n```\n" for row in rows if "reason" in row)
    return "\n".join([results, _table(["work", "kernel", "ms", "share"], by_kernel), *reasons])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=[name for name in SHARES if name != "flex"])
    parser.add_argument("--seconds", type=float, default=465, help="for all parts together")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results", help="a folder")
    parser.add_argument("--tiny", action="store_true", help="try this script on a CPU; its times mean nothing")
    arguments = parser.parse_args()
    deadline, output, tiny = time.monotonic() + arguments.seconds, arguments.output.resolve(), arguments.tiny
    sys.dont_write_bytecode = True
    import torch

    if not tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Install its CUDA build, or try this script on the CPU with --tiny")
    device = "interpreter" if tiny else torch.cuda.get_device_name()
    output.mkdir(parents=True, exist_ok=True)
    path = output / f"{re.sub('[^a-z0-9]+', '-', device.lower())}.json"
    # Parts that are not run again keep their rows, with the versions that they ran on.
    results = json.loads(path.read_bytes()) if path.exists() else {"device": device, "parts": {}}

    def save(name: str, rows: list[Row], seconds: float = 0) -> None:
        versions = {"torch": torch.__version__, "triton": version("triton")}
        results["parts"][name] = versions | {"seconds": round(seconds), "rows": rows}
        path.write_text(json.dumps(results, indent=1) + "\n")
        path.with_suffix(".md").write_text(report(rows_of(list(results["parts"]))))

    def rows_of(names: list[str]) -> list[Row]:
        return [row for name in SHARES if name in names for row in results["parts"][name]["rows"]]

    waiting = []
    for name in (name for name in SHARES if name in arguments.parts):
        if name == "training" and (absent := [x for x in _TRAINERS_PACKAGES if not find_spec(x)]):
            save(name, [{"name": "Training", "status": "skipped", "reason": f"it needs {', '.join(absent)}"}])
        else:
            waiting.append(name)
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        environment = dict.fromkeys(_CACHES, scratch) | {"SKSA_TUNING_DIR": str(output / "tuning")}
        environment |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1", "TRITON_INTERPRET": str(int(tiny))}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if tiny else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
        for index, name in enumerate(waiting):
            start, log = time.monotonic(), Path(scratch) / f"{name}.jsonl"
            seconds = max(0, deadline - start) * SHARES[name] / sum(SHARES[later] for later in waiting[index:])
            print(f"{name}: up to {seconds:.0f} s", flush=True)
            command = [sys.executable, "-m", "benchmarks.gpu.parts", name, "tiny" if tiny else "published", str(log)]
            save(name, run_part(name, command, log, seconds, environment), time.monotonic() - start)
    rows = rows_of(arguments.parts)
    print(f"\n{report(rows)}\nThis is in {path.with_suffix('.md')}, and the tuned settings are in {output / 'tuning'}.")
    return int(any(row["status"] not in ("ok", "skipped") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
