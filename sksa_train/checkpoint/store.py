"""Finding and checking the checkpoints in a run's `checkpoints/` folder. docs/resuming.md has the format."""

import hashlib
import json
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
import xxhash

from sksa_train.errors import UserError

if TYPE_CHECKING:
    from sksa_train.checkpoint.tensors import TensorReader

FORMAT_VERSION = 2
CHECKPOINTS = "checkpoints"  # in a run's folder
MANIFEST, TOKENIZER = "manifest.json", "tokenizer"


class DamagedCheckpoint(UserError):
    pass


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _content_checksum(content: dict[str, Any]) -> str:
    """The same in every format version, or an older release would take a newer checkpoint for damaged."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def manifest_text(state: dict[str, Any], checksums: dict[str, str], version: int | None = None) -> str:
    content = json.loads(json.dumps({"version": version or FORMAT_VERSION, "state": state, "files": checksums}))
    return json.dumps(content | {"checksum": _content_checksum(content)}, indent=1) + "\n"


def gathered(value: Any, group: Any) -> list[Any]:
    """Each rank's value; with no group, this process's alone."""
    values = [value] * (1 if group is None else group.size())
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def of_step(cls, root: Path, step: int) -> "Checkpoint":
        return cls(root / f"step_{step:08d}")

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        path = self.folder / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            version, intact = manifest["version"], manifest.pop("checksum", None) == _content_checksum(manifest)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, AttributeError, TypeError, RecursionError):
            raise DamagedCheckpoint(f"{path} is missing or damaged") from None
        except OSError as error:
            raise UserError(f"cannot read {path} ({error.strerror})") from None
        if type(version) is not int or version < 1:
            problem = f"{path} has the format version {reprlib.repr(version)}; it must be a plain whole number from 1"
            raise (UserError if intact else DamagedCheckpoint)(problem)
        if not intact:
            newer = f", or of a later release (its format version is {version})" * (version > FORMAT_VERSION)
            raise DamagedCheckpoint(f"{path} is missing or damaged{newer}")
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} has format version {version}; upgrade sksa-train to read it")
        for name in map(PurePosixPath, manifest["files"]):
            if name.is_absolute() or ".." in name.parts:
                raise UserError(f"{self.folder / MANIFEST} lists {name}, which is outside the checkpoint")
        return manifest

    @property
    def version(self) -> int:
        return self._manifest["version"]

    @property
    def state(self) -> dict[str, Any]:
        """What the trainer stored beside the tensors."""
        return self._manifest["state"]

    @property
    def files(self) -> dict[str, str]:
        """Checksums, by path within the folder."""
        return self._manifest["files"]

    @property
    def tokenizer(self) -> str | None:
        """The folder of the copy that it carries, or else the name of one that needs no files."""
        carried = any(name.startswith(f"{TOKENIZER}/") for name in self.files)
        return str(self.folder / TOKENIZER) if carried else self.state["tokenizer"]

    @cached_property
    def tensors(self) -> "TensorReader":
        from sksa_train.checkpoint.tensors import TensorReader  # DCP adds half to PyTorch's own import time

        return TensorReader(self.folder, self.files)

    def damage(self, group: Any = None) -> str | None:
        """What is wrong with the files, if anything. A group's ranks all call this, and share the reading."""
        share = slice(None) if group is None else slice(group.rank(), None, group.size())
        try:
            damage, obstacle = self._damage_in(share), None
        except OSError as error:  # a file that we may not read, or a disk that falters, says nothing of the content
            damage, obstacle = None, f"cannot read {error.filename or self.folder} ({error.strerror})"
        except UserError as error:
            damage, obstacle = None, str(error)
        damages, obstacles = zip(*gathered((damage, obstacle), group), strict=True)
        if any(obstacles):
            raise UserError(next(filter(None, obstacles)))
        return next(filter(None, damages), None)

    def _damage_in(self, share: slice) -> str | None:
        try:
            files = sorted(self.files.items())
        except DamagedCheckpoint as error:
            return str(error)
        for name, checksum in files[share]:
            path = self.folder / name
            if not path.is_file() or file_checksum(path) != checksum:
                return f"{path} is missing or damaged"
        return None


def list_checkpoints(root: Path) -> dict[int, Checkpoint]:
    """By step, oldest first."""
    matches = (re.fullmatch(r"step_(\d+)", path.name) for path in root.glob("step_*"))
    found = {int(match[1]): Checkpoint(root / match[0]) for match in matches if match}
    return dict(sorted(found.items()))


def newest_readable(root: Path) -> Checkpoint | None:
    """The newest whose manifest is intact. Its other files are not read."""
    for checkpoint in reversed(list_checkpoints(root).values()):
        with suppress(DamagedCheckpoint):
            if checkpoint.state:
                return checkpoint
    return None


def named_checkpoint(name: str) -> Checkpoint | None:
    """That folder, or the newest readable one of that run."""
    path = Path(name).expanduser()
    return Checkpoint(path) if (path / MANIFEST).exists() else newest_readable(path / CHECKPOINTS)


def newest_intact(root: Path, report: Callable[[Checkpoint, str], None], group: Any = None) -> Checkpoint | None:
    """Reports the damaged ones that it passes over. A group's ranks all get the same answer."""
    passed_over: list[tuple[Checkpoint, str]] = []
    for checkpoint in reversed(gathered(list_checkpoints(root), group)[0].values()):
        if (damage := checkpoint.damage(group)) is None:
            for damaged in passed_over:
                report(*damaged)
            return checkpoint
        passed_over.append((checkpoint, damage))
    if passed_over:
        raise UserError(f"no checkpoint in {root} is intact ({passed_over[0][1]}); restore one, or move them away")
    return None
