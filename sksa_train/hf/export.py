"""Writing a model as a Hugging Face folder."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.sources import EMBEDDING, HEAD, SUMMARY_EMBEDDING, Source, stored_shapes
from sksa_train.hf.write_config import export_obstacle, write_config

SHARD_BYTES = 2 * 2**30


def export_model(source: Source, out: Path, dtype: torch.dtype | None = None, tokenizer: Any = None) -> None:
    """The folder appears whole or not at all, and memory is bounded by one shard."""
    if obstacle := export_obstacle(source.config):
        raise UserError(f"this model cannot be exported: {obstacle}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; remove it or name another folder")
    dtype = dtype or source.dtype
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
        folder = Path(scratch) / "export"
        folder.mkdir()
        special = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id", None) for kind in ("bos", "eos", "pad")}
        name = str(dtype).removeprefix("torch.")
        _write_json(folder / "config.json", write_config(source.config) | special | {"torch_dtype": name})
        _write_json(folder / "generation_config.json", special)
        _write_weights(source, folder, dtype)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        folder.rename(out)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _shards(shapes: dict[str, tuple[int, ...]], dtype: torch.dtype) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, shape in shapes.items():
        n_bytes = torch.Size(shape).numel() * dtype.itemsize
        if names and size + n_bytes > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += n_bytes
    yield names


def _pieces_of(name: str, tensor: Tensor, vocab_size: int) -> Iterator[Piece]:
    yield Piece.whole(name, tensor[:vocab_size] if name in (EMBEDDING, HEAD) else tensor)
    if name == EMBEDDING and len(tensor) > vocab_size:
        yield Piece.whole(SUMMARY_EMBEDDING, tensor[vocab_size])


def _write_weights(source: Source, folder: Path, dtype: torch.dtype) -> None:
    shapes = stored_shapes(source.config)
    shards = list(_shards(shapes, dtype))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        tensors = {name: torch.zeros(shapes[name], dtype=dtype) for name in names}
        source.fill(piece for item in tensors.items() for piece in _pieces_of(*item, source.config.vocab_size))
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
        del tensors
    total = sum(torch.Size(shape).numel() for shape in shapes.values()) * dtype.itemsize
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
