"""Saving while training goes on.

A checkpoint is written as `step_N.partial` and renamed to `step_N` once every file and a manifest
with their checksums are on disk. Only then are older ones pruned.

Frozen weights are written once, and a stage's later checkpoints get hard links to those files. So each folder is whole.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.checkpoint import CheckpointException

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import MANIFEST, Checkpoint, file_checksum, gathered, list_checkpoints, manifest_text
from sksa_train.checkpoint.tensors import METADATA, first_cause, joined_metadata, write_pieces
from sksa_train.errors import UserError

FROZEN = "frozen"  # the subfolder


class Frozen(NamedTuple):
    """Tensors that stay as they are. They are read only if they must be written, and then by the writing thread."""

    pieces: Callable[[], Iterable[Piece]]
    also_in: int | None  # the step of a checkpoint here that has the same ones


class CheckpointWriter:
    """`group` is all ranks over gloo, for this use alone. Rank 0 adds `attachments`, by path, to each checkpoint."""

    def __init__(
        self, root: Path, group: Any, keep: int, keep_steps: Collection[int], attachments: Mapping[str, bytes]
    ) -> None:
        self.root, self.group, self.keep, self.keep_steps, self.attachments = root, group, keep, keep_steps, attachments
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._frozen: Frozen | None = None  # It keeps a model alive, so `wait` drops it and no thread holds it.

    def save(
        self,
        step: int,
        pieces: Iterable[Piece],
        state: dict[str, Any],
        prune: bool = True,
        frozen: Frozen | None = None,
    ) -> None:
        """Returns once the pieces are copied to host memory."""
        self.wait()
        copies = [piece._replace(data=piece.data.to("cpu", copy=True)) for piece in pieces]
        folder = Checkpoint.of_step(self.root, step).folder
        self._frozen = frozen
        self._pending = self._thread.submit(self._write, folder, copies, state, prune)

    @property
    def failed(self) -> bool:
        """Whether `wait` is already known to raise."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Until the last save is complete. A failed one raises, on every rank."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
        self._frozen = None

    def close(self) -> None:
        """Lets a save finish, even if training has failed."""
        self._thread.shutdown()

    def _write(self, folder: Path, pieces: list[Piece], state: dict[str, Any], prune: bool) -> None:
        partial, rank, purpose = folder.with_suffix(".partial"), self.group.rank(), f"write {folder}"
        try:
            self._together(self._clear_leftovers, purpose, acts=rank == 0)
            shares = self._together(lambda: self._write_own_files(partial, "", pieces), purpose)
            pieces.clear()
            if self._frozen:
                shares += self._add_frozen(partial, self._frozen, purpose)
            checksums = {name: checksum for share in shares for name, checksum in share.items()}
            self._together(lambda: self._commit(partial, folder, checksums, state), purpose, acts=rank == 0)
        except UserError:
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise
        self._together(self._prune, f"prune {self.root}", acts=rank == 0 and prune)

    def _write_own_files(self, partial: Path, part: str, pieces: Iterable[Piece]) -> dict[str, str]:
        """Returns their checksums."""
        write_pieces(partial / part, pieces, self.group)
        own = (partial / part).glob(f"__{self.group.rank()}_*")
        return {path.relative_to(partial).as_posix(): file_checksum(path) for path in own}

    def _add_frozen(self, partial: Path, frozen: Frozen, purpose: str) -> list[dict[str, str]]:
        if frozen.also_in is not None:
            linked = gathered(self._link_frozen(Checkpoint.of_step(self.root, frozen.also_in), partial), self.group)
            if None not in linked and any(linked):
                return linked
            # Writing through a link would change the earlier checkpoint too.
            self._together(lambda: _remove(partial / FROZEN), purpose, acts=self.group.rank() == 0)
        return self._together(lambda: self._write_own_files(partial, FROZEN, frozen.pieces()), purpose)

    def _link_frozen(self, earlier: Checkpoint, partial: Path) -> dict[str, str] | None:
        """The checksums of this rank's share of the files. None if one is gone or damaged, or cannot be linked here."""
        try:
            names = sorted(name for name in earlier.files if name.startswith(f"{FROZEN}/"))
            own = {name: earlier.files[name] for name in names[self.group.rank() :: self.group.size()]}
            for name in own:
                (partial / FROZEN).mkdir(exist_ok=True)
                (partial / name).hardlink_to(earlier.folder / name)
            return own if all(file_checksum(partial / name) == own[name] for name in own) else None
        except (OSError, UserError):
            return None

    def _together(self, action: Callable[[], Any], purpose: str, acts: bool = True) -> list[Any]:
        """Each rank's result, or the same error on all of them."""
        try:
            result, failure = action() if acts else None, None
        except (OSError, CheckpointException) as error:
            result, failure = None, first_cause(error)
        results, failures = zip(*gathered((result, failure), self.group), strict=True)
        if any(failures):
            raise UserError(
                f"could not {purpose} ({next(filter(None, failures))}). Is the disk full? "
                "Earlier checkpoints are intact, and the same command resumes from the newest"
            )
        return list(results)

    def _clear_leftovers(self) -> None:
        for leftover in self.root.glob("step_*.partial"):
            shutil.rmtree(leftover)

    def _commit(self, partial: Path, folder: Path, checksums: dict[str, str], state: dict[str, Any]) -> None:
        for name in checksums:
            (partial / name).stat()  # fails if another node's disk is not this one
        for name, content in self.attachments.items():
            _write_durably(partial / name, content)
        listed = [METADATA, *self.attachments]
        if (partial / FROZEN).exists():
            _sync(partial / FROZEN)
            _write_durably(partial / METADATA, joined_metadata(partial, FROZEN))
            listed.append(f"{FROZEN}/{METADATA}")
        checksums |= {name: file_checksum(partial / name) for name in listed}
        _write_durably(partial / MANIFEST, manifest_text(state, checksums).encode())
        partial.rename(folder)
        _sync(self.root)

    def _prune(self) -> None:
        for step, old in list(list_checkpoints(self.root).items())[: -self.keep]:
            if step not in self.keep_steps and _holds_only_its_own_files(old):
                # Renamed first, so that a half-deleted checkpoint never looks like a damaged one.
                shutil.rmtree(old.folder.rename(old.folder.with_suffix(".partial")))


def _holds_only_its_own_files(checkpoint: Checkpoint) -> bool:
    try:
        own = {MANIFEST, *checkpoint.files}
    except UserError:
        return False
    found = {path.relative_to(checkpoint.folder).as_posix() for path in checkpoint.folder.rglob("*") if path.is_file()}
    return found <= own and not checkpoint.folder.is_symlink()


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _write_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    _sync(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
