"""What must stay the same for a checkpoint to continue the same training, and what may change."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from sksa_train.train.batches import Batches
from sksa_train.train.job import Job, StagePlan
from sksa_train.train.kept import in_use


def _begun(job: Job, step: int) -> list[StagePlan]:
    return [stage for stage in job.stages if stage.first_step <= step]


def identity(job: Job, batches: Batches, step: int) -> dict[str, Any]:
    """The model, data and batches up to this step. What lies ahead is not part of it."""
    recipe, stages = job.recipe, _begun(job, step)
    last_sample = batches.sample_numbers(stages[-1], min(step, stages[-1].last_step))[-1]
    data = {
        "train": [[batches.corpora[name].fingerprint, weight] for name, weight in recipe.data.train.items()],
        "mask_documents": recipe.data.mask_documents,
        "skip": [list(pair) for pair in sorted(recipe.data.skip) if pair[0] <= last_sample],
        "alignment": job.alignment,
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
