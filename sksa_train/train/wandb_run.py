"""One wandb run over all of a job's launches. Whatever goes wrong with it, training goes on."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sksa_train.parallel.rank_zero import say
from sksa_train.train.recipe import Recipe

_UPLOAD_SECONDS = 120  # at the end; by default wandb waits for an unreachable server for ever


class WandbRun:
    def __init__(self, recipe: Recipe, run_id: str) -> None:
        self._run: Any = None
        self._next_row = 0
        mode = recipe.wandb.mode or os.environ.get("WANDB_MODE") or "offline"
        self._on = mode != "disabled"
        self._try(lambda: self._start(recipe, run_id, mode))

    def _start(self, recipe: Recipe, run_id: str, mode: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._run = wandb.init(
            id=run_id,
            project=recipe.wandb.project,
            name=recipe.wandb.name or Path(recipe.output_dir).resolve().name,
            dir=recipe.output_dir,
            config=recipe.model_dump(mode="json"),
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", finish_timeout=_UPLOAD_SECONDS),
        )
        self._run.define_metric("*", step_metric="step")
        self._next_row = self._run.step

    def log(self, line: Mapping[str, Any]) -> None:
        # wandb drops a row below its own count, as a replayed step would be. The charts' axis is our `step`.
        row = max(line["step"], self._next_row)
        self._next_row = row + 1
        self._try(lambda: self._run.log(dict(line), step=row, commit=True))

    def close(self, failed: bool) -> None:
        self._on = self._run is not None  # keep what was logged before a failure
        self._try(lambda: self._run.finish(exit_code=int(failed)))

    def _try(self, action: Callable[[], None]) -> None:
        try:
            if self._on:
                action()
        except Exception as error:
            self._on = False
            say(f"wandb failed, and is off for the rest of this launch: {error}")
