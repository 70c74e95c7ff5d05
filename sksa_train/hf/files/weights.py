"""A Hugging Face folder's tensors, found and named as transformers' loader does, and read a box at a time.

That loader itself builds the whole model on every rank. tests/hf/test_import.py holds each convention to it.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.files.folder import locate, read_json
from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, Shapes

_PREFIX = "model."
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COMPARED_ROWS = 4096


class Entry(NamedTuple):
    path: Path
    key: str  # its name in that file
    shape: tuple[int, ...]
    dtype: torch.dtype | str


def weight_files(name: str, stated: str | None) -> list[Path]:
    """Those of the first form that the model has, or none. `stated` is its config's `transformers_weights`."""
    from transformers import utils

    usual = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
    for file in _inside([stated], "transformers_weights") if stated else usual:
        if not (path := locate(name, [file]) / file).is_file():
            continue
        if not file.endswith(".index.json"):
            return [path]
        if not isinstance(by_tensor := read_json(path).get("weight_map"), dict):
            raise UserError(f"{path} has no weight_map; copy it again")
        shards = _inside(by_tensor.values(), path)
        folder = locate(name, shards)
        return [folder / shard for shard in shards]
    return []


def index_lists_head(folder: Path) -> bool:
    by_tensor = (read_json(path).get("weight_map") for path in folder.glob("*.index.json"))
    return any(HEAD in map(_model_name, names) for names in by_tensor if isinstance(names, dict))


def _inside(files: Iterable[object], named_by: str | Path) -> list[str]:
    names = sorted(set(map(str, files)))
    if outside := [name for name in names if PurePath(name).is_absolute() or ".." in PurePath(name).parts]:
        raise UserError(f"{named_by} names {outside[0]}, which is outside the model's folder")
    return names


class StoredTensors:
    """Only headers are read until values are asked for. `entries` has them by the names that the model uses."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._last_pickle: tuple[Path, dict[str, Tensor]] | None = None
        self.entries = {_model_name(entry.key): entry for path in files for entry in self._entries_of(path)}

    @property
    def dtype(self) -> torch.dtype:
        stored = (entry.dtype for entry in self.entries.values())
        return next((x for x in stored if isinstance(x, torch.dtype) and x.is_floating_point), torch.float32)

    def _entries_of(self, path: Path) -> list[Entry]:
        try:
            if path.suffix != ".safetensors":
                return [Entry(path, key, tuple(x.shape), x.dtype) for key, x in self._unpickled(path).items()]
            with safe_open(path, "pt") as tensors:
                headers = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
                known = _FLOATS | {"I8": torch.int8}
                return [
                    Entry(path, key, tuple(x.get_shape()), known.get(x.get_dtype(), x.get_dtype()))
                    for key, x in headers.items()
                ]
        except Exception as error:  # a broken pickle can raise anything
            raise UserError(f"cannot read {path}: {_why_unreadable(path, error)}") from None

    def _unpickled(self, path: Path) -> dict[str, Tensor]:
        """The last file stays mapped."""
        if not self._last_pickle or self._last_pickle[0] != path:
            self._last_pickle = None
            stored = torch.load(path, "cpu", weights_only=True, mmap=True)
            self._last_pickle = path, {key: x.detach() for key, x in stored.items() if isinstance(x, Tensor)}
        return self._last_pickle[1]

    def fill(self, pieces: Iterable[Piece]) -> None:
        by_file = defaultdict(list)
        for piece in pieces:
            by_file[self.entries[piece.name].path].append((self.entries[piece.name].key, piece))
        for path, in_file in by_file.items():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as tensors:
                    for key, piece in in_file:
                        piece.data.copy_(tensors.get_slice(key)[piece.slices])
            else:
                for key, piece in in_file:
                    piece.data.copy_(self._unpickled(path)[key][piece.slices])

    def tie_head(self) -> bool:
        """Either name may hold the shared table. Returns false if both do and they differ, so that there is no tie."""
        if HEAD in self.entries:
            if EMBEDDING in self.entries and not self._equal(HEAD, EMBEDDING):
                return False
            self.entries.setdefault(EMBEDDING, self.entries.pop(HEAD))
        return True

    def _equal(self, first: str, second: str) -> bool:
        shape = self.entries[first].shape
        if shape != self.entries[second].shape or len(shape) != 2:
            return False
        for start in range(0, shape[0], _COMPARED_ROWS):
            rows = torch.empty(2, min(_COMPARED_ROWS, shape[0] - start), shape[1])
            self.fill(Piece(name, shape, (start, 0), x) for name, x in zip((first, second), rows, strict=True))
            if not rows[0].equal(rows[1]):
                return False
        return True

    def check(self, expected: Shapes, name: str) -> list[str]:
        """Returns the stored tensors that lie outside the model.

        transformers would draw a missing tensor at random, and drop one that changes what its layer computes.
        """
        parts, unused = {_part_of(tensor) for tensor in expected} | {_part_of(HEAD)}, []
        for tensor in sorted(expected.keys() | self.entries.keys()):
            entry = self.entries.get(tensor)
            if tensor not in expected and _is_derived(tensor):
                continue
            if tensor not in expected and _part_of(tensor) not in parts:
                unused.append(tensor)
            elif not entry or entry.shape != expected.get(tensor):
                found = list(entry.shape) if entry else "absent"
                wanted = list(expected[tensor]) if tensor in expected else "absent"
                raise UserError(f"{name}: {tensor} is {found} in the weights, but {wanted} by config.json")
            elif fault := _dtype_fault(entry, f"{tensor}_scale" in expected):
                raise UserError(f"{name}: {tensor} is {fault}")
        return unused


def _model_name(key: str) -> str:
    """A decoder that was saved by itself lacks the prefix, and a model that was saved in a wrapper has it twice.

    A multimodal model has its language model under `language_model`, before the prefix or after it.
    """
    bare = key.removeprefix(_PREFIX).removeprefix("language_model.").removeprefix(_PREFIX)
    return _PREFIX + bare if bare.startswith(("embed_tokens.", "layers.", "norm.")) else bare


def _part_of(tensor: str) -> tuple[str, ...]:
    """A layer, the table, the last norm or the head."""
    path = tensor.split(".")
    return tuple(path[: 3 if tensor.startswith("model.layers.") else 2 if tensor.startswith(_PREFIX) else 1])


def _is_derived(tensor: str) -> bool:
    """Buffers that older releases saved, and the projections that KSA leaves behind once `mix_coeff` is 0."""
    return "rotary_emb." in tensor or "_proj_summary." in tensor


def _dtype_fault(entry: Entry, has_scale: bool) -> str | None:
    if has_scale:
        return None if entry.dtype == torch.int8 else "not int8, though it has a scale"
    if entry.dtype == torch.int8:
        return "int8, and has no scale"
    return None if entry.dtype in _FLOATS.values() else f"{entry.dtype}, which is not supported"


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == pickle.PROTO


def _why_unreadable(path: Path, error: Exception) -> str:
    if not path.exists():
        return "it is missing; copy the model again"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the weights with `git lfs pull`"
    if "_use_new_zipfile_serialization" in str(error) and _is_pickle(path):
        return "it has the format of PyTorch before 1.6, which cannot be read safely; save the model again"
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return "it holds objects other than tensors, and loading those would run code; save the state dict alone"
    return f"it is cut short or damaged ({str(error).partition(chr(10))[0]}); copy it again"
