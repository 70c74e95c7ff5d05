"""One launch: claim the run's folder, train the stages that are left, and export the result."""

import errno
import gc
import math
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch.distributed as dist

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import CHECKPOINTS, MANIFEST, Checkpoint, manifest_text
from sksa_train.checkpoint.writer import CheckpointWriter, Frozen
from sksa_train.data.builtin import BUILTIN, prepare_builtin
from sksa_train.data.corpus import bos_id
from sksa_train.errors import UserError
from sksa_train.hf.carried.tensors import pieces_to_keep
from sksa_train.hf.export.config import export_obstacle
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import CheckpointSource
from sksa_train.parallel.mesh import from_all_ranks, host_group
from sksa_train.parallel.rank_zero import on_every_rank, on_rank_zero, say
from sksa_train.train import run_folder
from sksa_train.train.batches import Batch, Batches, corpus_prefix
from sksa_train.train.dead_indexers import check_routes_are_alive, find_dead, recorded_as_dead, why_dense
from sksa_train.train.engine import Engine
from sksa_train.train.logging.gauges import Gauges
from sksa_train.train.logging.metrics import Reporter
from sksa_train.train.logging.profiling import profiled
from sksa_train.train.losses.registry import INDEXER_KL
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.planning.remarks import remarks
from sksa_train.train.startup.corpus_checks import check_documents, checked_contents
from sksa_train.train.startup.identity import identity, kept, tuning
from sksa_train.train.startup.inheritance import carried_files, checked_tokenizer
from sksa_train.train.startup.preflight import checked_mesh
from sksa_train.train.startup.start import find_start, load_stage
from sksa_train.train.stopping import StopRequests

_PATIENCE = 100  # updates at a stage's start that may all leave the weights as they are


def train(job: Job, remark: bool = True, export: bool = True) -> bool:
    """Run or resume the job on this rank. Returns whether it reached its last step."""
    try:
        with ExitStack() as cleanup:
            return Trainer(job, cleanup).run(remark, export)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"cannot write to {job.recipe.output_dir} ({error.strerror}); make room, and the same command resumes"
        ) from None


class Trainer:
    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job, self.recipe, self.cleanup, recipe = job, job.recipe, cleanup, job.recipe
        self.folder = Path(recipe.output_dir)
        deadline = time.monotonic() + 60 * (recipe.time_limit_minutes or math.inf)
        self.mesh = checked_mesh(job)
        self.tokenizer = on_rank_zero(lambda: checked_tokenizer(job))
        self.run_id = on_rank_zero(self._prepare_folder)
        if not all(from_all_ranks(run_folder.is_claimed(self.folder))):
            raise UserError(f"output_dir: not every node sees the same {self.folder}; use a shared file system")
        bos = from_all_ranks(bos_id(self.tokenizer))[0]
        self.batches = on_every_rank(lambda: Batches(job, self.mesh.dp.rank(), self.mesh.dp.size(), bos))
        self.batches.contents = checked_contents(job, self.batches)
        start = find_start(job, self.batches)
        self.source, self.step, self.skipped, self.learned_from, self.branched_at = start
        self.saved_step = self.step
        check_documents(job, self.batches)
        self.dead = recorded_as_dead(self.source)
        self.step_group = host_group("steps", recipe.parallel.timeout_minutes)
        self.stop = cleanup.enter_context(StopRequests(self.folder / run_folder.STOP_FILE, deadline, self.step_group))
        self.writer = CheckpointWriter(
            self.folder / CHECKPOINTS,
            host_group("checkpoints", recipe.parallel.timeout_minutes),
            recipe.checkpoint.keep,
            keep_steps={stage.last_step for stage in job.stages},
            attachments=on_every_rank(lambda: carried_files(job, self.tokenizer)),
        )
        cleanup.callback(self.writer.close)
        self.reporter: Reporter | None = None

    def _prepare_folder(self) -> str:
        lock, run_id = run_folder.claim(self.folder)
        self.cleanup.enter_context(lock)
        for name in {*self.recipe.data.train, *(self.recipe.data.held_out or ())} & set(BUILTIN):
            # Before its first checkpoint, a run may have been tried with another tokenizer of the same name.
            if not Path(f"{(prefix := corpus_prefix(self.job, name))}.idx").exists() or not self.job.kept.is_own:
                prepare_builtin(name, self.tokenizer, Path(prefix))
        return run_id

    def run(self, remark: bool, export: bool = True) -> bool:
        gc.freeze()  # so that no collection during the run walks the libraries' million objects
        self.cleanup.callback(gc.unfreeze)
        last_step = min(self.job.last_step, self.recipe.stop_after or self.job.last_step)
        if obstacle := export_obstacle(self.job.final_config):
            say(f"this run will have no export: {obstacle}")
        if not self.job.stages[-1].has_routes:
            say("no stage trains the indexers, so the result attends densely; a stage with losses.kl would")
        if remark and self.step < last_step:
            on_rank_zero(self._remark)
        for stage in self.job.stages:
            if stage.last_step == self.step:  # it may have been shortened to end here
                self._require_learning(stage)
        on_rank_zero(self._start_reporting if self.step < last_step else self._note_an_early_end)
        reason = None
        for stage in self.job.stages:
            if not reason and self.step < min(stage.last_step, last_step):
                self._train_stage(stage, min(stage.last_step, last_step))
                self.writer.wait()
                # DeepSpeed's objects form cycles, some behind finalisers, and the next stage needs the memory.
                while gc.collect():
                    pass
                on_every_rank(self.batches.raise_failure)
                self.source = CheckpointSource(Checkpoint.of_step(self.writer.root, self.step))
                reason = self.stop.agreed()
        if self.step < self.job.last_step:
            if reason:
                say(f"stopped by {reason} after step {self.step}; the same command resumes")
            else:
                say(f"stopped by stop_after at step {self.step}; run again without it to go on")
            return False
        if self.dead:
            say(why_dense(self.dead))
        if export and not obstacle:
            on_rank_zero(self._export)
        return True

    def _train_stage(self, stage: StagePlan, last_step: int) -> None:
        """Up to `last_step` or a request to stop. Either gets a checkpoint."""
        recipe, mesh, save_due = self.recipe, self.mesh, False
        say(
            f"stage {stage.name}: steps {stage.first_step} to {stage.last_step}, {stage.batch_size} x {stage.seq_len} "
            f"tokens each; trains {', '.join(sorted(stage.trained))}; dp {mesh.dp.size()}, cp {mesh.cp.size()}, "
            f"tp {mesh.tp.size()}, ep {mesh.ep.size()}, ZeRO-{recipe.parallel.zero} on {mesh.device.type}"
        )
        if self.step < stage.first_step:
            self.learned_from = 0
            check_routes_are_alive(stage, self.dead)
        if recipe.data.held_out:
            on_every_rank(lambda: self.batches.held_out(stage))  # so that a fault in it shows before the stage's work
        with closing(Engine(recipe, stage, mesh)) as engine:
            load_stage(engine, self.source, self.step)
            place = dist.get_rank(), dist.get_world_size()
            carried = on_every_rank(lambda: pieces_to_keep(self.source, stage.trained, *place))
            gauges = Gauges(self.job, engine, self.batches, self.step_group)
            for step, batch in self.batches.from_step(stage, self.step + 1):
                with profiled(recipe, step):
                    update = engine.update(step, batch, measure=gauges.logs(step))
                self.step, self.skipped = step, 0 if update.applied else self.skipped + 1
                if batch.longest > self.learned_from and stage.lr(step) and 0 < engine.grad_norm < math.inf:
                    self.learned_from = batch.longest
                gauges.count(batch)
                if gauges.logs(step) or self.skipped:
                    line = gauges.read(step, update)
                    if self.reporter:
                        self.reporter.report(line)
                if self.skipped >= recipe.optimizer.max_skipped:
                    self.writer.wait()
                    raise UserError(self._divergence(stage))
                if step == stage.last_step or (not self.learned_from and step >= stage.first_step + _PATIENCE):
                    self._require_learning(stage)
                leaving = self.stop.agreed(self.writer.failed or self.batches.failed) or step == last_step
                save_due |= step % recipe.checkpoint.every == 0
                if leaving or (save_due and update.applied):
                    self._save(engine, batch, carried)
                    save_due = False
                if leaving:
                    return

    def _remark(self) -> None:
        for remark in remarks(self.job, self.batches.corpora):
            say(f"note: {remark}")

    def _has_routes(self, stage: StagePlan) -> bool:
        """Whether the indexers have by now had an update to learn from."""
        return stage.had_routes or self.learned_from > INDEXER_KL.onset(stage.spec, stage.config).position

    def _require_learning(self, stage: StagePlan) -> None:
        """A stage that has taught nothing gets no last checkpoint, so nothing after it takes its weights as trained."""
        if not self.learned_from:
            problem = "no update changed the weights: each was skipped, or had a gradient or a rate of 0"
            fix = "check the loss weights, the rates, and that the data has targets and long enough documents"
        elif stage.has_routes and not self._has_routes(stage):
            problem = f"the indexers learned nothing, as no update had a document of over {self.learned_from} tokens"
            fix = "add steps or longer documents, or use a smaller local_window"
        else:
            return
        self.writer.wait()
        raise UserError(f"in stage {stage.name}, up to step {self.step}, {problem}; {fix}")

    def _note_an_early_end(self) -> None:
        """A run that was shortened to its present step has finished, and its checkpoint must say so."""
        checkpoint = Checkpoint.of_step(self.writer.root, self.step)
        if self.step == self.job.last_step and checkpoint.folder.is_dir() and not checkpoint.state.get("finished"):
            run_folder.save_recipe(self.recipe)
            text = manifest_text(checkpoint.state | {"finished": True}, checkpoint.files, checkpoint.version)
            run_folder.replace_file(checkpoint.folder / MANIFEST, text)
            self.source = CheckpointSource(Checkpoint(checkpoint.folder))

    def _save(self, engine: Engine, batch: Batch, carried: list[Piece] | None) -> None:
        config, has_routes = engine.stage.config_after(self.step), self._has_routes(engine.stage)
        self.dead = find_dead(engine, self.step, batch, self.dead) if has_routes else []
        state = {
            "step": self.step,
            "stage": engine.stage.name,
            "finished": self.step == self.job.last_step,
            "skipped": self.skipped,
            "learned_from": self.learned_from,
            "adam_updates": engine.state.adam_updates,
            "model": asdict(replace(config, sparse=config.sparse and has_routes and not self.dead)),
            "dead_indexers": self.dead,
            "init_model": asdict(self.job.init.config) if self.job.init else None,
            "dtype": str(engine.dtype).removeprefix("torch."),
            "tokenizer": self.job.tokenizer,
            "identity": identity(self.job, self.batches, self.step),
            "tuning": tuning(self.job, self.step),
            "contents": self.batches.contents,
            "branched_at": self.branched_at,
            "kept": kept(self.job, self.step),
        }
        also_in = self.saved_step if self.saved_step >= engine.stage.first_step else None
        frozen = None
        if engine.state.has_frozen_weights or carried is not None:
            frozen = Frozen(lambda: chain(engine.state.frozen_pieces(), carried or ()), also_in)
        # Weights whose last gradient was not finite may be past saving, so they displace no checkpoint.
        self.writer.save(self.step, engine.state.pieces_to_save(), state, prune=not self.skipped, frozen=frozen)
        self.saved_step = self.step

    def _divergence(self, stage: StagePlan) -> str:
        first = self.step - self.skipped + 1
        began_in = next(earlier for earlier in self.job.stages if first <= earlier.last_step)
        samples = [self.batches.sample_numbers(began_in, first)[0], self.batches.sample_numbers(stage, self.step)[-1]]
        return (
            f"the gradient was not finite in steps {first} to {self.step}, so training stopped with its checkpoints "
            f"intact; go on with a lower lr, or add those steps' samples, {samples}, to data.skip"
        )

    def _start_reporting(self) -> None:
        assert self.run_id is not None
        run_folder.save_recipe(self.recipe)
        if (export := self.folder / run_folder.EXPORT).exists():
            say(f"the run goes on, so its earlier export is now {run_folder.set_aside(export, 'earlier')}")
        self.reporter = reporter = Reporter(self.recipe, self.run_id, self.step, self.job.last_step)
        self.cleanup.push(lambda kind, *_: reporter.wandb.close(failed=kind is not None))

    def _export(self) -> None:
        assert self.source is not None
        for killed_export in self.folder.glob(f".{run_folder.EXPORT}.{'?' * 8}/"):
            shutil.rmtree(killed_export)
        if not (out := self.folder / run_folder.EXPORT).exists():
            export_model(self.source, out, tokenizer=self.tokenizer)
