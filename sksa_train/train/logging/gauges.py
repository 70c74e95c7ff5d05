"""The values of a log line, reduced over all ranks."""

import time
from typing import Any

import torch

from sksa_train.parallel.mesh import from_all_ranks
from sksa_train.train.batches import Batch, Batches
from sksa_train.train.engine import Engine, Update
from sksa_train.train.logging.metrics import Line, loss_values, peak_memory, ties_by_layer
from sksa_train.train.planning.job import Job
from sksa_train.train.sizing.flops import peak_flops


class Gauges:
    """For one stage. Rates are over the steps since the last line. `group` is all ranks over gloo."""

    def __init__(self, job: Job, engine: Engine, batches: Batches, group: Any) -> None:
        self.job, self.engine, self.batches, self.group = job, engine, batches, group
        if engine.mesh.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(engine.mesh.device)
        self._restart()

    def _restart(self) -> None:
        self.tokens, self.flops, self.since = 0, 0.0, time.perf_counter()

    def count(self, batch: Batch) -> None:
        self.tokens += batch.counts.tokens
        self.flops += batch.flops

    def evaluates(self, step: int) -> bool:
        recipe = self.job.recipe
        due = step == self.engine.stage.last_step or bool(recipe.eval.every and step % recipe.eval.every == 0)
        return due and bool(recipe.data.held_out)

    def logs(self, step: int) -> bool:
        ends = (self.engine.stage.first_step, self.engine.stage.last_step)
        return step % self.job.recipe.log.every == 0 or step in ends or self.evaluates(step)

    def read(self, step: int, update: Update) -> Line:
        """Every rank must call this at the same step. It waits for the device."""
        engine, stage = self.engine, self.engine.stage
        totals = engine.totals(update.measures)
        line = {"step": step, "stage": stage.name} | loss_values(totals)
        line |= {"grad_norm": engine.grad_norm, "lr": engine.lr} | self._speed(step)
        if stage.config.summary.mix_coeff:
            line["mix_coeff"] = stage.mix_coeff(step)
        if not update.applied:
            line["skipped"] = True
        # Head weights can start at 0, and a stage's first update can have a rate of 0.
        has_moved = stage.had_routes or step > stage.first_step + 1
        if has_moved and (dead := [layer for layer, ties in ties_by_layer(totals).items() if ties.is_dead]):
            line["dead_indexers"] = dead
        if self.evaluates(step):
            batch, indexed = self.batches.held_out(stage), stage.spec.losses.kl or stage.spec.attention == "sparse"
            for kind in ("dense", "sparse") if indexed else ("dense",):
                line[f"held_out_loss_{kind}"] = engine.lm_loss(step, batch, kind == "sparse")
        self._restart()
        return line

    def _speed(self, step: int) -> Line:
        seconds, device = time.perf_counter() - self.since, self.engine.mesh.device
        of_this_rank = (peak_flops(device, self.engine.dtype), peak_memory(device))
        peaks, memories = zip(*from_all_ranks(of_this_rank, self.group), strict=True)
        tokens_left = sum(
            max(0, stage.last_step - max(step, stage.first_step - 1)) * stage.batch_size * stage.seq_len
            for stage in self.job.stages
        )
        return {
            "tokens_per_s": self.tokens / seconds,
            "mfu": self.flops / seconds / sum(peaks),
            "memory_gib": max(memories) / 2**30,
            "eta_s": tokens_left * seconds / self.tokens,
        }
