"""What a run reports: a progress line, `metrics.jsonl` and one wandb run. Rank 0 alone does so."""

import json
import math
import os
import resource
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sksa_train.model.indexer_loss import RouteQuality
from sksa_train.train.recipe import Recipe

METRICS = "metrics.jsonl"
Line = dict[str, Any]
_SHOWN = {
    "lm_loss": "lm {:.4f}",
    "kl_loss": "kl {:.4f}",
    "distill_logits_loss": "logits {:.4f}",
    "distill_attention_loss": "attention {:.2e}",
    "compress_loss": "compress {:.2e}",
    "captured_mass": "mass {:.3f}",
    "grad_norm": "grad {:.2f}",
    "lr": "lr {:.1e}",
    "tokens_per_s": "{:,.0f} tok/s",
    "mfu": "mfu {:.1%}",
    "memory_gib": "{:.1f} GiB",
}


def loss_values(totals: Mapping[str, list[float]]) -> Line:
    """Losses as they are; route quality as means per layer, and over the layers."""
    line: Line = {name: values[0] for name, values in totals.items() if not name.startswith("routes/")}
    layers = {name.removeprefix("routes/"): RouteQuality(*x) for name, x in totals.items() if name not in line and x[0]}
    for field in RouteQuality._fields[1:] if layers else ():
        means = {f"{field}/layer_{layer}": getattr(sums, field) / sums.rows for layer, sums in layers.items()}
        line |= {field: float(np.mean(list(means.values())))} | means
    return line


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_metrics(folder: Path) -> list[Line]:
    """The whole lines: a killed run can leave half of one."""
    text = (folder / METRICS).read_bytes() if (folder / METRICS).exists() else b""
    return [json.loads(line) for line in text.split(b"\n")[:-1] if line.strip()]


def progress_line(line: Line, last_step: int) -> str:
    parts = [f"step {line['step']:>{len(str(last_step))}}/{last_step}", line["stage"]]
    parts += [form.format(line[key]) for key, form in _SHOWN.items() if key in line]
    parts.append(f"eta {timedelta(seconds=round(line['eta_s']))}")
    if line.get("skipped"):
        parts.append("SKIPPED: non-finite gradient")
    for kind in ("dense", "sparse"):
        if (loss := line.get(f"held_out_loss_{kind}")) is not None:
            parts.append(f"held-out {kind} {loss:.4f}")
    return "  ".join(parts)


class Reporter:
    def __init__(
        self, recipe: Recipe, run_id: str, resumed_step: int, last_step: int, say: Callable[[str], None]
    ) -> None:
        self.folder, self.last_step, self.say = Path(recipe.output_dir), last_step, say
        # Steps after the checkpoint will be trained and logged again.
        kept = self.folder / f"{METRICS}.partial"
        kept.write_text("".join(_as_json(line) for line in read_metrics(self.folder) if line["step"] <= resumed_step))
        kept.replace(self.folder / METRICS)
        self._wandb: Any = None
        mode = recipe.wandb.mode or os.environ.get("WANDB_MODE", "offline")
        if mode != "disabled":
            self._try_wandb(lambda: self._start_wandb(recipe, run_id, mode))

    def _start_wandb(self, recipe: Recipe, run_id: str, mode: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb = wandb.init(
            id=run_id,
            project=recipe.wandb.project,
            name=recipe.wandb.name or self.folder.resolve().name,
            dir=self.folder,
            config=recipe.model_dump(mode="json"),
            mode=mode,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(silent=True, console="off"),
        )
        # Our own axis: wandb drops whatever is logged below its step, as a replay would be.
        self._wandb.define_metric("*", step_metric="step")

    def _try_wandb(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # whatever went wrong there, weeks of training matter more
            self._wandb = None
            self.say(f"wandb failed, and is off for the rest of this launch: {error}")

    def report(self, line: Line) -> None:
        self.say(progress_line(line, self.last_step))
        with (self.folder / METRICS).open("a") as file:
            file.write(_as_json(line))
        if self._wandb:
            self._try_wandb(lambda: self._wandb.log(line))

    def close(self) -> None:
        if self._wandb:
            self._try_wandb(self._wandb.finish)


def _as_json(line: Line) -> str:
    """JSON has no infinity or NaN; they become null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
    return json.dumps(finite) + "\n"
