"""What must stay the same for a checkpoint to continue the same training, and what may change."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from sksa_train.checkpoint.store import Checkpoint, named_checkpoint
from sksa_train.data.files import joined_hash
from sksa_train.errors import UserError
from sksa_train.train.batches import Batches
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.planning.kept import in_use, kept_by


def _begun(job: Job, step: int) -> list[StagePlan]:
    return [stage for stage in job.stages if stage.first_step <= step]


def identity(job: Job, batches: Batches, step: int) -> dict[str, Any]:
    """The model, data and batches up to this step. What lies ahead is not part of it."""
    recipe, stages = job.recipe, _begun(job, step)
    last_sample = batches.sample_numbers(stages[-1], min(step, stages[-1].last_step))[-1]
    data = {
        "train": [[batches.corpora[name].fingerprint, weight] for name, weight in recipe.data.train.items()],
        "content": [_content(batches, name) for name in recipe.data.train],
        "mask_documents": recipe.data.mask_documents,
        "skip": [list(pair) for pair in sorted(recipe.data.skip) if pair[0] <= last_sample],
    }
    described = {
        stage.name: {
            "first_step": stage.first_step,
            "seq_len": stage.seq_len,
            "batch_size": stage.batch_size,
            "train": sorted(stage.trained),
            "attention": stage.spec.attention,
            "model": in_use(asdict(stage.config), stage.config),
        }
        for stage in stages
    }
    return {"seed": recipe.seed, "init": recipe.init, "data": data, "stages": described}


def _content(batches: Batches, name: str) -> str:
    return joined_hash(batches.contents[corpus.stamp].encode() for corpus in batches.corpora[name].shares)[:16]


def tuning(job: Job, step: int) -> dict[str, Any]:
    """Settings that a resume may change, but that change the result."""
    fixed = {"name", "train", "attention", "seq_len", "batch_size", "model"}
    stages = {stage.name: stage.spec.model_dump(mode="json", exclude=fixed) for stage in _begun(job, step)}
    return job.recipe.model_dump(mode="json", include={"optimizer", "dtype"}) | {"stages": stages}


def kept(job: Job, step: int) -> dict[str, Any]:
    configs = {stage.name: stage.config for stage in job.stages}
    return job.kept.to_store(job.recipe, configs, [stage.name for stage in _begun(job, step)])


def differences(stored: Any, current: Any, key: str = "") -> Iterator[str]:
    """A setting that only one side has is not a difference, unless it is a stage. Releases add and drop some."""
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in {**stored, **current} if key == "stages." else filter(current.__contains__, stored):
            yield from differences(stored.get(name), current.get(name), f"{key}{name}.")
    elif stored != (list(current) if isinstance(current, tuple) else current):
        was, now = ("absent" if x is None else "present" if isinstance(x, dict) else x for x in (stored, current))
        yield f"{key[:-1]} was {was}, and is now {now}"


def require_same_run(job: Job, batches: Batches, checkpoint: Checkpoint, is_own: bool) -> None:
    """Refuses, with the differences, a checkpoint that this job does not continue. If not its own, it branches."""
    step = checkpoint.state["step"]
    changes = list(differences(checkpoint.state["identity"], identity(job, batches, step)))
    if is_own:
        changes += _branch_changes(job.recipe.branch_from, checkpoint)
    else:
        changes = [change for change in changes if not change.startswith(("data.", "seed ", "init "))]
    if step > job.last_step:
        changes.append(f"it is at step {step}, and the stages now end at {job.last_step}")
    if changes:
        elsewhere = "choose another output_dir (with `init` or `branch_from` to keep these weights)"
        listed, fix = "".join(f"\n  {change}" for change in changes), elsewhere if is_own else "use `init` instead"
        raise UserError(f"{checkpoint.folder} belongs to a different recipe:{listed}\nUndo the change, or {fix}")


def weights_hash(checkpoint: Checkpoint) -> str:
    return joined_hash(checksum.encode() for _, checksum in sorted(checkpoint.files.items()))


def _branch_changes(name: str | None, checkpoint: Checkpoint) -> Iterator[str]:
    """Under its old name the parent is not looked at, for it may have gone on or gone. Under another it must be."""
    stored = kept_by(checkpoint).get("branch_from", name)
    if name is None or (stored and os.path.normpath(stored) == os.path.normpath(name)):
        return
    with suppress(UserError):
        if (named := named_checkpoint(name)) and weights_hash(named) == checkpoint.state.get("branched_at"):
            return
    yield f"branch_from was {stored or 'absent'}, and is now {name}"
