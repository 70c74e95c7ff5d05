"""A run's folder: the names in it, claiming it, and changing it without losing anything."""

import fcntl
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

import yaml

from sksa_train.errors import UserError
from sksa_train.parallel.rank_zero import say
from sksa_train.recipe.schema import Recipe

EXPORT, PROFILE, STOP_FILE = "export", "profile", "STOP"
RECIPE, METRICS, UNDONE_METRICS, CURVES = "recipe.resolved.yaml", "metrics.jsonl", "metrics.undone.jsonl", "curves.png"
RUN_ID, HOLDER = ".run_id", ".last_process"


def claim(folder: Path) -> tuple[IO[str], str]:
    """The lock, which lasts while the file is open, and the id that the run has in every launch."""
    # `cp run/* copy` leaves the id behind.
    is_run = (folder / RUN_ID).exists() or ((folder / RECIPE).exists() and (folder / METRICS).exists())
    for name in () if is_run else (RECIPE, METRICS, EXPORT, CURVES):
        if (folder / name).exists():
            raise UserError(f"output_dir: {folder} holds {name} but is not a run; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / RUN_ID).open("a+")
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder} ({error.strerror}); choose another folder") from None
    try:
        # A POSIX lock: child processes, such as wandb's, do not inherit it and so cannot outlive us with it.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        lock.close()
        holder = ""
        with suppress(OSError):
            holder = f", as {(folder / HOLDER).read_text()}"
        raise UserError(
            f"output_dir: another job is running in {folder}{holder}; stop it or choose another folder"
        ) from None
    except OSError as error:
        say(f"{folder} cannot be locked ({error.strerror}), so nothing stops a second job from using it")
    with suppress(OSError):  # the lock itself cannot say which host holds it
        (folder / HOLDER).write_text(f"process {os.getpid()} on {socket.gethostname()}")
    lock.seek(0)
    if not (run_id := lock.read().strip()):
        print(run_id := uuid.uuid4().hex[:16], end="", file=lock, flush=True)
    return lock, run_id


def is_claimed(folder: Path) -> bool:
    """It lists the folder, since NFS remembers for a while that a name was not found."""
    return folder.is_dir() and any(path.name == RUN_ID for path in folder.iterdir())


def save_recipe(recipe: Recipe) -> None:
    path = Path(recipe.output_dir) / RECIPE
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    if path.exists() and path.read_bytes() != text.encode():
        set_aside(path, "earlier")
    replace_file(path, text)


def replace_file(path: Path, text: str) -> None:
    """Whole or not at all."""
    with path.with_name(f".{path.name}.partial").open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)


def set_aside(path: Path, reason: str) -> Path:
    """Rename, so that nothing is lost."""
    names = (path.with_name(f"{path.name}.{reason}{n or ''}") for n in range(10**6))
    return path.rename(next(name for name in names if not name.exists()))
