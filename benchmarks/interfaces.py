"""Every command and public function, on a small input and on one ten times its size.

    python -m benchmarks.interfaces [NAME ...]

A name such as `train` selects the rows that start with it. Commands are real processes, start-up included.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.workloads import commands, functions

GROWTH = 10


def _time(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 1 else f"{seconds:.1f} s"


def main() -> None:
    rows = {row.name: row for row in (*commands.ROWS, *functions.ROWS)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(rows))
    parser.add_argument("--cpu-time", action="store_true", help="in place of the clock, on a machine that is busy")
    options = parser.parse_args()
    for name in options.names:
        if not any(row.startswith(name) for row in rows):
            parser.error(f"no row starts with {name}")
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", WANDB_MODE="offline", CUDA_VISIBLE_DEVICES=""
    )

    print(f"| Row | What grows | Small | {GROWTH} times that | Growth | Peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, row in rows.items():
            if not name.startswith(tuple(options.names) or ""):
                continue
            sizes = [row.size, GROWTH * row.size] if row.size else [0]
            costs = [row.measure(Path(scratch), size) for size in sizes]
            seconds = [cost.cpu_seconds if options.cpu_time else cost.seconds for cost in costs]
            large = [_time(seconds[1]), f"{seconds[1] / seconds[0]:.1f}x"] if row.size else ["", ""]
            grows = f"{row.size:,} {row.unit}" if row.size else ""
            memory = " to ".join(f"{cost.peak_bytes / 2**20:,.0f}" for cost in costs if cost.peak_bytes)
            print(f"| `{name}` |", " | ".join([grows, _time(seconds[0]), *large, memory]), "|", flush=True)


if __name__ == "__main__":
    main()
