"""Writing a model as a Hugging Face folder."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.model_card import model_card
from sksa_train.hf.runtimes import KSA, loadable_by
from sksa_train.hf.shipping import ship_code
from sksa_train.hf.sources import EMBEDDING, HEAD, SUMMARY_EMBEDDING, HuggingFaceSource, Source, stored_shapes
from sksa_train.hf.tensor_names import namings, stored_pieces
from sksa_train.hf.write_config import export_obstacle, is_stock, model_type, write_config, write_ksa_config

SHARD_BYTES = 2 * 2**30


def export_model(
    source: Source,
    out: Path,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    for_ksa: bool = False,
    verify: bool = True,
) -> None:
    """The folder appears whole or not at all, and memory is bounded by one shard."""
    if obstacle := export_obstacle(source.config):
        raise UserError(f"this model cannot be exported: {obstacle}")
    if for_ksa and (obstacle := loadable_by(source.config)[KSA]):
        raise UserError(f"KSA's runtime cannot run this model: {obstacle}. Export it without --target ksa")
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; remove it or name another folder")
    if out == Path.cwd() or out.is_mount():
        raise UserError(f"an export would take the place of {out} itself; name a new folder inside it")
    if tokenizer is not None and len(tokenizer) > (size := source.config.vocab_size):
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens, but the model has {size}; use its own tokenizer")
    dtype = dtype or source.dtype
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch) / "export"
            folder.mkdir()
            _write_weights(source, folder, dtype)
            _write_the_rest(source, folder, str(dtype).removeprefix("torch."), tokenizer, for_ksa, verify)
            if verify:
                from sksa_train.hf.verify import verify_export  # transformers' models are slow to import

                verify_export(source, folder, dtype)
            _settle(folder)
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"nothing was exported to {out}: {error}") from None


def _write_the_rest(source: Source, folder: Path, dtype: str, tokenizer: Any, for_ksa: bool, verify: bool) -> None:
    config, inherited = source.config, inherited_generation_config(source)
    stated = source.file if isinstance(source, HuggingFaceSource) else {}
    keys = (f"{kind}_token_id" for kind in ("bos", "eos", "pad"))
    special = {key: getattr(tokenizer, key) if tokenizer is not None else stated.get(key) for key in keys}
    file = write_ksa_config(config) if for_ksa else write_config(config)
    _write_json(folder / "config.json", file | special | {"torch_dtype": dtype})
    _write_json(folder / "generation_config.json", special | inherited)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if not (for_ksa or is_stock(config)):
        ship_code(folder)
    n_parameters = sum(torch.Size(shape).numel() for shape in stored_shapes(config).values())
    (folder / "README.md").write_text(model_card(config, n_parameters, dtype, for_ksa, verify))


def inherited_generation_config(source: Source) -> dict[str, Any]:
    """A Hugging Face model keeps its stop tokens and sampling defaults."""
    if not isinstance(source, HuggingFaceSource):
        return {}
    from transformers.utils import cached_file

    path = cached_file(source.name, "generation_config.json", _raise_exceptions_for_missing_entries=False)
    try:
        stated = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return {key: value for key, value in stated.items() if value is not None and not key.startswith("_")}


def _settle(folder: Path) -> None:
    """Every file is on disk before the folder gets its name, and as readable as the others."""
    mode = (folder / "config.json").stat().st_mode
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(mode)
        with path.open("rb") as file:
            os.fsync(file.fileno())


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
    shapes, naming = stored_shapes(source.config), namings(model_type(source.config))[0]
    shards = list(_shards(shapes, dtype))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        tensors = {name: torch.zeros(shapes[name], dtype=dtype) for name in names}
        source.fill(piece for item in tensors.items() for piece in _pieces_of(*item, source.config.vocab_size))
        tensors = {x.name: x.data for item in tensors.items() for x in stored_pieces(Piece.whole(*item), naming)}
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
    total = sum(torch.Size(shape).numel() for shape in shapes.values()) * dtype.itemsize
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
