"""A run's folder: claiming it, and deciding whether a checkpoint there continues this job."""

import fcntl
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import yaml

from sksa_train.data.corpus import Corpus
from sksa_train.errors import UserError
from sksa_train.train.job import Job
from sksa_train.train.metrics import METRICS

CHECKPOINTS, EXPORT, RECIPE, STOP_FILE = "checkpoints", "export", "recipe.resolved.yaml", "STOP"
_RUN_ID = ".run_id"


def claim(folder: Path) -> tuple[IO[str], str]:
    """The lock, which lasts while the file is open, and the id that the run has in every launch."""
    if not (folder / _RUN_ID).exists() and not (folder / RECIPE).exists():
        for name in (METRICS, EXPORT):
            if (folder / name).exists():
                raise UserError(f"output_dir: {folder} holds {name} but is not a run; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _RUN_ID).open("a+")
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder} ({error.strerror}); choose another folder") from None
    try:
        # A POSIX lock: child processes, such as wandb's, do not inherit it and so cannot outlive us with it.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        lock.close()
        raise UserError(f"output_dir: another job is running in {folder}; stop it or choose another folder") from None
    lock.seek(0)
    if not (run_id := lock.read()):
        print(run_id := uuid.uuid4().hex[:16], end="", file=lock, flush=True)
    return lock, run_id


def save_recipe(job: Job) -> None:
    text = yaml.safe_dump(job.recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    (Path(job.recipe.output_dir) / RECIPE).write_text(text, encoding="utf-8")


def set_aside(path: Path, reason: str) -> Path:
    """Rename, so that nothing is lost."""
    names = (path.with_name(f"{path.name}.{reason}{n or ''}") for n in range(10**6))
    return path.rename(next(name for name in names if not name.exists()))


def identity(job: Job, corpora: Mapping[str, Corpus], step: int) -> dict[str, Any]:
    """What must stay the same for a checkpoint of this step to continue the same training."""
    recipe, stages = job.recipe, [stage for stage in job.stages if stage.first_step <= step]
    data = {
        "train": [[corpora[name].fingerprint, weight] for name, weight in recipe.data.train.items()],
        "mask_documents": recipe.data.mask_documents,
        "skip": [list(pair) for pair in recipe.data.skip],
        "alignment": job.alignment,
    }
    described = {
        stage.name: {
            "first_step": stage.first_step,
            "seq_len": stage.seq_len,
            "batch_size": stage.batch_size,
            "train": sorted(stage.trained),
            "model": asdict(stage.config),
        }
        for stage in stages
    }
    return {"seed": recipe.seed, "init": recipe.init, "data": data, "stages": described}


def differences(stored: Any, current: Any, key: str = "") -> Iterator[str]:
    """A setting that a later release adds is not a difference, unless it is a stage."""
    if isinstance(stored, dict) and isinstance(current, dict):
        for name in {**stored, **current} if key == "stages." else stored:
            yield from differences(stored.get(name), current.get(name), f"{key}{name}.")
    elif stored != (list(current) if isinstance(current, tuple) else current):
        was, now = ("absent" if x is None else "present" if isinstance(x, dict) else x for x in (stored, current))
        yield f"{key[:-1]} was {was}, and is now {now}"
