"""A run's `checkpoints/` folder.

A checkpoint is written as `step_N.partial` and renamed to `step_N` once every file and a manifest
with their checksums are on disk. Only then are older ones pruned.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist
import xxhash
from torch.distributed.checkpoint import CheckpointException

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.tensors import TensorReader, write_pieces
from sksa_train.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    pass


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _content_checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            intact = manifest.pop("checksum") == _content_checksum(manifest)
        except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise DamagedCheckpoint(f"{self.folder / MANIFEST} is missing or damaged")
        if manifest["version"] > FORMAT_VERSION:
            raise UserError(f"{self.folder} has format version {manifest['version']}; upgrade sksa-train to read it")
        return manifest

    @property
    def state(self) -> dict[str, Any]:
        """What the trainer stored beside the tensors."""
        return self._manifest["state"]

    @cached_property
    def tensors(self) -> TensorReader:
        return TensorReader(self.folder)

    def damage(self, rank: int = 0, n_ranks: int = 1) -> str | None:
        """What is wrong with this rank's share of the files, if anything."""
        try:
            files = sorted(self._manifest["files"].items())
        except DamagedCheckpoint as error:
            return str(error)
        for name, checksum in files[rank::n_ranks]:
            path = self.folder / Path(name).name
            if not path.is_file() or _checksum(path) != checksum:
                return f"{path} is missing or damaged"
        return None


def list_checkpoints(root: Path) -> dict[int, Checkpoint]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"step_(\d+)", path.name) for path in root.glob("step_*"))
    return dict(sorted((int(match[1]), Checkpoint(root / match[0])) for match in matches if match))


def newest_intact(root: Path, report: Callable[[Checkpoint, str], None], group: Any = None) -> Checkpoint | None:
    """Checks the files, shared among the group's ranks if there is one, and reports what it passes over."""
    checkpoints = list_checkpoints(root)
    passed_over: list[tuple[Checkpoint, str]] = []
    for checkpoint in reversed(checkpoints.values()):
        shares = (
            [checkpoint.damage()] if group is None else _from_all(checkpoint.damage(group.rank(), group.size()), group)
        )
        if not any(shares):
            for damaged in passed_over:
                report(*damaged)
            return checkpoint
        passed_over.append((checkpoint, next(filter(None, shares))))
    if passed_over:
        raise UserError(f"no checkpoint in {root} is intact ({passed_over[0][1]}); restore one, or move them away")
    return None


def _from_all(value: Any, group: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class CheckpointWriter:
    """Saves on a thread while training goes on. `group` is all ranks over gloo, for this use alone."""

    def __init__(self, root: Path, group: Any, keep: int, keep_steps: Collection[int]) -> None:
        self.root, self.group, self.keep, self.keep_steps = root, group, keep, keep_steps
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(self, step: int, pieces: Iterable[Piece], state: dict[str, Any]) -> None:
        """Returns once the pieces are copied to host memory."""
        self.wait()
        copies = [piece._replace(data=piece.data.to("cpu", copy=True)) for piece in pieces]
        self._pending = self._thread.submit(self._write, self.root / f"step_{step:08d}", copies, state)

    def wait(self) -> None:
        """Until the last save is complete. A failed one raises, on every rank."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _on_every_rank(self, action: Callable[[], Any], folder: Path) -> list[Any]:
        try:
            result, failure = action(), None
        except OSError as error:
            result, failure = None, str(error)
        except CheckpointException as error:
            result, failure = None, str(next(iter(error.failures.values()))[0])
        results, failures = zip(*_from_all((result, failure), self.group), strict=True)
        if any(failures):
            shutil.rmtree(folder, ignore_errors=True)
            raise UserError(
                f"could not write {folder} ({next(filter(None, failures))}). Is the disk full? "
                "Earlier checkpoints are intact, and the same command resumes from the newest"
            )
        return list(results)

    def _write(self, folder: Path, pieces: list[Piece], state: dict[str, Any]) -> None:
        partial, rank = folder.with_suffix(".partial"), self.group.rank()

        def clear_leftovers() -> None:
            for leftover in self.root.glob("step_*.partial") if rank == 0 else ():
                shutil.rmtree(leftover)

        def own_checksums() -> dict[str, str]:
            paths = [*partial.glob(f"__{rank}_*"), *([partial / ".metadata"] if rank == 0 else [])]
            return {path.name: _checksum(path) for path in paths}

        self._on_every_rank(clear_leftovers, partial)
        self._on_every_rank(lambda: write_pieces(partial, pieces, self.group), partial)
        pieces.clear()
        files = {name: value for share in self._on_every_rank(own_checksums, partial) for name, value in share.items()}
        self._on_every_rank(lambda: self._commit(partial, folder, files, state) if rank == 0 else None, partial)

    def _commit(self, partial: Path, folder: Path, files: dict[str, str], state: dict[str, Any]) -> None:
        content = json.loads(json.dumps({"version": FORMAT_VERSION, "state": state, "files": files}))
        (partial / MANIFEST).write_text(json.dumps(content | {"checksum": _content_checksum(content)}, indent=1))
        _sync(partial / MANIFEST)
        _sync(partial)
        partial.rename(folder)
        _sync(self.root)
        for step, old in list(list_checkpoints(self.root).items())[: -self.keep]:
            if step not in self.keep_steps:
                # Renamed first, so that a half-deleted checkpoint never looks like a damaged one.
                shutil.rmtree(old.folder.rename(old.folder.with_suffix(".partial")))
