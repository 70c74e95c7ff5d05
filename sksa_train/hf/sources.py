"""Where a model comes from: a run, one of its checkpoints, a Hugging Face folder or a hub name."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import CHECKPOINTS, MANIFEST, Checkpoint, list_checkpoints, newest_intact
from sksa_train.errors import UserError
from sksa_train.hf.int8_config import is_int8
from sksa_train.hf.read_config import read_config
from sksa_train.hf.tensor_names import Naming, named_shapes, namings, stored_pieces
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM
from sksa_train.model.int8 import Int8Parts
from sksa_train.model.parts import Parts

EMBEDDING, HEAD, SUMMARY_EMBEDDING = "model.embed_tokens.weight", "lm_head.weight", "model.summary_embedding"


class Source(Protocol):
    config: ModelConfig
    dtype: torch.dtype  # that it computes in
    tokenizer: str | None  # a name for `load_tokenizer`
    int8: bool  # whether its parameters are those of `Int8Parts`

    def fill(self, pieces: Iterable[Piece]) -> None:
        """Copy the stored values into boxes of the parameters that `config` has."""


def open_source(source: str | Path, verify: bool = True) -> Source:
    """Without `verify` a checkpoint's files are not read for their checksums, and a run gives its newest."""
    path = Path(source).expanduser()
    if (path / "config.json").is_file():
        return HuggingFaceSource(str(path))
    if (path / MANIFEST).exists():
        if verify and (damage := Checkpoint(path).damage()):
            raise UserError(damage)
        return CheckpointSource(Checkpoint(path))
    if (path / CHECKPOINTS).is_dir():
        if verify:
            newest = newest_intact(path / CHECKPOINTS, lambda _, damage: warnings.warn(damage, stacklevel=1))
        else:
            newest = next(reversed(list_checkpoints(path / CHECKPOINTS).values()), None)
        if newest is None:
            raise UserError(f"the run in {path} has no checkpoint yet")
        return CheckpointSource(newest)
    if path.exists():
        fix = f"; name the run, {path.parent}, or one checkpoint" if path.name == CHECKPOINTS else ""
        raise UserError(f"{path} is not a run, a checkpoint or a folder with a config.json{fix}")
    return HuggingFaceSource(str(source))


class CheckpointSource:
    int8 = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = ModelConfig.from_dict(checkpoint.state["model"])
        self.dtype: torch.dtype = getattr(torch, checkpoint.state["dtype"])
        self.tokenizer: str | None = checkpoint.tokenizer

    def fill(self, pieces: Iterable[Piece]) -> None:
        self.checkpoint.tensors.fill(pieces)


class Stored(NamedTuple):
    files: dict[str, Path]  # by tensor
    naming: Naming


class HuggingFaceSource:
    """Reads JSON and safetensors only, so a model from a stranger runs no code."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = self._fetch("*.json")
        try:
            self.file: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
            if not isinstance(self.file, dict):
                raise ValueError("it must hold a JSON object")
            self.config = read_config(self.file)
        except (OSError, ValueError) as error:
            raise UserError(f"{name}/config.json: {error}") from None
        self.int8 = is_int8(self.file)
        stated = self.file.get("dtype") or self.file.get("torch_dtype")
        self.dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(str(stated), torch.float32)
        self.tokenizer = name if any(folder.glob("tokenizer*.json")) else None

    def _fetch(self, pattern: str) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        from sksa_train.hf.hub import fetch

        return fetch(self.name, pattern)

    @cached_property
    def stored(self) -> Stored:
        """Where the tensors are, once all are known to be what the config describes."""
        folder = self._fetch("model*.safetensors")
        files, shapes, integers = {}, {}, set()
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        header = tensors.get_slice(name)
                        files[name], shapes[name] = path, tuple(header.get_shape())
                        integers |= {name} if header.get_dtype() == "I8" else set()
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot read {path} ({error}); weights must be whole safetensors files") from None
        own = stored_shapes(self.config, self.int8)
        for naming in namings(self.file["model_type"])[::-1]:  # if none fits, the published one names the fault
            expected = named_shapes(own, naming)
            if any(name in shapes for name in expected if ".experts." in name):
                break
        for name in sorted(expected.keys() | shapes.keys()):
            redundant = name.endswith("rotary_emb.inv_freq") or (name == HEAD and self.config.tie_word_embeddings)
            unused = "_proj_summary." in name and not self.config.summary.mix_coeff
            if shapes.get(name) != expected.get(name) and not (redundant or unused):
                found, wanted = (list(x[name]) if name in x else "absent" for x in (shapes, expected))
                raise UserError(f"{self.name}: {name} is {found} in the weights, but {wanted} by config.json")
            if (name in integers) != (f"{name}_scale" in expected):
                found = "int8, and has no scale" if name in integers else "not int8, though it has a scale"
                raise UserError(f"{self.name}: {name} is {found}")
        if HEAD in files and self.config.tie_word_embeddings:
            with safe_open(files[HEAD], "pt") as head, safe_open(files[EMBEDDING], "pt") as table:
                if not head.get_tensor(HEAD).equal(table.get_tensor(EMBEDDING)):
                    raise UserError(f"{self.name}: {HEAD} is not the embedding; set tie_word_embeddings to false")
        return Stored(files, naming)

    def fill(self, pieces: Iterable[Piece]) -> None:
        (files, naming), by_file = self.stored, defaultdict(list)
        for piece in pieces:
            if piece.name == SUMMARY_EMBEDDING:
                piece = Piece(EMBEDDING, (), (self.config.vocab_size, *piece.offset), piece.data[None])
            for part in stored_pieces(piece, naming):
                by_file[files[part.name]].append(part)
        for path, in_file in by_file.items():
            with safe_open(path, "pt") as tensors:
                for piece in in_file:
                    piece.data.copy_(tensors.get_slice(piece.name)[piece.slices])


def _weight_files(folder: Path) -> list[Path]:
    """As in transformers, one whole file wins over an index."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{index} does not map tensors to files ({error}); copy it again") from None


def empty_model(config: ModelConfig, int8: bool, dtype: torch.dtype, device: torch.device | str = "meta") -> CausalLM:
    with torch.device(device):
        return CausalLM(config, Int8Parts() if int8 else Parts(), dtype)


def stored_tensors(config: ModelConfig, int8: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """An export's, without data, and with experts stacked. The summary embedding is a row of the table and the head."""
    tensors: dict[str, Tensor] = dict(empty_model(config, int8, dtype).named_parameters())
    if (row := tensors.pop(SUMMARY_EMBEDDING, None)) is not None:
        tensors |= dict.fromkeys(tensors.keys() & {EMBEDDING, HEAD}, row.new_empty(config.vocab_size + 1, len(row)))
    return tensors


def stored_shapes(config: ModelConfig, int8: bool = False) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in stored_tensors(config, int8, torch.float32).items()}


def require_float(source: Source, name: str, purpose: str) -> None:
    if source.int8:
        raise UserError(f"{name} is an int8 export, which cannot be {purpose}; name the model that it was made from")
