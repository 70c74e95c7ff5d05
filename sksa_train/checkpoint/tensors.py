"""Pieces to and from a `torch.distributed.checkpoint` folder, by the whole tensors' names."""

import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError


class _Pieces:
    """One tensor's pieces on this rank, behind the hooks that DCP's default planners call."""

    def __init__(self) -> None:
        self.by_offset: dict[torch.Size, Piece] = {}

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(offset, piece.data.shape) for offset, piece in self.by_offset.items()]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        piece = next(iter(self.by_offset.values()))
        properties, shape = metadata.TensorProperties(piece.data.dtype), torch.Size(piece.shape)
        return [
            WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, shape),
            )
            for chunk in self.__create_chunk_list__()
        ]


class _SavePlanner(dcp.DefaultSavePlanner):
    def lookup_object(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn].by_offset[index.offset].data


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn].by_offset[index.offset].data


def _state_dict(pieces: Iterable[Piece]) -> dict[str, Any]:
    state: dict[str, _Pieces] = defaultdict(_Pieces)
    for piece in pieces:
        state[piece.name].by_offset[torch.Size(piece.offset)] = piece
    return dict(state)


def write_pieces(folder: Path, pieces: Iterable[Piece], group: Any) -> None:
    """Called by every rank of the group. Together their pieces must cover each tensor once."""
    planner = _SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    dcp.save(_state_dict(pieces), storage_writer=writer, planner=planner, process_group=group)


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
    """Reads any boxes of the stored tensors, on one rank and with no communication."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            try:
                self._metadata = _MetadataUnpickler(file).load()
            except pickle.UnpicklingError as error:
                raise UserError(f"{file.name} is not plain checkpoint metadata: {error}") from None
        self.shapes = {name: entry.size for name, entry in self._metadata.state_dict_metadata.items()}

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def fill(self, pieces: Iterable[Piece]) -> None:
        planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(_state_dict(pieces), storage_reader=self, planner=planner, no_dist=True)
