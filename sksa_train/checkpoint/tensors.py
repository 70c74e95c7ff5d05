"""Pieces to and from a `torch.distributed.checkpoint` folder, by the whole tensors' names."""

import pickle
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from sksa_train.checkpoint.pieces import Piece, cover_once
from sksa_train.errors import UserError

METADATA = ".metadata"


def _by_index(pieces: Iterable[Piece]) -> dict[metadata.MetadataIndex, Piece]:
    return {metadata.MetadataIndex(piece.name, piece.offset): piece for piece in pieces}


def _chunk(piece: Piece) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(piece.offset), piece.data.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Takes pieces, of which a rank can hold several per tensor, in place of a state dict."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = _by_index(pieces)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self.pieces.items():
            data = TensorWriteData(_chunk(piece), metadata.TensorProperties(piece.data.dtype), torch.Size(piece.shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        """DCP's own check compares all pairs of a wide tensor's chunks: minutes per save on hundreds of ranks."""
        plans, whole = create_default_global_save_plan(all_plans)
        for name, stored in whole.state_dict_metadata.items():
            assert isinstance(stored, dcp.TensorStorageMetadata)
            if not cover_once(stored.size, ((chunk.offsets, chunk.sizes) for chunk in stored.chunks)):
                raise ValueError(f"the ranks' pieces do not cover {name} exactly once")
        return plans, whole

    def lookup_object(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self.pieces[index].data


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: Iterable[Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self.pieces = _by_index(pieces)

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(list(self._reads()))

    def _reads(self) -> Iterator[dcp.ReadItem]:
        """DCP itself would leave whatever it finds no stored chunk for as it was."""
        assert self.metadata is not None
        for piece in self.pieces.values():
            stored: Any = self.metadata.state_dict_metadata.get(piece.name)
            if stored is None or tuple(stored.size) != piece.shape:
                found = "absent" if stored is None else list(stored.size)
                raise ValueError(f"{piece.name} should be {list(piece.shape)}, but is {found}")
            reads = create_read_items_for_chunk_list(piece.name, stored, [_chunk(piece)])
            if not cover_once(piece.data.shape, ((read.dest_offsets, read.lengths) for read in reads)):
                raise ValueError(f"its chunks of {piece.name} do not make up the tensor")
            yield from reads

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self.pieces[index].data


def write_pieces(folder: Path, pieces: Iterable[Piece], group: Any) -> None:
    """Called by every rank of the group. Together their pieces must cover each tensor once."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    dcp.save({}, storage_writer=writer, planner=_SavePlanner(pieces), process_group=group)


def joined_metadata(folder: Path, part: str) -> bytes:
    """The folder's `.metadata`, which this job has just written, extended by the tensors of its subfolder `part`."""
    whole = pickle.loads((folder / METADATA).read_bytes())
    added = TensorReader(folder / part, [path.name for path in (folder / part).iterdir()]).read_metadata()
    whole.state_dict_metadata |= added.state_dict_metadata
    for index, stored in added.storage_data.items():
        whole.storage_data[index] = replace(stored, relative_path=f"{part}/{stored.relative_path}")
    return pickle.dumps(whole)


class _MetadataUnpickler(pickle.Unpickler):
    """Builds DCP's own plain records and nothing else, so a stranger's checkpoint runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        records = ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING")
        if module == metadata.__name__ and name in (*records, "TensorStorageMetadata", "ChunkStorageMetadata"):
            return getattr(metadata, name)
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath
        if (module, name) in ((filesystem.__name__, "_StorageInfo"), ("torch.serialization", "_get_layout")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


class TensorReader(dcp.FileSystemReader):
    """Reads any boxes of the stored tensors, on one rank and with no communication. It opens only `files`."""

    def __init__(self, folder: Path, files: Collection[str]) -> None:
        super().__init__(folder)
        try:
            with (folder / METADATA).open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
            self.shapes = {name: entry.size for name, entry in self._metadata.state_dict_metadata.items()}
            for stored in self._metadata.storage_data.values():
                if stored.relative_path not in files or stored.transform_descriptors:
                    raise ValueError(f"it points to {stored.relative_path}, not to a plain file of the checkpoint")
        except Exception as error:  # a broken pickle can raise anything
            raise UserError(f"{folder / METADATA} is not plain checkpoint metadata: {error}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def described(self, prefix: str) -> dict[str, torch.Tensor]:
        """The tensors whose names start so, by the rest of their names, and without data."""
        found = {name: x for name, x in self._metadata.state_dict_metadata.items() if name.startswith(prefix)}
        return {
            name.removeprefix(prefix): torch.empty(x.size, dtype=x.properties.dtype, device="meta")
            for name, x in found.items()
        }

    def fill(self, pieces: Iterable[Piece]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load({}, storage_reader=self, planner=_LoadPlanner(pieces), no_dist=True)
            except dcp.CheckpointException as error:
                raise UserError(f"cannot read {self.path}: {first_cause(error)}") from None


def first_cause(error: BaseException) -> str:
    """DCP wraps each rank's error, and PyTorch's writer hides a full disk behind one of its own."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return str(cause).partition("\n")[0] or type(cause).__name__
