"""What a run reports: a progress line, `metrics.jsonl` and one wandb run. Rank 0 alone does so."""

import json
import math
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sksa_train.model.attention.route_quality import RouteQuality, Ties
from sksa_train.parallel.rank_zero import say
from sksa_train.recipe.schema import Recipe
from sksa_train.train.logging.wandb_run import WandbRun
from sksa_train.train.losses.registry import LOSSES
from sksa_train.train.run_folder import METRICS, UNDONE_METRICS, replace_file

Line = dict[str, Any]
_SHOWN = {
    **{f"{loss.name}_loss": loss.shown_as for loss in LOSSES},
    "busiest_expert": "busiest expert {:.2f}x",
    "captured_mass": "mass {:.3f}",
    "grad_norm": "grad {:.2f}",
    "lr": "lr {:.1e}",
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "mfu {:.1%}",
    "memory_gib": "{:.1f} GiB",
}


def loss_values(totals: Mapping[str, list[float]]) -> Line:
    """Losses as they are; route quality, ties and expert load per layer, and as means over the layers."""
    line: Line = {}
    by_layer: dict[str, Line] = defaultdict(dict)
    figures: dict[str, Callable[[list[float]], Line]]
    figures = {"routes": _route_figures, "ties": _tie_figures, "experts": _load_figures}
    for name, values in totals.items():
        kind, _, layer = name.partition("/")
        if not layer:
            line[name] = values[0]
        elif any(values):
            for figure, value in figures[kind](values).items():
                by_layer[figure][f"{figure}/layer_{layer}"] = value
    for figure, layers in by_layer.items():
        line |= {figure: float(np.mean(list(layers.values())))} | layers
    return line


def _route_figures(sums: list[float]) -> Line:
    rows, *others = sums
    return {field: value / rows for field, value in zip(RouteQuality._fields[1:], others, strict=True)}


def _tie_figures(sums: list[float]) -> Line:
    ties = Ties(*sums)
    return {"tied_rows": ties.tied / ties.rows}


def ties_by_layer(totals: Mapping[str, list[float]]) -> dict[int, Ties]:
    """Of the layers that had rows to judge by."""
    found = {int(name.removeprefix("ties/")): Ties(*x) for name, x in totals.items() if name.startswith("ties/")}
    return {layer: ties for layer, ties in found.items() if ties.rows}


def _load_figures(rows: list[float]) -> Line:
    """The busiest expert's rows over the mean, and how many experts got none."""
    return {"busiest_expert": max(rows) * len(rows) / sum(rows), "idle_experts": rows.count(0)}


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_metrics(folder: Path) -> list[Line]:
    """The whole lines: a killed run can leave half of one, and a crashed machine a block of zeros."""
    lines = []
    for text in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text.lstrip(b"\0")))
    return lines


def progress_line(line: Line, last_step: int) -> str:
    parts = [f"step {line['step']:>{len(str(last_step))}}/{last_step}", line["stage"]]
    parts += [form.format(line[key]) for key, form in _SHOWN.items() if key in line]
    parts.append(f"eta {timedelta(seconds=round(line['eta_s']))}")
    if line.get("skipped"):
        parts.append("SKIPPED: non-finite gradient")
    if dead := line.get("dead_indexers"):
        parts.append(f"DEAD indexers: layer {', '.join(map(str, dead))}")
    for kind in ("dense", "sparse"):
        if (loss := line.get(f"held_out_loss_{kind}")) is not None:
            parts.append(f"held-out {kind} {loss:.4f}")
    return "  ".join(parts)


class Reporter:
    def __init__(self, recipe: Recipe, run_id: str, resumed_step: int, last_step: int) -> None:
        self.folder, self.last_step = Path(recipe.output_dir), last_step
        # Steps after the checkpoint will be trained and logged again.
        lines = read_metrics(self.folder)
        if undone := [line for line in lines if line["step"] > resumed_step]:
            _append(self.folder / UNDONE_METRICS, undone)
        replace_file(self.folder / METRICS, "".join(_as_json(line) for line in lines if line["step"] <= resumed_step))
        self.wandb = WandbRun(recipe, run_id)

    def report(self, line: Line) -> None:
        say(progress_line(line, self.last_step))
        _append(self.folder / METRICS, [line])
        self.wandb.log(line)


def _append(path: Path, lines: list[Line]) -> None:
    with path.open("a") as file:
        file.writelines(map(_as_json, lines))


def _as_json(line: Line) -> str:
    """JSON has no infinity or NaN; they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
    return json.dumps(finite) + "\n"
