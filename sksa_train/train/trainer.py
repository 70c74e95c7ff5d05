"""The training loop: find where the run stands, train its stages, and export the result."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import Checkpoint, CheckpointWriter, list_checkpoints, newest_intact
from sksa_train.data.builtin import BUILTIN, prepare_builtin
from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.errors import UserError
from sksa_train.hf.export import export_model
from sksa_train.hf.sources import CheckpointSource, Source, open_source
from sksa_train.hf.write_config import export_obstacle
from sksa_train.model.parameters import initial_value, parameter_shapes
from sksa_train.ops.backend import kernels_for
from sksa_train.ops.fusion import set_fusion
from sksa_train.parallel.mesh import Mesh, from_all_ranks, host_group, join_job
from sksa_train.train import run_folder
from sksa_train.train.batches import Batches, corpus_prefix
from sksa_train.train.engine import Engine, Update, compute_dtype
from sksa_train.train.flops import peak_flops
from sksa_train.train.job import Job, StagePlan
from sksa_train.train.metrics import Line, Reporter, loss_values, peak_memory
from sksa_train.train.stopping import StopRequests

_Result = TypeVar("_Result")


def train(job: Job) -> bool:
    """Run or resume the job on this rank. Returns whether it reached its last step."""
    with ExitStack() as cleanup:
        return Trainer(job, cleanup).run()


def on_rank_zero(action: Callable[[], _Result]) -> _Result | None:
    """The others wait, and raise too if it finds a mistake of the user's."""
    result, mistake = None, None
    try:
        result = action() if dist.get_rank() == 0 else None
    except UserError as error:
        mistake = str(error)
    if mistake := from_all_ranks(mistake)[0]:
        raise UserError(mistake)
    return result


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class Trainer:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job, self.recipe, self.cleanup = job, job.recipe, cleanup
        self.folder = Path(self.recipe.output_dir)
        parallel = self.recipe.parallel
        device = join_job(parallel.timeout_minutes)
        job.data_parallel_size(dist.get_world_size())
        job.check_files()
        self.dtype = compute_dtype(self.recipe, device)
        try:
            kernels_for(self.recipe.backend, torch.empty(0, dtype=self.dtype, device=device))
        except ValueError as error:
            raise UserError(str(error)) from None
        set_fusion(device.type == "cuda" if self.recipe.compile == "auto" else self.recipe.compile)
        self.mesh = Mesh.create(device, parallel.tp, parallel.cp, parallel.timeout_minutes)
        self.tokenizer = on_rank_zero(self._load_tokenizer)
        self.run_id = on_rank_zero(self._prepare_folder)
        self.batches = Batches(job, self.mesh.dp.rank(), self.mesh.dp.size())
        self.source, self.step = self._starting_point()
        self.stop = cleanup.enter_context(
            StopRequests(self.folder / run_folder.STOP_FILE, self.recipe.time_limit_minutes)
        )
        stage_ends = {stage.last_step for stage in job.stages}
        root = self.folder / run_folder.CHECKPOINTS
        self.writer = CheckpointWriter(root, host_group("checkpoints"), self.recipe.checkpoint.keep, stage_ends)
        self.reporter: Reporter | None = None

    def _load_tokenizer(self) -> Any:
        if not self.job.tokenizer:
            return None
        try:
            tokenizer = load_tokenizer(self.job.tokenizer)
        except UserError as error:
            raise UserError(f"tokenizer: {error}") from None
        if len(tokenizer) > (size := self.job.final_config.vocab_size):
            raise UserError(f"tokenizer has {len(tokenizer)} tokens but model.vocab_size is {size}; make them agree")
        return tokenizer

    def _prepare_folder(self) -> str:
        lock, run_id = run_folder.claim(self.folder)
        self.cleanup.enter_context(lock)
        for name in {*self.recipe.data.train, *(self.recipe.data.held_out or ())} & set(BUILTIN):
            if not Path(f"{(prefix := corpus_prefix(self.job, name))}.idx").exists():
                prepare_builtin(name, self.tokenizer, Path(prefix))
        return run_id

    def _starting_point(self) -> tuple[Source | None, int]:
        """The weights to start from, and the number of updates that they have had in this run."""

        def set_aside(checkpoint: Checkpoint, damage: str) -> None:
            moved = on_rank_zero(lambda: run_folder.set_aside(checkpoint.folder, "damaged"))
            say(f"{damage}; moved the checkpoint to {moved}, and going back to the one before")

        checkpoint = newest_intact(self.folder / run_folder.CHECKPOINTS, set_aside, host_group())
        source: Source | None = CheckpointSource(checkpoint) if checkpoint else None
        if source is None and self.recipe.branch_from:
            source = open_source(self.recipe.branch_from)
            if not isinstance(source, CheckpointSource):
                raise UserError("branch_from must name a run or a checkpoint; use `init` for other models")
        if not isinstance(source, CheckpointSource):
            return self.job.init, 0
        state = source.checkpoint.state
        current = run_folder.identity(self.job, self.batches.corpora, state["step"])
        changes = list(run_folder.differences(state["identity"], current))
        if checkpoint is None:
            changes = [change for change in changes if not change.startswith(("data.", "seed ", "init "))]
        if state["step"] > self.job.last_step:
            changes.append(f"it is at step {state['step']}, and the stages now end at {self.job.last_step}")
        if changes:
            raise UserError(
                f"{source.checkpoint.folder} belongs to a different recipe:\n  " + "\n  ".join(changes) + "\n"
                "Undo the change to resume, or start a run in another output_dir with `init` or `branch_from`"
            )
        say(f"continuing from step {state['step']} of {source.checkpoint.folder}")
        return source, state["step"]

    def run(self) -> bool:
        last_step = min(self.job.last_step, self.recipe.stop_after or self.job.last_step)
        obstacle = export_obstacle(self.job.final_config)
        if obstacle:
            say(f"this run will have no export: {obstacle}")
        if self.step < last_step:
            on_rank_zero(self._start_reporting)
        for stage in self.job.stages:
            if self.step < min(stage.last_step, last_step):
                engine = self._start_stage(stage)
                reason = self._train_stage(engine, min(stage.last_step, last_step))
                self.writer.wait()
                engine.close()
                del engine
                gc.collect()  # DeepSpeed's objects form cycles, and the next stage needs the memory
                self.source = CheckpointSource(list_checkpoints(self.writer.root)[self.step])
                if reason and self.step < self.job.last_step:
                    say(f"stopped by {reason} after step {self.step}; the same command resumes")
                    return False
        if self.step < self.job.last_step:
            say(f"stopped by stop_after at step {self.step}; run again without it to go on")
            return False
        if not obstacle and dist.get_rank() == 0 and not (self.folder / run_folder.EXPORT).exists():
            assert self.source is not None
            export_model(self.source, self.folder / run_folder.EXPORT, tokenizer=self.tokenizer)
        return True

    def _start_reporting(self) -> None:
        assert self.run_id is not None
        run_folder.save_recipe(self.job)
        if (export := self.folder / run_folder.EXPORT).exists():
            say(f"the run goes on, so its earlier export is now {run_folder.set_aside(export, 'earlier')}")
        self.reporter = Reporter(self.recipe, self.run_id, self.step, self.job.last_step, say)
        self.cleanup.callback(self.reporter.close)

    def _start_stage(self, stage: StagePlan) -> Engine:
        mesh, source, resuming = self.mesh, self.source, self.step >= stage.first_step
        say(
            f"stage {stage.name}: steps {stage.first_step} to {stage.last_step}, {stage.batch_size} x {stage.seq_len} "
            f"tokens each; trains {', '.join(sorted(stage.trained))}; dp {mesh.dp.size()}, cp {mesh.cp.size()}, "
            f"tp {mesh.tp.size()}, ZeRO-{self.recipe.parallel.zero} on {mesh.device.type}"
        )
        stored = parameter_shapes(stage.config if resuming else source.config) if source else {}

        def fill(pieces: list[Piece]) -> None:
            if source:
                source.fill([piece for piece in pieces if piece.name in stored])
            for (name, shape), new in groupby((p for p in pieces if p.name not in stored), lambda piece: piece[:2]):
                value = initial_value(name, torch.Size(shape), stage.config, self.recipe.seed)
                for piece in new:
                    piece.data.copy_(value[piece.slices])

        engine = Engine(self.recipe, stage, mesh)
        engine.state.load_weights(fill)
        if resuming:
            assert isinstance(source, CheckpointSource)
            engine.state.load_adam(source.fill, source.checkpoint.state["adam_updates"])
        return engine

    def _train_stage(self, engine: Engine, last_step: int) -> str | None:
        """Up to `last_step`, which gets a checkpoint. Returns the reason if asked to stop before."""
        stage, recipe, skipped = engine.stage, self.recipe, 0
        tokens, flops, since = 0, 0.0, time.perf_counter()
        for step, batch in self.batches.from_step(stage, self.step + 1):
            evaluates = bool(recipe.data.held_out) and (
                step == stage.last_step or step % (recipe.eval.every or step + 1) == 0
            )
            logs = evaluates or step % recipe.log.every == 0 or step in (stage.first_step, stage.last_step)
            update = engine.update(step, batch, measure=logs)
            self.step, tokens, flops = step, tokens + batch.counts.tokens, flops + batch.flops
            skipped = 0 if update.applied else skipped + 1
            if logs or skipped:
                line = self._measure(engine, update, tokens, flops, since)
                line |= self._evaluate(engine) if evaluates else {}
                if self.reporter:
                    self.reporter.report(line)
                tokens, flops, since = 0, 0.0, time.perf_counter()
            if skipped == recipe.optimizer.max_skipped:
                self.writer.wait()
                raise UserError(
                    f"the gradient was not finite in steps {step - skipped + 1} to {step}, so training stopped with "
                    "its checkpoints intact; resume with a lower lr, or use `branch_from` with `data.skip`"
                )
            reason = self.stop.agreed()
            if reason or step == last_step or (step % recipe.checkpoint.every == 0 and not skipped):
                self._save(engine)
            if reason or step == last_step:
                break
        return reason

    def _measure(self, engine: Engine, update: Update, tokens: int, flops: float, since: float) -> Line:
        line = {"step": self.step, "stage": engine.stage.name} | loss_values(engine.totals(update.measures))
        seconds = time.perf_counter() - since
        peaks, memories = zip(
            *from_all_ranks((peak_flops(self.mesh.device, self.dtype), peak_memory(self.mesh.device))), strict=True
        )
        tokens_left = sum(
            max(0, stage.last_step - max(self.step, stage.first_step - 1)) * stage.batch_size * stage.seq_len
            for stage in self.job.stages
        )
        line |= {"grad_norm": engine.grad_norm, "lr": engine.lr, "tokens_per_s": tokens / seconds}
        line |= {"mfu": flops / seconds / sum(peaks), "memory_gib": max(memories) / 2**30}
        line |= {"eta_s": tokens_left * seconds / tokens}
        if engine.stage.config.summary.mix_coeff:
            line["mix_coeff"] = engine.stage.mix_coeff(self.step)
        return line if update.applied else line | {"skipped": True}

    def _evaluate(self, engine: Engine) -> Line:
        stage = engine.stage
        batch, indexed = self.batches.held_out(stage), stage.spec.losses.kl or stage.spec.attention == "sparse"
        kinds = ("dense", "sparse") if indexed else ("dense",)
        return {f"held_out_loss_{kind}": engine.lm_loss(self.step, batch, kind == "sparse") for kind in kinds}

    def _save(self, engine: Engine) -> None:
        state = {
            "step": self.step,
            "stage": engine.stage.name,
            "adam_updates": engine.state.adam_updates,
            "model": asdict(engine.stage.config_after(self.step)),
            "dtype": str(self.dtype).removeprefix("torch."),
            "tokenizer": self.job.tokenizer,
            "identity": run_folder.identity(self.job, self.batches.corpora, self.step),
        }
        self.writer.save(self.step, engine.state.pieces_to_save(), state)
