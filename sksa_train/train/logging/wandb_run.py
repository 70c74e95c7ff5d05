"""One wandb run over all of a job's launches. Whatever goes wrong with it, training goes on."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sksa_train.parallel.rank_zero import say
from sksa_train.recipe.schema import Recipe

_UPLOAD_SECONDS = 120  # at the end; by default wandb waits for an unreachable server for ever


class WandbRun:
    def __init__(self, recipe: Recipe, run_id: str) -> None:
        self._recipe, self._id = recipe, run_id
        self._mode: Any = recipe.wandb.mode or os.environ.get("WANDB_MODE") or "offline"
        self._run: Any = None
        self._next_row, self._may_restart = 0, True
        if self._mode != "disabled":
            self._try(self._start)

    def _start(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        recipe = self._recipe
        self._run = wandb.init(
            id=self._id,
            project=recipe.wandb.project,
            name=recipe.wandb.name or Path(recipe.output_dir).resolve().name,
            dir=recipe.output_dir,
            config=recipe.model_dump(mode="json"),
            mode=self._mode,
            resume="allow" if self._mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True, console="off", finish_timeout=_UPLOAD_SECONDS, finish_timeout_raises=True
            ),
        )
        self._run.define_metric("*", step_metric="step")
        self._next_row = self._run.step

    def log(self, line: Mapping[str, Any]) -> None:
        if self._run is not None:
            self._try(lambda: self._log(line))

    def _log(self, line: Mapping[str, Any]) -> None:
        # wandb drops a row below its own count, as a replayed step would be. The charts' axis is our `step`.
        row = max(line["step"], self._next_row)
        try:
            self._run.log(dict(line), step=row, commit=True)
            self._next_row = row + 1
        except Exception:
            if not self._may_restart:
                raise
            # A scheduler's SIGTERM also ends wandb's process, while we still have a step to log.
            self._may_restart = False
            self._shut_down()
            self._start()
            self._log(line)

    def close(self, failed: bool) -> None:
        if self._run is not None:
            self._try(lambda: self._finish(failed))

    def _finish(self, failed: bool) -> None:
        folder = Path(self._run.dir).parent
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            say(f"wandb's upload did not end in time; `wandb sync {folder}` sends the rest")

    def _shut_down(self) -> None:
        """It keeps what was logged. Left to wandb's exit hook, a process that is gone would cost a traceback."""
        self._run = None
        with suppress(Exception, SystemExit):
            import wandb

            wandb.teardown()

    def _try(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._shut_down()
            say(f"wandb failed, and is off for the rest of this launch: {error}")
