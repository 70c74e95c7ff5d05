"""A short trial of a job on its real ranks, in a scratch folder. The trainer does all the training."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import CHECKPOINTS, MANIFEST, list_checkpoints
from sksa_train.errors import UserError
from sksa_train.parallel.mesh import from_all_ranks, join_job
from sksa_train.parallel.probe import probe_collectives
from sksa_train.parallel.rank_zero import on_rank_zero, say
from sksa_train.train.batches import Batches
from sksa_train.train.logging.metrics import Line, read_metrics
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.planning.remarks import remarks
from sksa_train.train.run_folder import METRICS
from sksa_train.train.sizing.flops import Work
from sksa_train.train.startup.corpus_checks import check_documents
from sksa_train.train.startup.identity import require_same_run
from sksa_train.train.startup.inheritance import checked_tokenizer
from sksa_train.train.trainer import Trainer, train

_MICRO_BATCHES = 2  # per update, at most: the second meets the first's gradients
_ADAM_TOLERANCE = 0.05  # moments that start again are off by far more, and gradients' last bits by far less
_UPDATES = "Adam's count of updates"
_SAMPLED_STEPS = 4  # of the real data, for its cost


class StageResult(NamedTuple):
    stage: StagePlan
    peak_memory: float  # bytes
    longest_step: float  # seconds for the real batch size, in full-length documents
    usual_step: float  # the same, scaled to the arithmetic that the recipe's own documents need


class TrialResult(NamedTuple):
    collectives: dict[str, dict[str, float]]  # bytes per second, by group and name
    stages: list[StageResult]
    checkpoint_bytes: int  # of the largest
    save_seconds: float  # for that one, at the rate of the last


def run_trial(job: Job, steps: int) -> TrialResult | None:
    """Raises on every rank if anything is wrong. Rank 0 gets the result."""
    join_job(job.recipe.parallel.timeout_minutes)
    dp = job.data_parallel_size(dist.get_world_size())
    if job.kept.checkpoint:
        job = _with_the_runs_tokenizer(job)
    with _scratch_folder(Path(job.recipe.output_dir)) as folder:
        job = _with_settings(job, output_dir=str(folder))
        # The last stage has one more update, which runs twice: unbroken, and after a resume.
        trial = _shortened(job, dp, steps, extra=1)
        with ExitStack() as cleanup:
            trainer = Trainer(trial, cleanup)
            on_rank_zero(lambda: _check_the_real_job(job, trainer))
            collectives = probe_collectives(trainer.mesh)
            if not trainer.run(remark=False):
                raise UserError("the check was stopped before its end")
        result = on_rank_zero(lambda: TrialResult(collectives, _stage_results(job, trial, steps), *_saving(folder)))
        adam = _adam_state(folder)
        unbroken = on_rank_zero(lambda: _undo_last_step(folder))
        say("resuming, to repeat the last step")
        # A longer stage that stops at the same step: it needs no second export.
        longer = _with_settings(_shortened(job, dp, steps, extra=2), stop_after=trial.last_step, log={"every": 1})
        train(longer, remark=False)
        on_rank_zero(lambda: _compare(unbroken, read_metrics(folder)[-1]))
        _compare_adam(adam, _adam_state(folder))
    return result


def _with_the_runs_tokenizer(job: Job) -> Job:
    """A run that has begun answers to its checkpoint's tokenizer, and no longer to that of `init`."""
    tokenizer = on_rank_zero(lambda: checked_tokenizer(job))
    name = from_all_ranks(None if tokenizer is None else tokenizer.name_or_path)[0]
    if init := copy(job.init):
        init.tokenizer = None
    return _with_settings(replace(job, init=init), tokenizer=name)


def _check_the_real_job(job: Job, trainer: Trainer) -> None:
    """What `train` would refuse, and the trial's own settings hide."""
    batches = Batches(job, 0, 1)
    batches.contents = trainer.batches.contents
    if job.kept.checkpoint:
        require_same_run(job, batches, job.kept.checkpoint, job.kept.is_own)
    check_documents(job, batches)
    for remark in remarks(job, batches.corpora):
        say(f"note: {remark}")


@contextmanager
def _scratch_folder(output_dir: Path) -> Iterator[Path]:
    """A new folder on the disk that the run will use."""

    def make() -> str:
        place = next(path for path in (output_dir.absolute(), *output_dir.absolute().parents) if path.exists())
        try:
            return tempfile.mkdtemp(prefix="sksa-check-", dir=place)
        except OSError as error:
            raise UserError(f"output_dir: cannot write to {place} ({error.strerror}); choose another folder") from None

    folder = Path(from_all_ranks(on_rank_zero(make))[0])
    try:
        yield folder
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _with_settings(job: Job, **changes: Any) -> Job:
    """A dict changes some keys of a section."""
    for key, value in changes.items():
        if isinstance(value, dict):
            changes[key] = getattr(job.recipe, key).model_copy(update=value)
    return replace(job, recipe=job.recipe.model_copy(update=changes))


def _shortened(job: Job, dp: int, steps: int, extra: int) -> Job:
    """Each sample is one document of the full length: the most memory, arithmetic and traffic."""
    stages = []
    for index, stage in enumerate(job.stages):
        batch_size = min(stage.batch_size, _MICRO_BATCHES * dp * job.recipe.micro_batch_size)
        changes = {"steps": steps + extra * (stage is job.stages[-1]), "batch_size": batch_size, "decay": 0}
        spec = stage.spec.model_copy(update=changes | {"anneal_steps": stage.spec.anneal_steps and steps})
        stages.append(replace(stage, spec=spec, first_step=index * steps + 1, batch_size=batch_size))
    return _with_settings(
        replace(job, stages=tuple(stages)),
        stages=[stage.spec for stage in stages],
        data={"mask_documents": False},
        checkpoint={"every": steps, "keep": 2},
        log={"every": steps},
        eval={"every": None, "samples": dp},
        profile={"steps": []},
        wandb={"mode": "disabled"},
        optimizer={"max_skipped": 1},
        branch_from=None,
        stop_after=None,
        time_limit_minutes=None,
    )


def _stage_results(job: Job, trial: Job, steps: int) -> list[StageResult]:
    lines = {line["step"]: line for line in read_metrics(Path(job.recipe.output_dir))}
    batches, results = Batches(job, 0, 1), []
    for stage, tried in zip(job.stages, trial.stages, strict=True):
        # This line covers all of the stage's steps but the first, which compiles.
        line = lines[tried.first_step + steps - 1]
        longest = stage.batch_size * stage.seq_len / line["tokens_per_s"]
        usual = fmean(batch.flops for _, batch in islice(batches.from_step(stage, stage.first_step), _SAMPLED_STEPS))
        share = usual / Work(stage)(np.full(stage.batch_size, stage.seq_len))
        results.append(StageResult(stage, line["memory_gib"] * 2**30, longest, longest * share))
    return results


def _saving(folder: Path) -> tuple[int, float]:
    checkpoints = [checkpoint.folder for checkpoint in list_checkpoints(folder / CHECKPOINTS).values()]
    sizes = [sum(file.stat().st_size for file in checkpoint.rglob("*")) for checkpoint in checkpoints]
    # A step is logged just before its save starts, and the manifest is written last.
    seconds = (checkpoints[-1] / MANIFEST).stat().st_mtime - (folder / METRICS).stat().st_mtime
    return max(sizes), seconds * max(sizes) / sizes[-1]


def _undo_last_step(folder: Path) -> Line:
    checkpoints = list_checkpoints(folder / CHECKPOINTS)
    shutil.rmtree(checkpoints[max(checkpoints)].folder)
    return read_metrics(folder)[-1]


def _compare(unbroken: Line | None, resumed: Line) -> None:
    assert unbroken is not None
    for key in ("step", "grad_norm", *(key for key in resumed if key.endswith("_loss"))):
        # Not bit for bit: with `deterministic: false` gradients vary in their last bits.
        if not np.isclose(resumed[key], unbroken[key], rtol=1e-3 if key == "grad_norm" else 1e-5, atol=0):
            raise UserError(f"after a resume {key} is {resumed[key]}, but it was {unbroken[key]} without one")


def _adam_state(folder: Path) -> dict[str, float]:
    """In the newest checkpoint: the count of updates, and each moment's norm. The ranks share the reading."""
    checkpoints = list_checkpoints(folder / CHECKPOINTS)
    newest, norms = checkpoints[max(checkpoints)], {}
    names = sorted(name for name in newest.tensors.shapes if name.startswith("adam."))
    for name in names[dist.get_rank() :: dist.get_world_size()]:
        moment = torch.empty(newest.tensors.shapes[name], dtype=torch.float32)
        newest.tensors.fill([Piece.whole(name, moment)])
        norms[f"the norm of {name}"] = float(moment.norm())
    found = {key: value for part in from_all_ranks(norms) for key, value in part.items()}
    return {_UPDATES: newest.state["adam_updates"]} | found


def _compare_adam(unbroken: dict[str, float], resumed: dict[str, float]) -> None:
    """A step's losses come before its update, so they cannot show that the optimiser forgot its state."""
    for key, value in unbroken.items():
        if not np.isclose(resumed[key], value, rtol=0 if key == _UPDATES else _ADAM_TOLERANCE, atol=0):
            raise UserError(f"after a resume {key} is {resumed[key]:g}, but it was {value:g} without one")
